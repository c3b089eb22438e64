"""Whatever the kernel's own decoder accepts, libjpeg must accept too, with the same pixels."""

import itertools
import random

import numpy as np
import pytest
import simplejpeg

from feedline.core.errors import SampleError
from feedline.image import _kernel
from feedline.image.geometry import Box
from feedline.image.jpeg import open_jpeg
from image.pictures import encode, noise, picture

pytestmark = pytest.mark.skipif(not _kernel.DECODES, reason="This processor has no AVX2")


def by_kernel(data, size, channels=3):
    out = np.empty((*size, channels), np.uint8)
    return out if _kernel.decode(data, None, (0, 0, *size), out) else None


def test_it_takes_every_photograph(photographs):
    for path in photographs:
        source = open_jpeg(data := path.read_bytes())
        theirs = simplejpeg.decode_jpeg(data, "RGB" if source.sampling[1:] else "GRAY")
        assert np.array_equal(by_kernel(data, source.size, theirs.shape[2]), theirs), path.name


@pytest.mark.parametrize("subsampling", ["444", "422", "420"])
def test_every_edge_and_the_harshest_pictures(subsampling):
    for seed, size in enumerate(itertools.product(range(1, 36), range(5, 36))):
        pixels = noise(*size, 3, seed=seed) // 128 * 255
        data = simplejpeg.encode_jpeg(pixels, (1, 50, 100)[seed % 3], colorsubsampling=subsampling)
        assert np.array_equal(by_kernel(data, size), simplejpeg.decode_jpeg(data)), size


