"""Ops as users combine them: views, shared geometry, functions, masks, and what is refused."""

import io
import random
import re
import tracemalloc

import numpy as np
import pytest
import torch
import xxhash
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline as fl
from feedline import image as ops
from feedline.image.jpeg import Jpeg
from feedline.stages.decode_image import Results
from image.pictures import difference, draw, encode, noise, picture

PIXELS = picture((120, 160), 0)
JPEG = encode(PIXELS, "JPEG")
CROP, FLIP = ops.RandomResizedCrop(32), ops.RandomFlip()
EVERY = [
    ops.ColorJitter(0.4, 0.4, 0.4, 0.1),
    ops.RandomGrayscale(0.5),
    ops.GaussianBlur(23),
    ops.RandomSolarize(128),
    ops.RandomRotation(180, "bicubic", expand=True),
    ops.RandomAffine(30, (0.2, 0.2), (0.5, 2), 20, "bilinear"),
    ops.RandAugment(),
    ops.RandAugment("rand-m9-mstd0.5-inc1"),
    ops.TrivialAugmentWide(),
    ops.RandomErasing(value="random"),
    ops.RandomApply([ops.Pad(2)]),
    ops.RandomChoice([ops.Resize(5), FLIP]),
]


def run(sample, *given, count=1, batch=None, **options):
    data = fl.source([sample] * count).decode_image(*given, **options)
    with fl.Loader(data.batch(batch) if batch else data, workers=0) as loader:
        return list(loader)


