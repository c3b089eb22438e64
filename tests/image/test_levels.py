"""A file's sign, depth and polarity are honoured in images, and undone in masks."""

import errno
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

import feedline as fl
from feedline.core.errors import SampleError
from feedline.image.geometry import Whole
from feedline.image.masks import follow_mask
from image.pictures import draw, encode, noise
from support import run

PHOTOMETRIC, SAMPLES, PLANES, EXTRA, FORMAT = 262, 277, 284, 338, 339


def tiff(strips, width, bits, tags, order="<", packed=False):
    """One row, in one strip for each plane."""
    strips = [zlib.compress(strip) if packed else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = {256: width, 257: 1, 258: bits, 259: 8 if packed else 1, PHOTOMETRIC: 1} | tags
    tags |= {273: np.cumsum([8, *sizes[:-1]]).tolist(), 278: 1, 279: sizes}
    body, entries = b"".join(strips), b""
    for tag, value in sorted(tags.items()):
        data = np.array(value, f"{order}u2").tobytes()
        field = data.ljust(4, b"\0") if len(data) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        entries, body = (
            entries + struct.pack(f"{order}HHI", tag, 3, len(data) // 2) + field,
            body + data,
        )
    start = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def bits_of(levels, bits):
    text = "".join(f"{level:0{bits}b}" for level in levels)
    return np.packbits(np.array(list(text), np.uint8)).tobytes()


def mask(data, width):
    return follow_mask(data, (1, width), 1, Whole((1, width)))[0].tolist()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("planes", [1, 2])
@pytest.mark.parametrize(
    ("bits", "order"), [(1, "<"), (2, ">"), (4, "<"), (8, "<"), (12, "<"), (16, "<"), (16, ">")]
)
def test_zero_is_white_at_any_depth(bits, order, planes, packed):
    levels = [0, top := 2**bits - 1, top // 3]
    row = np.array(levels, f"{order}u2").tobytes() if bits == 16 else bits_of(levels, bits)
    data = tiff([row], 3, bits, {PHOTOMETRIC: 0, PLANES: planes}, order, packed)
    assert draw(data)[0, :, 0].tolist() == [255, 0, 170 if top // 3 else 255]
    assert mask(data, 3) == levels


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4"])
def test_signed_samples_are_no_picture_but_stay_a_masks_numbers(dtype, order, packed):
    row, format = np.array([-100, 7], order + dtype), 3 if dtype == "f4" else 2
    data = tiff([row.tobytes()], 2, 8 * row.itemsize, {FORMAT: format}, order, packed)
    with pytest.raises(SampleError, match="level of white is unknown"):
        draw(data)
    assert mask(data, 2) == [-100, 7]


def test_deep_colour_in_planes():
    planes = [struct.pack("<2H", 257 * level, 0) for level in (10, 20, 30)]
    data = tiff(planes, 2, 16, {PHOTOMETRIC: 2, SAMPLES: 3, PLANES: 2})
    assert draw(data).tolist() == [[[10, 20, 30], [0, 0, 0]]]


@pytest.mark.parametrize("colours", [1, 3])
def test_premultiplied_alpha_does_not_darken(colours):
    tags = {PHOTOMETRIC: min(colours, 2), SAMPLES: colours + 1, EXTRA: 1}
    data = tiff([bytes([40] * colours + [51])], 1, 8, tags)
    assert draw(data).tolist() == [[[200] * 3]]
    with pytest.raises(SampleError, match="alpha"):
        mask(data, 1)


@pytest.mark.parametrize("top", [3, 255, 999, 65535])
def test_a_pgm_is_scaled_by_its_maxval(top):
    row = np.array([0, top // 3, top], ">u2" if top > 255 else "u1")
    assert draw(b"P5 3 1 %d %b" % (top, row.tobytes()))[0, :, 0].tolist() == [0, 85, 255]


def jpeg_2000(levels, bits, is_signed=False):
    """Samples are coded as distances from their middle, so the header alone sets their depth."""
    dtype, middle = ("u1", 128) if bits <= 8 else ("u2", 32768)
    centred = np.array([levels]) + middle - (0 if is_signed else 1 << bits - 1)
    data = bytearray(encode(centred.astype(dtype), "JPEG2000", no_jp2=True))
    data[42] = bits - 1 | is_signed << 7
    return bytes(data)


@pytest.mark.parametrize("bits", [2, 4, 8, 12])
def test_jpeg_2000_of_any_depth(bits):
    levels = [0, (2**bits - 1) // 3, 2**bits - 1]
    assert draw(jpeg_2000(levels, bits))[0, :, 0].tolist() == [0, 85, 255]
    assert mask(jpeg_2000(levels, bits), 3) == levels
    with pytest.raises(SampleError, match="signed"):
        draw(signed := jpeg_2000([-2, 0, 1], bits, is_signed=True))
    assert mask(signed, 3) == [-2, 0, 1]


def test_cmyk_without_adobes_marker_is_refused():
    data = encode(Image.new("CMYK", (8, 8), (9, 0, 0, 0)), "JPEG").replace(b"Adobe", b"Other")
    for each in (data, data.replace(b"\xff\xc0", b"\xff\xc9")):  # The latter goes through Pillow.
        with pytest.raises(SampleError, match="CMYK without Adobe's marker"):
            draw(each)


@pytest.mark.parametrize("format", ["BMP", "GIF", "PPM", "TGA", "JPEG2000"])
def test_a_cut_file_is_refused_whatever_the_program_tells_pillow(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(SampleError, match="cannot be decoded"):
        draw(encode(noise(40, 40, 3), format)[:-500])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def opened(data):
    (image := Image.open(io.BytesIO(data))).load()
    return {"image": image}


@pytest.mark.parametrize(
    "given",
    [
        lambda data: fl.source([data]).map(opened),
        lambda data: fl.source([data]).flat_map(lambda data: [opened(data)]),
        lambda data: fl.source([data]).map(opened).cache(),
        lambda data: fl.source([opened(data)]),
    ],
)
def test_a_copy_of_a_pillow_image_keeps_what_its_file_said(given):
    def levels(data):
        return run(given(data).decode_image("image"))[0]["image"][0, :, 0].tolist()

    assert levels(tiff([b"\0\0\xff\xff"], 2, 16, {PHOTOMETRIC: 0})) == [255, 0]
    assert levels(tiff([bits_of([0, 4095], 12)], 2, 12, {})) == [0, 255]
    assert levels(b"P5 2 1 65535\n\0\0\xff\xff") == [0, 255]
    with pytest.raises(fl.FeedlineError, match="signed"):
        levels(tiff([b"\0\xff"], 2, 8, {FORMAT: 2}))


def test_a_pillow_image_reaches_a_worker_with_its_polarity():
    sample = opened(tiff([b"\0\0\xff\xff"], 2, 16, {PHOTOMETRIC: 0}))
    (sample,) = run(fl.source([sample]).decode_image("image"), workers=1)
    assert sample["image"][0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("then", [lambda d: d.batch(2), lambda d: d.decode_image("image")])
def test_a_disks_fault_under_a_lazy_image_makes_no_sample_bad(then):
    class Failing(io.BytesIO):
        fails = False

        def read(self, *size):
            if self.fails:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*size)

    def lazily(number):
        image = Image.open(file := Failing(b"P5 2 1 255\n\0\xff"))
        file.fails = number == 1
        return {"image": image}

    with pytest.raises(fl.FeedlineError, match=r"Cannot read .*Input/output error"):
        run(then(fl.source(range(4)).map(lazily)), on_error="mask")
