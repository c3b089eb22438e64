import io
import itertools
import random
import re
import zlib

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torchvision import tv_tensors
from torchvision.ops import box_convert
from torchvision.transforms import v2

import feedline as fl
from feedline.core.errors import SampleError
from feedline.image import CenterCrop, Pad, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from feedline.image.render import Options, planned
from image.pictures import draw, encode, noise
from support import run

PICTURE = noise(12, 20, 3)
LABELS = noise(12, 20, seed=1)
OPS = (RandomResizedCrop((9, 7)), Pad((1, 2, 3, 4), fill=9), RandomFlip(1))

sides = st.integers(4, 40)
sizes = sides | st.tuples(sides, sides)
paddings = st.tuples(*[st.integers(0, 6)] * 4)
chains = st.lists(
    st.one_of(
        st.builds(RandomResizedCrop, sizes),
        st.builds(Resize, sizes),
        st.builds(CenterCrop, sizes),
        st.builds(RandomCrop, st.integers(4, 12), paddings),
        st.builds(Pad, paddings),
        st.builds(RandomFlip),
    ),
    max_size=4,
)
keys = st.integers(0, 2**64 - 1)


def follow(image, ops, key=0, *, mask=None, boxes=None, exif=False):
    plan = planned(image, ops, key, Options(exif=exif))
    moved = plan.follow({"seg": mask}, {"xyxy": boxes}, Options())
    return plan.painted(np.empty), moved["seg"], moved["xyxy"]


def moved_mask(mask):
    return follow(PICTURE, OPS, mask=mask)[1]


def fits(image, ops, key):
    try:
        return draw(image, *ops, key=key).size < 100_000
    except SampleError:  # Too small for a RandomCrop.
        return False


def by_torchvision(op, value, size, chance):
    """One op on a Pillow image or a tv_tensor, with our draws in place of torch's."""
    nearest = v2.InterpolationMode.NEAREST_EXACT
    match op:
        case RandomResizedCrop():
            return v2.functional.resized_crop(value, *op.box(size, chance), op.size, nearest)
        case Resize():
            return v2.Resize(op.size, nearest)(value)
        case CenterCrop():
            # Where it pads by an odd number, it may put boxes a pixel off their image.
            down, across = np.subtract(op.size, size).clip(0).tolist()
            padding = [across // 2, down // 2, (across + 1) // 2, (down + 1) // 2]
            return v2.CenterCrop(op.size)(v2.Pad(padding)(value))
        case Pad():
            return v2.Pad(op.padding)(value)
        case RandomFlip():
            return v2.functional.horizontal_flip(value) if chance() < op.p else value
    value = v2.Pad(op.padding)(value)
    spares = np.subtract(v2.functional.get_size(value), op.size)
    return v2.functional.crop(value, *[int(chance() * (n + 1)) for n in spares], *op.size)


def through_torchvision(ops, value, key):
    chance = random.Random(key).random
    for op in ops:
        value = by_torchvision(op, value, v2.functional.get_size(value), chance)
    return value


@settings(max_examples=150)
@given(chains, sides, sides, keys)
def test_chains_match_pillows_nearest_and_torchvisions_boxes(ops, height, width, key):
    image, labels = noise(height, width, 3), noise(height, width, seed=1)
    assume(fits(image, ops, key))
    corners = np.sort(np.random.default_rng(key).random((5, 2, 2)), 1) * (width, height)
    boxes = corners.reshape(5, 4)
    pixels, mask, moved = follow(image, ops, key, mask=labels, boxes=boxes)
    assert np.array_equal(pixels, draw(image, *ops, key=key))
    assert np.array_equal(mask, through_torchvision(ops, Image.fromarray(labels), key))
    theirs = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width))
    assert moved == pytest.approx(through_torchvision(ops, theirs, key).numpy(), abs=1e-3)


