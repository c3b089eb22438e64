import dataclasses
import hashlib
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

import feedline.image
from feedline.core.errors import SampleError, UsageError
from feedline.image import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    _kernel,
)
from feedline.image.decode import Decoded
from feedline.image.ops import output_size
from image.pictures import FILTERS, difference, draw, noise

sides = st.integers(1, 48)
sizes = sides | st.tuples(sides, sides)
filters = st.sampled_from(list(FILTERS))
widths, levels = st.integers(0, 9), st.integers(0, 255)
paddings = widths | st.sampled_from([1, 2, 4]).flatmap(lambda n: st.tuples(*[widths] * n))
fills = levels | st.tuples(levels, levels, levels)
# Classes with their arguments, so that torchvision gets what the user wrote.
calls = st.one_of(
    st.tuples(st.just(kind), st.fixed_dictionaries(arguments))
    for kind, arguments in {
        RandomResizedCrop: {"size": sizes, "interpolation": filters},
        Resize: {"size": sizes, "interpolation": filters},
        CenterCrop: {"size": sizes},
        RandomCrop: {"size": sizes, "padding": st.none() | paddings, "fill": fills},
        Pad: {"padding": paddings, "fill": fills},
        RandomFlip: {"p": st.sampled_from([0.5, 1])},
    }.items()
)


def by_torchvision(image, kind, arguments, chance):
    """One op, with our draws in place of torch's. None if the image is too small for it."""
    op, arguments = kind(**arguments), dict(arguments)
    if "interpolation" in arguments:
        arguments["interpolation"] = transforms.InterpolationMode(arguments["interpolation"])
    if "fill" in arguments and image.mode == "L":
        arguments["fill"] = Image.new("RGB", (1, 1), op.fill).convert("L").getpixel((0, 0))
    if kind is RandomFlip:
        return functional.hflip(image) if chance() < arguments["p"] else image
    theirs = getattr(transforms, kind.__name__)(**arguments)
    if kind is RandomResizedCrop:
        box = op.box(image.size[::-1], chance)
        return functional.resized_crop(image, *box, theirs.size, theirs.interpolation)
    if kind is RandomCrop:
        image = functional.pad(image, theirs.padding or 0, theirs.fill)
        spares = np.subtract(image.size[::-1], theirs.size)
        corner = [int(chance() * (spare + 1)) for spare in spares]
        return functional.crop(image, *corner, *theirs.size) if min(spares) >= 0 else None
    return theirs(image)


@settings(max_examples=1000)
@given(st.lists(calls, max_size=5), sides, sides, st.booleans(), st.integers(0, 2**64 - 1))
def test_chains_match_torchvision(chain, height, width, gray, key):
    pixels, chance = noise(height, width, 3), random.Random(key).random
    ops = [kind(**arguments) for kind, arguments in chain]
    expected = Image.fromarray(pixels).convert("L" if gray else "RGB")
    for kind, arguments in chain:
        expected = by_torchvision(expected, kind, arguments, chance)
        if expected is None:
            with pytest.raises(SampleError, match="too small for RandomCrop"):
                draw(pixels, *ops, key=key, gray=gray)
            return
    ours = draw(pixels, *ops, key=key, gray=gray)
    resizes = sum("interpolation" in arguments for _, arguments in chain)
    assert difference(ours, expected).max() <= 2 * resizes
    assert output_size(ops) in (None, ours.shape[:2])
    assert ours.flags.c_contiguous and ours.flags.writeable
    assert not np.shares_memory(ours, pixels)

    batch = np.full((3, *ours.shape), 7, np.uint8)
    draw(pixels, *ops, key=key, gray=gray, out=batch[1])
    assert np.array_equal(batch[1], ours)
    assert (batch[::2] == 7).all()


@pytest.mark.parametrize("size", [(375, 500), (500, 200), (9, 7), (40, 1000)])
def test_boxes_are_distributed_as_torchvisions(size):
    op, count = RandomResizedCrop(224), 4000
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        image = torch.empty(1, *size)
        theirs = [
            transforms.RandomResizedCrop.get_params(image, op.scale, op.ratio) for _ in range(count)
        ]
    ours = [op.box(size, random.Random(key).random) for key in range(count)]

    def measures(boxes):
        top, left, height, width = np.array(boxes).T
        return np.sort([top, left, height, width, height * width, width / height])

    for a, b in zip(measures(ours), measures(theirs), strict=True):
        points = np.concatenate([a, b])
        gap = np.abs(a.searchsorted(points, "right") - b.searchsorted(points, "right")).max()
        assert gap / count < 0.044  # Kolmogorov and Smirnov's bound for p = 0.001.


@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from([(3 / 4, 4 / 3), (0.5, 0.9)]))
def test_the_fallback_box_is_torchvisions(height, width, ratio):
    never_fits = (9, 10)
    theirs = transforms.RandomResizedCrop.get_params(
        torch.empty(1, height, width), never_fits, ratio
    )
    ours = RandomResizedCrop(8, never_fits, ratio).box((height, width), random.Random(0).random)
    assert ours == theirs