def shrunk_by_libjpeg(data, size, pitch, channels=3):
    height, width = (-(-side // pitch) for side in size)
    colours = "RGB" if channels == 3 else "GRAY"
    return simplejpeg.decode_jpeg(data, colours, min_height=height, min_width=width)


def assert_shrinks_alike(data, pitch, rng):
    source, table = open_jpeg(data), _kernel.seek_table(data)
    theirs = shrunk_by_libjpeg(data, source.size, pitch, len(source.sampling))
    height, width, channels = theirs.shape
    corners = [(rng.randrange(height), rng.randrange(width)) for _ in range(4)]
    boxes = [Box(y, x, rng.randint(1, height - y), rng.randint(1, width - x)) for y, x in corners]
    for box, given in itertools.product([Box(0, 0, height, width), *boxes], [table, None]):
        ours = np.empty((box.height, box.width, channels), np.uint8)
        assert _kernel.decode(data, given, box, ours, pitch) == table
        assert np.array_equal(ours, box.of(theirs)), (source.size, box)


@pytest.mark.parametrize("pitch", [2, 4, 8])
@pytest.mark.parametrize("subsampling", ["444", "422", "420", "Gray"])
def test_it_shrinks_as_libjpeg_does(subsampling, pitch, photographs):
    rng = random.Random(0)
    for seed in range(100):
        pixels = noise(rng.randint(64, 99), rng.randint(64, 99), 3, seed=seed) // 128 * 255
        data = simplejpeg.encode_jpeg(pixels, (1, 50, 100)[seed % 3], colorsubsampling=subsampling)
        assert_shrinks_alike(data, pitch, rng)
    for path in rng.sample(photographs, 10):
        pixels = simplejpeg.decode_jpeg(path.read_bytes())
        assert_shrinks_alike(simplejpeg.encode_jpeg(pixels, 90, "RGB", subsampling), pitch, rng)


@pytest.mark.parametrize("pitch", [2, 4, 8])
@pytest.mark.parametrize("subsampling", [0, 2])
def test_coefficients_that_overflow_are_not_shrunk_either(subsampling, pitch):
    data, taken = encode(noise(64, 64, 3), "JPEG", quality=100, subsampling=subsampling), 0
    start, out = data.index(b"\xff\xdb") + 5, np.empty((64 // pitch, 64 // pitch, 3), np.uint8)
    for factor in range(256):
        harsh = data[:start] + bytes([factor]) * 64 + data[start + 64 :]
        if _kernel.decode(harsh, None, (0, 0, *out.shape[:2]), out, pitch):
            assert np.array_equal(out, shrunk_by_libjpeg(harsh, (64, 64), pitch)), factor
            taken += 1
    assert 3 < taken < 100


def test_every_colour():
    cb, cr = np.mgrid[:256, :256].repeat(8, 1).repeat(8, 2).astype(np.uint8)
    data = simplejpeg.encode_jpeg_yuv_planes(noise(2048, 2048), cb, cr, 100)
    assert np.array_equal(by_kernel(data, cb.shape), simplejpeg.decode_jpeg(data))


def test_coefficients_that_overflow_are_left_to_libjpeg():
    data, taken = encode(noise(16, 16, 3), "JPEG", quality=100, subsampling=0), 0
    start = data.index(b"\xff\xdb") + 5
    for factor in range(256):
        harsh = data[:start] + bytes([factor]) * 64 + data[start + 64 :]
        if (ours := by_kernel(harsh, (16, 16))) is not None:
            assert np.array_equal(ours, simplejpeg.decode_jpeg(harsh)), factor
            taken += 1
    assert 3 < taken < 100


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"optimize": True, "restart_marker_blocks": 2}, {"subsampling": 1}],
)
def test_no_damage_makes_it_differ_from_libjpeg(options, monkeypatch):
    def outcome(data, decodes):
        monkeypatch.setattr(_kernel, "DECODES", decodes)
        try:
            source = open_jpeg(data)
            return source and source.read(Box(0, 0, *source.size)).tobytes()
        except SampleError as error:
            return str(error)

    data, rng, taken = encode(picture((19, 21), 0), "JPEG", **options), random.Random(0), 0
    for place in range(2, len(data)):
        for byte in (0, 1, data[place] ^ 1, data[place] ^ 16, 0xEE, rng.randrange(256)):
            damaged = data[:place] + bytes([byte]) + data[place + 1 :]
            if by_kernel(damaged, (19, 21)) is not None:
                assert outcome(damaged, True) == outcome(damaged, False), (place, byte)
                taken += 1
    assert taken > 500


@pytest.mark.parametrize("has_jfif", [False, True])
@pytest.mark.parametrize("transform", [None, 0, 1])
@pytest.mark.parametrize("names", [b"\1\2\3", b"\0\1\2", b"RGB"])
def test_it_takes_only_what_is_surely_ycbcr(has_jfif, transform, names):
    data = bytearray(encode(noise(16, 16, 3), "JPEG", subsampling=0))
    frame, scan = data.index(b"\xff\xc0"), data.index(b"\xff\xda")
    data[frame + 10 : frame + 19 : 3] = data[scan + 5 : scan + 11 : 2] = names
    adobe = b"" if transform is None else b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0%c" % transform
    data = bytes(data[: 20 if has_jfif else 2] + adobe + data[20:])
    if names == b"RGB" or transform == 0:
        assert by_kernel(data, (16, 16)) is None
    else:
        assert np.array_equal(by_kernel(data, (16, 16)), simplejpeg.decode_jpeg(data))


def test_a_box_a_table_or_an_output_that_does_not_fit_is_declined():
    data, out = encode(noise(64, 64, 3), "JPEG"), np.empty((8, 8, 3), np.uint8)
    table = _kernel.seek_table(data)
    assert _kernel.decode(data, table, (56, 56, 8, 8), out)
    for box in [(57, 0, 8, 8), (0, 57, 8, 8), (-1, 0, 8, 8), (0, 0, 8, 9), (0, 0, -8, -8)]:
        assert not _kernel.decode(data, table, box, out)
    for pitch in (-1, 0, 2, 3, 16):
        assert not _kernel.decode(data, table, (56, 56, 8, 8), out, pitch)
    for wrong in (table[:-8], b"", b"\xff" * len(table)):
        assert not _kernel.decode(data, wrong, (56, 56, 8, 8), out)