def test_every_ratio_matches_pillows_nearest():
    for length, scaled in itertools.product([*range(1, 25), 224, 375, 500], repeat=2):
        labels = np.arange(length, dtype=np.int32)[None]
        ours = follow(noise(1, length), [Resize((1, scaled))], mask=labels)[1]
        assert np.array_equal(ours, Image.fromarray(labels).resize((scaled, 1), Image.NEAREST))


def test_a_stack_matches_torchvisions_masks():
    # At these ratios no centre falls on an edge, where torch's float32 may round the other way.
    ops = [CenterCrop((9, 21)), Resize((21, 11)), RandomCrop(8, 2), RandomFlip(), Pad((1, 2))]
    for key in range(10):
        stack = tv_tensors.Mask(noise(3, 12, 20, seed=key))
        ours = follow(PICTURE, ops, key, mask=stack)[1]
        assert np.array_equal(ours, through_torchvision(ops, stack, key))


@settings(max_examples=200)
@given(chains, st.integers(1, 8), st.sampled_from(["PNG", "TIFF"]), keys)
def test_a_mask_and_a_box_stay_on_their_object(ops, orientation, format, key):
    rng = random.Random(key)
    (x1, x2), (y1, y2) = sorted(rng.sample(range(49), 2)), sorted(rng.sample(range(37), 2))
    labels, exif = np.zeros((36, 48), np.uint8), Image.Exif()
    labels[y1:y2, x1:x2], exif[ExifTags.Base.Orientation] = 1, orientation
    # With no resize all three agree exactly. One is added below; more would blur the edges.
    ops = [op for op in ops if not isinstance(op, Resize | RandomResizedCrop)]
    data = encode(labels * 255, format, exif=exif)
    assume(fits(draw(data, exif=True), ops, key))
    marks = {"mask": labels, "boxes": [x1, y1, x2, y2], "exif": True}
    pixels, mask, box = follow(data, ops, key, **marks)
    assert np.array_equal(mask * 255, pixels[:, :, 0])
    inside = np.zeros_like(mask)
    x1, y1, x2, y2 = box.astype(int)
    inside[y1:y2, x1:x2] = 1
    assert np.array_equal(mask, inside)

    last = rng.choice([Resize(rng.randint(4, 90)), RandomResizedCrop(rng.randint(4, 90))])
    pixels, mask, box = follow(data, [*ops, last], key, **marks)
    assert mask[pixels[:, :, 0] == 255].all()
    assert not mask[pixels[:, :, 0] == 0].any()
    y, x = np.indices(mask.shape) + 0.5
    depth = np.minimum.reduce([x - box[0], y - box[1], box[2] - x, box[3] - y])
    assert mask[depth > 1e-3].all()
    assert not mask[depth < -1e-3].any()


def palette(labels):
    image = Image.fromarray(labels)
    image.putpalette(noise(768).tobytes())
    return image


def grey_png(bits, rows):
    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = (20).to_bytes(4) + (12).to_bytes(4) + bytes([bits, 0, 0, 0, 0])
    stream = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", stream)