@pytest.mark.parametrize("mode", [{}, {"gray": True}, {"alpha": True}])
def test_ops_give_the_same_together_as_one_by_one(mode):
    """So fusing, and painting only what is wanted, change nothing."""
    fixed = [
        ops.ColorJitter(contrast=(1.5, 1.5)),
        ops.ColorJitter(hue=(0.2, 0.2)),
        ops.GaussianBlur(5, 1.0),
        ops.RandomRotation((20, 20), "bilinear", fill=9),
        ops.RandomFlip(1),
        ops.CenterCrop((9, 14)),
        ops.Pad(2, 77),
        ops.Resize(11),
    ]
    for seed in range(60):
        chosen = random.Random(seed).choices(fixed, k=5)
        expected = source = noise(1 + seed % 13, 1 + seed // 2, 4, seed=seed)
        for op in chosen:
            expected = draw(expected, op, **mode)
        assert np.array_equal(draw(source, *chosen, **mode), expected), chosen
        planes = draw(source, *chosen, ops.ChannelsFirst(), **mode)
        assert np.array_equal(planes, expected.transpose(2, 0, 1))


def test_every_op_takes_tiny_images_and_leaves_its_input_alone():
    for key in range(40):
        source = noise(1 + key % 3, 1 + key % 4, 3, seed=key)
        source.flags.writeable = False
        for op in EVERY:
            assert draw(source, op, key=key, gray=key % 5 == 0).size


def test_the_draws_are_kept():
    """Saved states go on with the same bytes only while this holds."""
    digest = xxhash.xxh3_64()
    for key in range(30):
        digest.update(draw(PIXELS, *EVERY, CROP, ops.Normalize(0.5, 0.25), EVERY[9], key=key))
    assert digest.hexdigest() == "5ffafe71909cd04e"


@pytest.mark.parametrize("draft", [False, True])
def test_views_come_from_one_decode(draft, monkeypatch):
    reads, read = [], Jpeg.read
    monkeypatch.setattr(Jpeg, "read", lambda *given: reads.append(given[1:]) or read(*given))
    middle, small = [ops.CenterCrop(64), ops.Resize(24)], [ops.CenterCrop(40), ops.Resize(8)]
    views = {"image": [middle, [*middle, ops.RandomFlip(1)]], "small": [small] * 3}
    (batch,) = run({"image": JPEG, "n": 1}, "image", views=views, draft=draft, count=2, batch=2)
    assert {name: batch[name].shape[1:] for name in batch} == {
        "n": (),
        "image": (2, 24, 24, 3),
        "small": (3, 8, 8, 3),
    }
    assert reads == [((0, 0, 60, 80), 2) if draft else ((28, 48, 64, 64), 1)] * 2
    assert np.array_equal(batch["image"][0, 0], draw(JPEG, *middle, draft=draft))
    assert np.array_equal(batch["image"][0, 1], batch["image"][0, 0, :, ::-1])
    assert difference(batch["small"][1, 2], draw(JPEG, *small)).mean() <= 3 * draft


def test_views_share_the_ops_before_them_and_draw_their_own():
    views = {"same": [[], [lambda image: image]], "own": [[ops.RandomCrop(8)]] * 2}
    (sample,) = run({"a": {"jpg": JPEG}}, "a.jpg", CROP, views=views)
    assert np.array_equal(*sample["same"]) and not np.array_equal(*sample["own"])
    assert sample["a"] == {}


def test_several_images_and_frames_share_one_draw():
    given = CROP, FLIP, *EVERY[:4], ops.RandAugment("rand-m9"), v2.RandomRotation(90)
    sample = {"a": PIXELS, "b": encode(PIXELS, "PNG"), "clip": np.stack([PIXELS] * 3)}
    first, second = run(sample, ["a", "b", "clip"], *given, ops.ChannelsFirst(), count=2)
    assert first["clip"].shape == (3, 3, 32, 32) and not np.array_equal(first["a"], second["a"])
    assert (first["clip"] == first["a"]).all() and (first["b"] == first["a"]).all()
    (viewed,) = run(sample, "clip", views={"v": [[CROP]] * 2})
    assert viewed["v"].shape == (2, 3, 32, 32, 3) and (viewed["v"] == viewed["v"][:, :1]).all()


def test_a_larger_image_gets_the_geometry_at_its_scale():
    sample = {"low": PIXELS, "high": PIXELS.repeat(3, 0).repeat(3, 1)}
    given = ops.RandomCrop(20, 4), FLIP, ops.RandomAffine(0, (0.3, 0.3)), ops.RandomErasing(1)
    (batch,) = run(sample, ["low", "high"], *given, count=8, batch=8)
    assert np.array_equal(batch["high"], batch["low"].repeat(3, 1).repeat(3, 2))
    with pytest.raises(fl.FeedlineError, match=r"field 'low'.* Name the smallest first"):
        run(sample, ["high", "low"], *given)


def test_alpha_is_kept_as_by_pillow():
    image = Image.fromarray(np.dstack([PIXELS, noise(120, 160) | 128]))
    (sample,) = run({"a": encode(image, "PNG")}, "a", ops.Resize((50, 70)), ops.Pad(1), mode="rgba")
    assert difference(sample["a"], ImageOps.expand(image.resize((70, 50), 2), 1)).max() <= 3
    palette = encode(Image.fromarray(PIXELS).quantize(4), "PNG", transparency=1)
    assert np.array_equal(
        draw(palette, alpha=True), Image.open(io.BytesIO(palette)).convert("RGBA")
    )
    assert (draw(JPEG, CROP, *EVERY[:4], alpha=True)[..., 3] == 255).all()


@pytest.mark.parametrize("size", [(120, 160), (30, 160), (160, 30), (100, 167), (100, 166)])
def test_max_size_is_torchvisions(size):
    theirs = v2.Resize(80, max_size=133)(Image.new("L", size[::-1]))
    assert draw(noise(*size), ops.Resize(80, max_size=133)).shape[:2] == theirs.size[::-1]


def test_masks_and_boxes_follow_warps():
    mask, boxes = np.zeros((120, 160), np.int16), np.float32([[40, 30, 90, 70], [5, 5, 5, 60]])
    mask[30:70, 40:90] = 1000
    sample = {"image": np.uint8(mask > 0), "target": {"masks": mask[None], "boxes": boxes}}
    given = (
        ops.RandomAffine(40, (0.1, 0.1), (0.6, 1), 10),
        FLIP,
        ops.RandomRotation(90, expand=True),
    )
    marks = {"masks": "target.masks", "boxes": "target.boxes"}
    for each in run(sample, "image", *given, ops.Pad(3), count=10, **marks):
        (moved,), (box, empty) = each["target"]["masks"], each["target"]["boxes"]
        assert moved.dtype == np.int16 and np.array_equal(
            moved, each["image"][..., 0] * np.int16(1000)
        )
        rows, columns = moved.nonzero()
        assert (box[:2] <= np.add([columns.min(), rows.min()], 1.5)).all()
        assert (box[2:] >= np.add([columns.max(), rows.max()], -0.5)).all()
        assert (empty[:2] == empty[2:]).all()
    fixed = (25, 25), None, (0.8, 0.8), (7, 7)
    theirs = v2.RandomAffine(*fixed)(
        tv_tensors.BoundingBoxes(boxes[:1], format="XYXY", canvas_size=mask.shape)
    )
    (ours,) = run(sample, "image", ops.RandomAffine(*fixed), v2.ColorJitter(0.4), **marks)
    np.testing.assert_allclose(ours["target"]["boxes"][:1], theirs, atol=1e-3)


def test_a_box_that_a_warp_takes_past_a_corner_has_no_area():
    (mask := np.zeros((100, 100), np.uint8))[:12, 20:80] = 1
    sample = {"image": mask, "mask": mask, "box": [20, 0, 80, 12]}
    warp = ops.RandomAffine((45, 45), scale=(2, 2))
    (moved,) = run(sample, "image", warp, masks="mask", boxes="box")
    assert not moved["mask"].any() and (moved["box"][:2] == moved["box"][2:]).all()


def test_lists_and_mixed_batches_are_not_copied(monkeypatch):
    made, allocate = [], Results.__call__
    monkeypatch.setattr(
        Results, "__call__", lambda *given: made.append(allocate(*given)) or made[-1]
    )
    source = fl.source([{"label": 1, "image": JPEG, "mask": PIXELS[..., 0], "other": PIXELS}] * 2)
    lists = source.decode_image("image", ops.Resize(9), masks="mask").batch(2, collate=list)
    (first, _) = next(iter(fl.Loader(lists, workers=0)))
    assert first["image"] is made[0] and list(first) == ["label", "image", "mask", "other"]
    assert first["mask"].shape == (9, 12) and not np.shares_memory(first["other"], PIXELS)
    mixed = source.decode_image("image", CROP).batch(2).map(ops.mixup(2))
    assert np.shares_memory(next(iter(fl.Loader(mixed, workers=0)))["image"], made[2])


def test_other_libraries_transforms_work_unchanged_and_repeat():
    state, whole = (
        torch.get_rng_state(),
        create_transform(32, is_training=True, auto_augment="rand-m9"),
    )
    first, again = (
        run({"image": JPEG}, "image", whole, count=2, batch=2)[0]["image"] for _ in "12"
    )
    assert (first.shape, first.dtype) == ((2, 3, 32, 32), np.float32)
    assert np.array_equal(first, again) and not np.array_equal(*first)
    assert torch.equal(state, torch.get_rng_state())
    chain = (
        ops.RandomApply([ImageOps.mirror], 1),
        ops.CenterCrop(9),
        v2.ToImage(),
        v2.ToDtype(torch.float32),
    )
    (sample,) = run({"image": PIXELS}, "image", *chain)
    assert np.array_equal(sample["image"].transpose(1, 2, 0), draw(PIXELS[:, ::-1], chain[1]))


def test_mixup_in_a_pipeline_leaves_padding_out():
    images = np.arange(5, dtype=np.uint8).repeat(8 * 8 * 3).reshape(5, 8, 8, 3) * 50
    data = fl.arrays({"image": images, "label": np.arange(5)}).batch(8, remainder="pad")
    with fl.Loader(data.map(ops.mixup(5)), workers=0) as loader:
        batches = [batch for _ in range(8) for batch in loader]
    for batch in batches:
        expected = batch["label"][:5] @ np.arange(0, 250, 50)
        np.testing.assert_allclose(batch["image"][:5].mean((1, 2, 3)), expected, atol=0.51)
    assert len({batch["image"].tobytes() for batch in batches}) > 4
    assert images[:, 0, 0, 0].tolist() == [0, 50, 100, 150, 200]


def test_each_op_has_its_own_time():
    given = CROP, EVERY[0], v2.RandomInvert(), ops.Normalize(0.5, 0.5)
    data = fl.source([{"a": JPEG, "m": PIXELS}] * 8).decode_image("a", *given, masks="m")
    with fl.Loader(data.batch(2), workers=0) as loader:
        list(loader)
        stats = loader.stats()
    names = ("RandomResizedCrop", "ColorJitter", "RandomInvert", "Normalize", "mask 'm'")
    assert all(stats["stage_seconds"][f"decode_image('a'): {name}"] > 0 for name in names)
    assert sum(stats["stage_seconds"].values()) <= stats["worker_seconds"]


NORMALIZE = ops.Normalize(0.5, 0.5)
BOXED = {"a": JPEG, "b": [], "taken": 1}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ops.ColorJitter(hue=0.7), "hue=0.7 is not allowed. Pass a number from 0 to 0.5"),
        (lambda: ops.ColorJitter((2, 1)), "smaller number first"),
        (lambda: ops.GaussianBlur(4), "odd numbers"),
        (lambda: ops.GaussianBlur(3, 0), "two positive numbers"),
        (lambda: ops.RandomSolarize(0.5), "Pass 128"),
        (lambda: ops.RandomAffine(5, translate=(9, 9)), "from 0 to 1"),
        (lambda: ops.RandomRotation(float("nan")), "degrees=nan"),
        (lambda: ops.RandAugment("rand-m9-x1"), "not a RandAugment string"),
        (lambda: ops.RandAugment(magnitude=31), "at most 30"),
        (lambda: ops.Normalize(123, 58), "white is 1"),
        (lambda: ops.Normalize(0, 1, "int8"), "'float32' or 'float16'"),
        (lambda: ops.RandomApply(FLIP), "Pass a list of ops"),
        (lambda: ops.RandomApply([NORMALIZE]), "every image"),
        (lambda: ops.RandomChoice([FLIP], [1, 2]), "Pass 1 numbers"),
        (lambda: ops.Resize((8, 8), max_size=9), "no effect"),
        (lambda: run(BOXED, "a", ops.ChannelsFirst), "Write ChannelsFirst(...)"),
        (lambda: run(BOXED, "a", NORMALIZE, FLIP), "RandomFlip follows Normalize"),
        (lambda: run(BOXED, "a", ops.Normalize([0] * 3, 1), mode="gray"), "have 1 channel."),
        (lambda: run(BOXED, "a", ops.RandomErasing(value=0.5)), "put it after Normalize"),
        (lambda: run(BOXED, "a", ImageOps.mirror, boxes="b"), "mirror may move pixels"),
        (lambda: run(BOXED, "a", v2.Compose([v2.RandomCrop(4)]), boxes="b"), "may move pixels"),
        (lambda: run(BOXED, "a", lambda image: None), "<lambda> returned None"),
        (lambda: run(BOXED, "a", lambda image: 1 / 0), "ZeroDivisionError"),
        (lambda: run(BOXED, "a", v2.ToImage(), FLIP), "Put that function last"),
        (lambda: run(BOXED, "a", v2.ToImage(), views={"v": [[]]}), "last in each view"),
        (lambda: run(BOXED, "a", views={"v": [CROP, FLIP]}), "write [ops]"),
        (lambda: run(BOXED, "a", views={"v": [[CROP], [ops.CenterCrop(4)]]}), "name of its own"),
        (lambda: run(BOXED, "a", views={"v": [[CROP], []]}), "cannot be stacked"),
        (lambda: run(BOXED, "a", views={"v": [[]]}, boxes="b"), "could not follow"),
        (lambda: run(BOXED, "a", views={"taken": [[]]}), "has a field 'taken' already"),
        (lambda: run(BOXED, "a.b"), "there is no field 'b'"),
        (lambda: ops.mixup(3)((noise(2, 8, 8, 3), np.array([0, 3]))), "the label 3"),
        (lambda: ops.mixup(3)({"image": PIXELS, "label": 1}), "Put it after batch"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(fl.FeedlineError, match=re.escape(message)):
        attempt()


def first_batch(images):
    data = fl.source([{"image": each} for each in images]).decode_image("image", CROP)
    with fl.Loader(data.batch(len(images)), workers=0) as loader:
        return next(iter(loader))


def test_of_two_bad_images_the_first_is_named_though_its_fault_shows_later():
    damaged = JPEG[:-400] + JPEG[-2:]
    with pytest.raises(fl.FeedlineError, match=r"1\b.*JPEG is damaged"):
        first_batch([JPEG, damaged, b"no image"])


def test_images_that_are_decoded_whole_are_not_all_held_at_once():
    pixels = np.zeros((600, 600, 3), np.uint8)
    images = [encode(pixels, "BMP")] * 16
    first_batch(images[:1])  # Imports would count.
    tracemalloc.start()
    try:
        first_batch(images)
        assert pixels.nbytes < tracemalloc.get_traced_memory()[1] < 4 * pixels.nbytes
    finally:
        tracemalloc.stop()