def test_the_fallback_box_is_never_empty():
    assert draw(noise(1, 1), RandomResizedCrop(4, ratio=(5, 6))).shape == (4, 4, 3)


@pytest.mark.parametrize(
    ("key", "box", "digests"),
    [
        (0, (1, 17, 372, 432), ("d3ebc14363fa", "164a1581a9b5")),
        (1, (151, 72, 177, 216), ("5a5001e50ea3", "71366e211c4e")),
        (2**64 - 1, (49, 227, 144, 131), ("3d64a33f282c", "4bdadb98c700")),
    ],
)
def test_results_are_frozen(key, box, digests):
    """A change here changes the batches of every resumed run."""
    pixels = np.frombuffer(hashlib.shake_128().digest(375 * 500 * 3), np.uint8).reshape(375, 500, 3)
    assert RandomResizedCrop(224).box((375, 500), random.Random(key).random) == box
    for interpolation, digest in zip(FILTERS, digests, strict=True):
        crop = RandomResizedCrop(224, interpolation=interpolation)
        ours = draw(pixels, crop, RandomFlip(), RandomCrop(224, 4), key=key)
        assert hashlib.sha256(ours).hexdigest()[:12] == digest


def test_global_generators_are_left_alone():
    before = random.getstate()
    draw(noise(20, 20), RandomResizedCrop(8), RandomCrop(4), RandomFlip())
    assert random.getstate() == before


def test_crop_resize_crop_flip_is_one_pass_over_what_is_needed(monkeypatch):
    passes, resample = [], _kernel.resample
    boxes, read = [], Decoded.read
    monkeypatch.setattr(_kernel, "resample", lambda *args: passes.append(args) or resample(*args))
    monkeypatch.setattr(Decoded, "read", lambda self, box: boxes.append(box) or read(self, box))
    pixels, out = noise(400, 400, 3), np.empty((10, 10, 3), np.uint8)
    draw(pixels, CenterCrop(200), Resize(100), CenterCrop(10), RandomFlip(1), out=out)
    [(source, target, *_)] = passes
    assert np.shares_memory(source, pixels) and np.shares_memory(target, out)
    assert boxes == [(189, 189, 22, 22)]


@pytest.mark.parametrize(
    ("ops", "size"),
    [
        ([], None),
        ([Resize(256)], None),
        ([Pad(4), RandomFlip()], None),
        ([Resize((3, 5))], (3, 5)),
        ([Resize(256), CenterCrop(224)], (224, 224)),
        ([RandomResizedCrop((10, 20)), RandomFlip(), Resize(5), Pad((1, 2))], (9, 12)),
        ([CenterCrop(2), RandomCrop(8)], (8, 8)),
    ],
)
def test_output_size(ops, size):
    assert output_size(ops) == size


def test_an_out_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="out has shape"):
        draw(noise(1, 1), out=np.empty((4, 4, 3), np.uint8))


@given(calls)
def test_ops_are_frozen_values(call):
    op = call[0](**call[1])
    copy = pickle.loads(pickle.dumps(op))
    assert (copy, hash(copy)) == (op, hash(op))
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.size = 3


@pytest.mark.parametrize(
    ("build", "shown"),
    [
        (lambda: Resize(0), "size=0"),
        (lambda: Resize(2.5), "size=2.5"),
        (lambda: Resize(8, "nearest"), "interpolation='nearest'"),
        (lambda: CenterCrop((1, 2, 3)), "size=(1, 2, 3)"),
        (lambda: CenterCrop((4, -1)), "size[1]=-1"),
        (lambda: RandomCrop("32"), "size='32'"),
        (lambda: RandomCrop(32, padding=-1), "padding=-1"),
        (lambda: RandomResizedCrop(8, scale=(1, 0.5)), "scale=(1, 0.5)"),
        (lambda: RandomResizedCrop(8, scale=0.5), "scale=0.5"),
        (lambda: RandomResizedCrop(8, ratio=(0, 1)), "ratio=(0, 1)"),
        (lambda: RandomResizedCrop(8, ratio=(1, float("inf"))), "ratio=(1, inf)"),
        (lambda: Pad((1, 2, 3)), "padding=(1, 2, 3)"),
        (lambda: Pad(1, fill=256), "fill=256"),
        (lambda: RandomFlip(1.5), "p=1.5"),
        (lambda: RandomFlip("often"), "p='often'"),
    ],
)
def test_bad_arguments_are_refused_with_value_and_fix(build, shown):
    with pytest.raises(UsageError, match=re.escape(shown) + r" .*\. Pass "):
        build()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("ToTensor", "Normalize(0, 1)"),
        ("RandomHorizontalFlip", "fl.image.RandomFlip"),
        ("RandomPerspective", "among the ops of decode_image"),
    ],
)
def test_a_name_of_torchvisions_says_what_to_use(name, advice):
    with pytest.raises(AttributeError, match=f"no '{name}'.*{re.escape(advice)}"):
        getattr(feedline.image, name)


def test_the_ops_are_exported_without_a_decoder():
    assert len(feedline.image.__all__) == 20
    code = "import sys, feedline.image; print({'PIL', 'simplejpeg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