DEEP, WIDE, FEW = LABELS.astype(np.uint16) * 251, LABELS.astype(np.int32) * 70_001 - 9, LABELS % 16
UPSIDE_DOWN = Image.Exif()
UPSIDE_DOWN[ExifTags.Base.Orientation] = 3
SIDEWAYS = Image.Exif()
SIDEWAYS[ExifTags.Base.Orientation] = 6
GREY_JPEG = encode(LABELS, "JPEG")
MASKS = {
    "grey PNG": (encode(LABELS, "PNG"), LABELS),
    "palette PNG": (encode(palette(LABELS), "PNG", transparency=0), LABELS),
    "4-bit palette PNG": (encode(palette(FEW), "PNG", bits=4), FEW),
    "4-bit grey PNG": (grey_png(4, FEW[:, ::2] << 4 | FEW[:, 1::2]), FEW),
    "1-bit PNG": (encode(LABELS > 99, "PNG"), (LABELS > 99).astype(np.uint8)),
    "16-bit PNG": (encode(DEEP, "PNG"), DEEP),
    "colour PNG": (encode(PICTURE, "PNG"), PICTURE),
    "RGBA PNG": (encode(noise(12, 20, 4), "PNG"), noise(12, 20, 4)),
    "GIF": (encode(palette(LABELS), "GIF", optimize=False), LABELS),
    "BMP": (encode(palette(LABELS), "BMP"), LABELS),
    "PGM": (encode(LABELS, "PPM"), LABELS),
    "PGM up to 15": (b"P5 20 12 15 " + FEW.tobytes(), FEW),
    "PGM up to 999": (b"P5 20 12 999 " + LABELS.astype(">u2").tobytes(), LABELS.astype(np.int32)),
    "32-bit TIFF": (encode(WIDE, "TIFF"), WIDE),
    "big-endian TIFF": (encode(DEEP.astype(">u2"), "TIFF"), DEEP),
    "TIFF with an orientation": (encode(LABELS, "TIFF", exif=UPSIDE_DOWN), LABELS),
    "JPEG": (GREY_JPEG, np.asarray(Image.open(io.BytesIO(GREY_JPEG)))),
    "bytearray": (bytearray(encode(LABELS, "PNG")), LABELS),
    "Pillow image": (palette(LABELS), LABELS),
    "tensor": (torch.from_numpy(WIDE).long(), WIDE.astype(np.int64)),
    "bool": (LABELS > 99, LABELS > 99),
    "uint64": (LABELS + np.uint64(2**63), LABELS + np.uint64(2**63)),
    "depths": (LABELS / np.float32(7), LABELS / np.float32(7)),
    "one channel": (LABELS[:, :, None], LABELS[:, :, None]),
    "nested lists": (LABELS.tolist(), LABELS.astype(np.int64)),
}


@pytest.mark.parametrize(("value", "labels"), MASKS.values(), ids=MASKS)
def test_a_mask_keeps_its_numbers(value, labels):
    same = follow(PICTURE, [], mask=value, exif=True)[1]
    assert (same.dtype, same.shape, same.tobytes()) == (
        labels.dtype,
        labels.shape,
        labels.tobytes(),
    )
    assert same.flags.writeable
    assert not np.shares_memory(same, labels)
    places = Image.fromarray(np.arange(1, 241, dtype=np.int32).reshape(12, 20))
    table = np.concatenate([np.zeros_like(labels[0, :1]), labels.reshape(240, *labels.shape[2:])])
    assert np.array_equal(moved_mask(value), table[np.asarray(through_torchvision(OPS, places, 0))])


def test_stacks_and_lists_of_masks_keep_their_form():
    stack = noise(5, 12, 20)
    each = [moved_mask(mask) for mask in stack]
    assert np.array_equal(moved_mask(stack), each)
    assert moved_mask(stack[:0]).shape == (0, 15, 11)
    for form in (list, tuple):
        moved = moved_mask(form(encode(mask, "PNG") for mask in stack))
        assert type(moved) is form
        assert np.array_equal(moved, each)
    assert moved_mask([]) == []
    assert follow(PICTURE, OPS)[1:] == (None, None)


def test_a_cube_is_not_guessed_at():
    with pytest.raises(SampleError, match=r"\(3, 3, 3\) may be.*list"):
        follow(noise(3, 3), [], mask=noise(3, 3, 3))
    assert follow(noise(3, 3), [], mask=encode(noise(3, 3, 3), "PNG"))[1].shape == (3, 3, 3)


