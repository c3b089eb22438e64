import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from feedline.core.errors import SampleError
from image.pictures import draw, encode, noise

PICTURE = noise(15, 11, 3)
PNG = encode(PICTURE, "PNG")
HEADER, STREAM, END = PNG[:33], PNG[41:-16], PNG[-12:]
LARGE = zlib.compress(bytes(2_000_000))


def chunk(kind, body, *, sound=True):
    return len(body).to_bytes(4) + kind + body + (zlib.crc32(kind + body) * sound).to_bytes(4)


PIXELS = chunk(b"IDAT", STREAM)
METADATA = {
    "a profile with a wrong checksum": chunk(
        b"iCCP", b"icc\0\0" + zlib.compress(b"x"), sound=False
    ),
    "text with a wrong checksum": chunk(b"tEXt", b"Comment\0hello", sound=False),
    "a large profile": chunk(b"iCCP", b"icc\0\0" + LARGE),
    "large text": chunk(b"zTXt", b"Comment\0\0" + LARGE),
    "large XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE),
    "a short resolution": chunk(b"pHYs", b"\0"),
    "broken EXIF": chunk(b"eXIf", b"nonsense"),
    "a private chunk": chunk(b"mkBF", b"editor"),
}
ODD = {
    "bytes after the end": PNG + b"trailer",
    "no end": PNG[:-12],
    "half an end": PNG[:-5],
    "no checksum on sound pixels": HEADER + chunk(b"IDAT", STREAM, sound=False) + END,
    "many chunks": HEADER + b"".join(chunk(b"IDAT", bytes([byte])) for byte in STREAM) + END,
}


@pytest.mark.parametrize("extra", METADATA.values(), ids=METADATA)
def test_bad_metadata_costs_neither_the_pixels_nor_the_orientation(extra):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turn = chunk(b"eXIf", exif.tobytes()[6:])
    for data in (HEADER + extra + PIXELS + turn + END, HEADER + turn + PIXELS + extra + END):
        assert np.array_equal(draw(data), PICTURE)
        assert np.array_equal(draw(data, exif=True), np.rot90(PICTURE, -1))


def test_an_orientation_in_text_counts():
    xmp = chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="3"/>')
    assert np.array_equal(draw(HEADER + xmp + PIXELS + END, exif=True), PICTURE[::-1, ::-1])


@pytest.mark.parametrize("data", ODD.values(), ids=ODD)
def test_harmless_oddities_decode(data):
    assert np.array_equal(draw(data), PICTURE)


def test_a_truncated_png_is_refused(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # Many programs set this.
    for length in range(8, len(PNG) - 16):
        with pytest.raises(SampleError, match="truncated"):
            draw(PNG[:length])


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_no_flipped_bit_changes_the_pixels_in_silence(mode):
    data = encode(Image.fromarray(PICTURE).convert(mode), "PNG")
    clean = draw(data)
    for place in range(len(data)):
        for bit in (1, 32):
            try:
                pixels = draw(data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :])
            except SampleError:
                continue
            assert np.array_equal(pixels, clean), place


def test_apples_variant_is_named():
    with pytest.raises(SampleError, match="CgBI"):
        draw(PNG[:8] + chunk(b"CgBI", b"P\0 \2") + PNG[8:])
