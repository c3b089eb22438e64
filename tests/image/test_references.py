"""Each op against torchvision or timm: its pixels with fixed parameters, and what it draws.

`PHOTOGRAPHS=250 pytest -s --timeout 0 tests/image/test_references.py -k pixels` prints the figures
of the manual's table.
"""

import collections
import math
import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import auto_augment as timm
from timm.data.mixup import Mixup
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from feedline import image as ops
from feedline.image import affine, colour, policies
from feedline.image.geometry import Whole
from feedline.image.ops import SizeKeeping, draws
from image.pictures import by_pillow, difference, draw, noise, some

MEAN, STD, FILL = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (124, 116, 104)
MODES = {mode.value: mode for mode in v2.InterpolationMode}
SAMPLINGS = ("nearest", "bilinear", "bicubic")
COUNT, UNLIKELY = 1500, 1e-4  # The seeds are fixed, so no test fails by chance.
NAMES = {  # Ours, for torchvision's and timm's.
    "shearx": "shear_x",
    "sheary": "shear_y",
    "translatex": "move_x",
    "translatey": "move_y",
    "color": "colour",
    "solarizeadd": "lift",
    "gaussianblur": "blur",
}


class Step(SizeKeeping):
    def __init__(self, step, sampling):
        self.step, self.sampling = step, sampling

    def apply(self, view, draw):
        return policies.stepped(view, self.step, self.sampling, FILL, "")


def our_name(name):
    name = name.lower().removesuffix("increasing").removesuffix("rel")
    return NAMES.get(name, name)


def from_timm(name, arguments, size):
    name, (argument, *_) = our_name(name), (*arguments, 0)
    if name.startswith("move"):
        return name, -argument * size[name == "move_x"]
    return name, min(1, max(0, 1 - argument)) if name == "desaturate" else argument


def from_torchvision(name, magnitude):
    name = our_name(name)
    if name in ("brightness", "colour", "contrast", "sharpness"):
        return name, 1 + magnitude
    if name == "solarize":
        return name, math.ceil(round(255 * magnitude, 3))
    return name, int(magnitude) if name.startswith("move") else magnitude


def on_tensors(transform):
    return lambda image: transform(F.pil_to_tensor(image)).permute(1, 2, 0).numpy()


def cases():
    for name in ("brightness", "contrast", "saturation"):
        for given in ({name: (0.6, 0.6)}, {name: (1.37, 1.37)}):
            yield f"ColorJitter: {name}", ops.ColorJitter(**given), v2.ColorJitter(**given)
    for hue in ((-0.1, -0.1), (0.03, 0.03), (0.5, 0.5)):
        theirs = on_tensors(v2.ColorJitter(hue=hue))
        yield "ColorJitter: hue, on tensors", ops.ColorJitter(hue=hue), theirs
        yield (
            "ColorJitter: hue, on Pillow images",
            ops.ColorJitter(hue=hue),
            v2.ColorJitter(hue=hue),
        )
    yield "RandomGrayscale", ops.RandomGrayscale(1), v2.RandomGrayscale(1)
    yield "RandomSolarize", ops.RandomSolarize(128, 1), v2.RandomSolarize(128, 1)
    for given in ((9, 0.1), (9, 0.7), (23, 2.0), ((3, 7), 5.0)):
        yield "GaussianBlur", ops.GaussianBlur(*given), v2.GaussianBlur(*given)
    for mode in SAMPLINGS:
        for more in ({}, {"expand": True}, {"center": (30, 50)}):
            given = {"degrees": (17, 17), "interpolation": MODES[mode], "fill": FILL, **more}
            yield f"RandomRotation: {mode}", ops.RandomRotation(**given), v2.RandomRotation(**given)
        given = {"scale": (0.75, 0.75), "shear": (9, 9, -5, -5), "interpolation": MODES[mode]}
        ours, theirs = (each.RandomAffine((-25, -25), **given) for each in (ops, v2))
        yield f"RandomAffine: {mode}", ours, theirs
    turn = {"degrees": (90, 90), "expand": True}
    yield "RandomRotation: nearest", ops.RandomRotation(**turn), v2.RandomRotation(**turn)
    for name in [*timm._RAND_INCREASING_TRANSFORMS, "Desaturate", "GaussianBlur"]:
        for level in (3.3, 9.1):
            arguments = (timm.LEVEL_TO_ARG[name] or (lambda *_: ()))(level, {})

            def theirs(image, name=name, arguments=arguments):
                return timm.NAME_TO_OP[name](image, *arguments, resample=3, fillcolor=FILL)

            step = from_timm(name, arguments, (200, 224))
            yield f"timm's {step[0]}", Step(step, "bicubic"), theirs
    wide = v2.TrivialAugmentWide(fill=FILL)
    for name, (magnitudes, _) in wide._AUGMENTATION_SPACE.items():
        magnitude = 0 if (all_ := magnitudes(31, 200, 224)) is None else float(all_[21])

        def theirs(image, given=(name, magnitude, wide.interpolation, wide._fill)):
            return wide._apply_image_or_video_transform(image, *given)

        step = from_torchvision(name, magnitude)
        yield f"torchvision's {step[0]}", Step(step, "nearest"), theirs