def test_annotations_turn_only_with_exif():
    data = encode(PICTURE, "JPEG", exif=UPSIDE_DOWN)
    _, mask, box = follow(data, [], mask=LABELS, boxes=[0, 0, 2, 3])
    assert (mask.tolist(), box.tolist()) == (LABELS.tolist(), [0, 0, 2, 3])
    _, mask, box = follow(data, [], mask=LABELS[None], boxes=[0, 0, 2, 3], exif=True)
    assert (mask[0].tolist(), box.tolist()) == (LABELS[::-1, ::-1].tolist(), [18, 9, 20, 12])


@pytest.mark.parametrize("form", [list, np.array, np.uint8, np.float16, torch.tensor])
def test_boxes_are_clipped_at_each_step_and_never_dropped(form):
    boxes = form([[0, 0, 30, 30], [0, 0, 2, 2], [9, 5, 11, 9]])
    moved = follow(PICTURE, [CenterCrop(4), Pad(10), RandomFlip(1)], boxes=boxes)[2]
    assert moved.dtype == np.float32
    assert moved.tolist() == [[10, 10, 14, 14], [14, 10, 14, 10], [11, 11, 13, 14]]
    assert boxes[0][2] == 30


@pytest.mark.parametrize("boxes", [[], (), np.empty(0), np.empty((0, 4), int), torch.empty(0, 4)])
def test_no_boxes(boxes):
    moved = follow(PICTURE, OPS, boxes=boxes)[2]
    assert (moved.shape, moved.dtype) == ((0, 4), np.float32)


def test_exif_belongs_to_the_first_decoding_of_a_field():
    data = fl.source([dict.fromkeys("ab", encode(PICTURE, "JPEG", exif=SIDEWAYS))])
    unturned = data.decode_image("a")
    for later in unturned, unturned.map(dict), fl.concat([data, unturned]):
        with pytest.raises(fl.FeedlineError, match=r"field 'a'\. Pass exif=True to that first"):
            later.decode_image("a", exif=True)
    turned = data.decode_image("a", exif=True).decode_image("a").decode_image(["a", "b"], exif=True)
    assert [image.shape for image in run(turned)[0].values()] == [(20, 12, 3)] * 2


def bounding(numbers, format, size=(12, 20)):
    return tv_tensors.BoundingBoxes(numbers, format=format, canvas_size=size)


def loaded_boxes(boxes, **options):
    data = fl.source([{"image": encode(PICTURE, "JPEG", exif=SIDEWAYS), "boxes": boxes}])
    return run(data.decode_image("image", *OPS, boxes="boxes", exif=True, **options))[0]["boxes"]


@pytest.mark.parametrize("format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_come_and_go_in_any_format(format):
    corners = torch.tensor([[2.0, 1, 17, 10], [8, 4, 12, 9]])
    given = box_convert(corners, "xyxy", format)
    expected = box_convert(torch.from_numpy(loaded_boxes(corners)), "xyxy", format).numpy()
    assert loaded_boxes(given.tolist(), box_format=format) == pytest.approx(expected, abs=1e-4)
    assert loaded_boxes(bounding(given, format)) == pytest.approx(expected, abs=1e-4)
    fractions = loaded_boxes(given / torch.tensor([20, 12] * 2), box_format=f"{format}_fraction")
    assert fractions * ([11, 15] * 2) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("boxes", "format", "message"),
    [
        ([[0.1, 0.2, 0.4, 1.02], [0, 0, 1, 1]], None, "box_format='xyxy_fraction'"),
        ([0.5, 0.5, 0.2, 0.1], "cxcywh", "box_format='cxcywh_fraction'"),
        ([2, 2, 5, 5], "xywh_fraction", "box_format='xywh'"),
        ([2, 2, -1, 5], "xywh", "ends before it starts"),
        (bounding([2, 2, 5, 5], "XYWH"), "xyxy", "XYWH, not in box_format='xyxy'"),
        ([2, 2, 5, 5], "coco", "'xywh' or 'cxcywh'"),
    ],
)
def test_boxes_that_cannot_be_in_their_format_are_refused(boxes, format, message):
    with pytest.raises(fl.FeedlineError, match=message):
        loaded_boxes(boxes, box_format=format)


@pytest.mark.parametrize(
    "boxes",
    [
        [[0, 0, 1, 1]],
        [[0.2, 0.2, 0.9, 0.9], [3, 3, 9, 9]],
        [[0, 0, 0, 0]],
        [[30, 0, 40, 5], [1, 1, 5, 5]],
    ],
)
def test_small_boxes_and_strays_are_still_pixels(boxes):
    assert follow(PICTURE, [], boxes=boxes)[2] == pytest.approx(np.clip(boxes, 0, [20, 12] * 2))


BAD = {
    "another size": ("mask", noise(6, 10), "6 high and 10 wide.*12 high and 20 wide"),
    "a file of another size": ("mask", encode(noise(6, 12, 3), "PNG"), "6 high and 12 wide.*12"),
    "a stack of another size": ("mask", noise(2, 6, 10), r"\(2, 6, 10\).*12 high and 20 wide"),
    "turned": ("mask", LABELS.T, "EXIF"),
    "flat": ("mask", LABELS.ravel(), r"\(240,\)"),
    "a path": ("mask", "mask.png", "type str.*read paths"),
    "run lengths": ("mask", {"counts": "a", "size": [12, 20]}, "type dict.*run lengths"),
    "polygons": ("mask", [[1.0, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7, 8]], "polygons"),
    "empty": ("mask", b"", "0 bytes"),
    "cut": ("mask", encode(LABELS, "PNG")[:99], "truncated"),
    "cut JPEG": ("mask", GREY_JPEG[:-30], "truncated"),
    "deep colour": ("mask", b"P6 20 12 65535 " + bytes(1440), "16 bits"),
    "bfloat16": ("mask", torch.zeros(12, 20, dtype=torch.bfloat16), "bfloat16"),
    "not on the CPU": ("mask", torch.zeros(12, 20, device="meta"), "on meta"),
    "with classes": ("boxes", np.zeros((2, 5)), r"\(2, 5\)"),
    "in one row": ("boxes", [0] * 8, r"\(8,\)"),
    "ragged": ("boxes", [[0, 0, 1, 1], [0, 0]], "ragged"),
    "text": ("boxes", ["0", "0", "1", "1"], "more than numbers"),
    "bytes": ("boxes", bytearray(4), "bytearray"),
    "NaN": ("boxes", [0, 0, np.nan, 1], "not finite"),
    "width and height": ("boxes", [8, 8, 2, 2], "width, height"),
    "in thousandths": ("boxes", [[100, 200, 400, 600], [0, 0, 0, 0]], "beyond the image"),
    "rotated": ("boxes", bounding([[1.0, 1, 5, 5, 9]], "XYWHR"), "XYWHR"),
    "on another canvas": ("boxes", bounding([1, 1, 5, 5], "XYXY", (24, 40)), r"\(24, 40\)"),
}


@pytest.mark.parametrize(("kind", "value", "cause"), BAD.values(), ids=BAD)
def test_a_bad_value_is_refused_with_field_cause_and_fix(kind, value, cause):
    with pytest.raises(SampleError, match=cause) as caught:
        follow(PICTURE, OPS, **{kind: value})
    field = "seg" if kind == "mask" else "xyxy"
    assert re.fullmatch(rf".*field '{field}': [A-Z].+\. [A-Z].+\.", str(caught.value))


@pytest.mark.parametrize("name", ["boxes", "masks"])
def test_annotations_are_not_left_behind(name):
    data = fl.source([{"image": np.zeros((4, 4, 3), np.uint8), name: [[0, 0, 2, 2]]}])
    with pytest.raises(fl.FeedlineError, match=f"Pass {name}="):
        run(data.decode_image("image", fl.image.RandomFlip()))
    (sample,) = run(data.decode_image("image", fl.image.ColorJitter(0.1)))
    assert sample[name] == [[0, 0, 2, 2]]