def test_pixels_are_the_references(photographs):
    random.seed(0)
    chosen = some(photographs, 2)
    images = [Image.fromarray(by_pillow(path.read_bytes())).resize((224, 200)) for path in chosen]
    found = collections.defaultdict(list)
    for name, ours, theirs in cases():
        for image in images:
            errors = difference(draw(image, ours), np.asarray(theirs(image)))
            found[name].append((errors.mean(), errors.max()))
    for name, pairs in found.items():
        (mean, _), (worst, largest) = np.mean(pairs, 0), np.max(pairs, 0)
        print(f"| {name} | {mean:.2f} | {worst:.2f} | {largest:.0f} |")
    assert {name for name, pairs in found.items() if np.mean(pairs, 0)[0] > 1} == set()


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_normalising_is_torchvisions(channels, dtype):
    pixels, mean, std = noise(90, 301, channels), (*MEAN, 0.5)[:channels], (*STD, 1)[:channels]
    theirs = F.normalize(torch.from_numpy(pixels).permute(2, 0, 1) / 255, mean, std).numpy()
    normalize, mode = (
        ops.Normalize(mean, std, dtype),
        {"gray": channels == 1, "alpha": channels == 4},
    )
    last, first = (
        draw(pixels, normalize, **mode),
        draw(pixels, ops.ChannelsFirst(), normalize, **mode),
    )
    assert first.dtype == dtype and first.flags.c_contiguous
    assert np.array_equal(first, last.transpose(2, 0, 1))
    np.testing.assert_allclose(first, theirs, atol=1e-6 if dtype == "float32" else 1e-3)


def assert_alike(ours, theirs):
    """Each column of two samples of rows."""
    for a, b in zip(np.array(ours, float).T, np.array(theirs, float).T, strict=True):
        assert stats.ks_2samp(a.round(3), b.round(3), method="asymp").pvalue > UNLIKELY


def assert_steps_alike(ours, theirs):
    names = sorted({name for name, _ in ours + theirs})
    by_name = [[[[x] for n, x in steps if n == name] for name in names] for steps in (ours, theirs)]
    counts = [[len(each) for each in found] for found in by_name]
    assert stats.chi2_contingency(counts).pvalue > UNLIKELY
    assert stats.binomtest(len(ours), len(ours + theirs)).pvalue > UNLIKELY
    for a, b in zip(*by_name, strict=True):
        if min(len(a), len(b)) > 5:
            assert_alike(a, b)


@pytest.fixture(autouse=True)
def seeds():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


@pytest.mark.parametrize(
    "text",
    ["rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.8", "rand-mstd101-m14-mmax12-t3aw", "rand-tweights"],
)
def test_timms_steps_are_drawn_alike(text):
    theirs, transform = [], timm.rand_augment_transform(text, {})
    for op in transform.ops:
        op.aug_fn = lambda _, *given, op=op, **__: theirs.append(
            from_timm(op.name, given, (60, 80))
        )
    for _ in range(COUNT):
        transform(None)
    op = ops.RandAugment(text)
    assert_steps_alike([s for key in range(COUNT) for s in op.steps((60, 80), draws(key))], theirs)


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_torchvisions_steps_are_drawn_alike(name):
    theirs, transform, op = [], getattr(v2, name)(), getattr(ops, name)()
    transform._apply_image_or_video_transform = lambda image, *given, **_: (
        theirs.append(from_torchvision(*given)) or image
    )
    image = Image.new("RGB", (80, 60))
    for _ in range(COUNT):
        transform(image)
    steps = (lambda d: op.steps((60, 80), d)) if name == "RandAugment" else lambda d: [op.step(d)]
    assert_steps_alike([step for key in range(COUNT) for step in steps(draws(key))], theirs)


def test_other_parameters_are_drawn_alike(monkeypatch):
    def theirs(transform, row):
        image = [torch.empty(3, 60, 80)]
        return [row(**transform.make_params(image)) for _ in range(COUNT)]

    def ours(op, row=lambda view: view):
        return [row(op.apply(Whole((60, 80)), draws(key))) for key in range(COUNT)]

    monkeypatch.setattr(colour, "edit", lambda op, kind, amount: (kind, amount))
    assert_alike(
        ours(
            ops.ColorJitter(0.4, 1.5, (0.1, 0.2), 0.1),
            lambda view: [
                *np.argsort([k for k, _ in view.edits]),
                *dict(sorted(view.edits)).values(),
            ],
        ),
        theirs(
            v2.ColorJitter(0.4, 1.5, (0.1, 0.2), 0.1),
            lambda fn_idx, **factors: [*fn_idx.argsort().tolist(), *factors.values()],
        ),
    )
    monkeypatch.setattr(colour.edits, "blur", lambda op, sigma, radii: sigma)
    sigmas = ours(ops.GaussianBlur(9), lambda view: view.edits)
    assert_alike(sigmas, theirs(v2.GaussianBlur(9), lambda sigma: sigma[:1]))
    erasing = ops.RandomErasing(1, (0.1, 0.9))
    assert_alike(
        [erasing.box((60, 80), draws(key)) or (0, 0, 60, 80) for key in range(COUNT)],
        theirs(v2.RandomErasing(1, (0.1, 0.9)), lambda i, j, h, w, v: [i, j, h, w]),
    )
    monkeypatch.setattr(
        affine, "affine", lambda _, a, move, scale, shear: [a, *move, scale, *shear]
    )
    given = 20, (0.1, 0.3), (0.5, 2), (-5, 10, 0, 20)
    assert_alike(
        ours(ops.RandomAffine(*given), lambda view: view.matrix),
        theirs(v2.RandomAffine(*given), lambda **p: np.hstack(list(p.values()))),
    )
    angles = ours(ops.RandomRotation((-10, 50)), lambda view: [-view.matrix[0]])
    assert_alike(angles, theirs(v2.RandomRotation((-10, 50)), lambda angle: [angle]))


@pytest.mark.parametrize(
    ("op", "chance"),
    [
        (ops.RandomGrayscale(), 0.1),
        (ops.RandomSolarize(128, 0.2), 0.2),
        (ops.RandomErasing(0.25), 0.25),
        (ops.RandomApply([ops.Pad(1)], 0.8), 0.8),
        (
            ops.RandomChoice([ops.Pad(1), ops.RandomFlip(0), [ops.Pad(2), ops.Pad(3)]], [1, 5, 2]),
            3 / 8,
        ),
    ],
)
def test_chances_hold(op, chance):
    whole = Whole((60, 80))
    changed = sum(op.apply(whole, draws(key)) != whole for key in range(COUNT))
    assert stats.binomtest(changed, COUNT, chance).pvalue > UNLIKELY


def test_erased_noise_is_normal():
    erasing = ops.RandomErasing(1, (0.5, 0.6), value="random")
    after = draw(np.zeros((60, 80, 3), np.uint8), ops.Normalize(0, 1), erasing)
    assert stats.kstest(after[after != 0], "norm").pvalue > UNLIKELY
    before = draw(np.zeros((60, 80, 3), np.uint8), erasing, ops.Normalize(MEAN, STD))
    unclipped = (after != 0) & (abs(after) < 1.7)
    assert abs(before - after)[unclipped].max() < 0.01


@pytest.mark.parametrize("alphas", [(0.8, 1.0), (0.2, 0), (0, 1.0)])
def test_mixup_is_drawn_as_by_timm(alphas):
    def rows(mix, convert):
        for _ in range(COUNT // 2):
            images = np.repeat(np.float32([0, 1]), 3 * 12 * 20).reshape(2, 3, 12, 20)
            images, labels = map(np.asarray, mix(convert(images), convert(np.array([0, 2]))))
            share = images[0].mean()
            np.testing.assert_allclose(
                labels[0], np.array([1 - share, 0, share]) * 0.9 + 0.1 / 3, atol=1e-5
            )
            assert np.allclose(images[0] + images[1], 1) and np.allclose(labels[0], labels[1, ::-1])
            yield share, images[0].std(), images[0, 0, 0].mean(), images[0, 0, :, -1].mean()

    ours = ops.mixup(3, *alphas, smoothing=0.1)
    theirs = Mixup(*alphas, num_classes=3, label_smoothing=0.1)
    assert_alike(list(rows(lambda *pair: ours(pair), np.asarray)), list(rows(theirs, torch.tensor)))
