"""A crop comes from the kernel's decoder or its splice, and must be that part of a full decode."""

import random

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from feedline.core.errors import SampleError
from feedline.image import RandomResizedCrop, _kernel
from feedline.image.geometry import Box
from feedline.image.jpeg import Jpeg, open_jpeg
from image.pictures import encode, jpegs_of_every_kind, noise, picture


def any_box(size, rng):
    """Often at an edge, or a sliver."""

    def span(side):
        places = [0, side - 1, max(side - 3, 0), min(15, side - 1), min(16, side - 1)]
        first, last = sorted(rng.choice([*places, *rng.choices(range(side), k=5)]) for _ in "ab")
        return first, last + 1 - first

    (top, height), (left, width) = map(span, size)
    return Box(top, left, height, width)


@pytest.fixture(params=["decoder first", "splice only"])
def either_way(request, monkeypatch):
    if request.param == "splice only":
        monkeypatch.setattr(_kernel, "DECODES", False)


@pytest.fixture
def only_splices(monkeypatch, either_way):
    """Fails a test in which a crop was tried, but libjpeg decoded the whole image after all."""
    monkeypatch.setattr("feedline.image.jpeg._NEARLY_ALL", float("inf"))
    monkeypatch.setattr(Jpeg, "_whole", lambda *_: pytest.fail("The splice was not used"))


def shrunk(data, pitch):
    (height, width), is_grey = open_jpeg(data).size, len(open_jpeg(data).sampling) == 1
    size = {"min_height": -(-height // pitch), "min_width": -(-width // pitch)} if pitch > 1 else {}
    return simplejpeg.decode_jpeg(data, "GRAY" if is_grey else "RGB", **size)


def test_crops_of_photographs_equal_the_full_decode(photographs, only_splices):
    for number, path in enumerate(photographs):
        data, rng = path.read_bytes(), random.Random(number)
        table = _kernel.seek_table(data)
        source, full = open_jpeg(data, lambda *_, table=table: table), shrunk(data, 1)
        boxes = [RandomResizedCrop(1).box(source.size, rng.random) for _ in range(2)]
        for box in boxes + [any_box(source.size, rng) for _ in range(6)]:
            assert np.array_equal(source.read(box), box.of(full)), (path.name, box)


def test_crops_of_every_kind_of_file_equal_the_full_decode(only_splices):
    for number, data in enumerate(jpegs_of_every_kind()):
        source, rng = open_jpeg(data), random.Random(number)
        for pitch in {source.pitch(most) for most in (1, 2, 4, 8)}:
            full = shrunk(data, pitch)
            for box in (any_box(full.shape[:2], rng) for _ in range(30 if pitch == 1 else 10)):
                assert np.array_equal(source.read(box, pitch), box.of(full)), (number, pitch, box)


def test_crops_of_coefficients_that_overflow_equal_the_full_decode(only_splices):
    """The kernel's decoder takes only the crops that miss the noise."""
    pixels = np.full((96, 96, 3), 128, np.uint8)
    pixels[32:48, 32:48] = noise(16, 16, 3)
    data, rng = encode(pixels, "JPEG", quality=100), random.Random(0)
    start = data.index(b"\xff\xdb") + 5
    data = data[:start] + b"\xff" * 64 + data[start + 64 :]
    for box in [Box(0, 0, 96, 96), *(any_box((96, 96), rng) for _ in range(50))]:
        assert np.array_equal(open_jpeg(data).read(box), box.of(shrunk(data, 1))), box


def test_a_difference_that_the_file_never_needs_gets_a_code(only_splices):
    slope = np.tile(np.arange(256, dtype=np.uint8), (32, 1))
    slope = np.concatenate([slope, slope[:, ::-1]], 1)
    data = encode(np.roll(slope, -128, 1), "JPEG", optimize=True, quality=100)
    box = Box(0, 8, 32, 120)  # Each row ends 120 levels from where the next begins.

    def sizes(jpeg):
        start = jpeg.rindex(b"\xff\xc4\0", 0, jpeg.index(b"\xff\xda"))
        while jpeg[start + 4] != 0:
            start = jpeg.rindex(b"\xff\xc4\0", 0, start)
        return set(jpeg[start + 21 : start + 2 + jpeg[start + 3]])

    assert 10 not in sizes(data)
    assert 10 in sizes(_kernel.splice(data, _kernel.seek_table(data), box))
    assert np.array_equal(open_jpeg(data).read(box), box.of(shrunk(data, 1)))


def test_a_splice_holds_little_more_than_its_share_of_the_file():
    data = encode(noise(800, 800, 3), "JPEG")
    part = _kernel.splice(data, _kernel.seek_table(data), (320, 160, 400, 400))
    assert simplejpeg.decode_jpeg_header(part)[:2] == (400, 400)
    assert len(part) < 0.27 * len(data)


def test_tables_take_under_three_hundredths_of_each_photograph(photographs):
    for path in photographs:
        assert len(_kernel.seek_table(data := path.read_bytes())) < 0.03 * len(data)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 3, "optimize": True}])
def test_damage_gives_the_same_verdict_and_pixels_with_any_crop(options, either_way):
    def outcome(data, box, then):
        try:
            return then.of(open_jpeg(data).read(box)).tobytes()
        except SampleError as error:
            return str(error)

    data, rng = encode(picture((75, 53), 0), "JPEG", **options), random.Random(0)
    scan, refused, spliced = data.index(b"\xff\xda") + 14, 0, 0
    for _ in range(1500):
        place, box = rng.randrange(scan, len(data) - 2), any_box((75, 53), rng)
        damaged = data[:place] + rng.randbytes(rng.randint(0, 2)) + data[place + 1 :]
        whole = outcome(damaged, Box(0, 0, 75, 53), box)
        assert outcome(damaged, box, Box(0, 0, 75, 53)) == whole, place
        refused += isinstance(whole, str)
        spliced += _kernel.seek_table(damaged) is not None
    assert refused > 100 and spliced > 100


@pytest.mark.parametrize(("size", "place"), [((65500, 8), 5), ((8, 65500), 7)])
def test_a_side_too_long_for_libjpeg_is_refused_with_any_crop(size, place):
    data = encode(np.zeros(size, np.uint8), "JPEG")
    assert _kernel.seek_table(data)
    place += data.index(b"\xff\xc0")
    with pytest.raises(SampleError, match="no side longer than 65,500"):
        open_jpeg(data[:place] + (65501).to_bytes(2) + data[place + 2 :]).read(Box(0, 0, 8, 8))


@pytest.mark.parametrize(
    "data",
    [
        encode(noise(40, 40, 3), "JPEG", progressive=True),
        encode(Image.fromarray(noise(40, 40, 3)).convert("CMYK"), "JPEG"),
        encode(noise(40, 40, 3), "JPEG")[:-2] + b"stray\xff\xd9",
        encode(noise(40, 40, 3), "JPEG")[:-2],
        encode(noise(40, 40, 3), "PNG"),
        b"",
    ],
    ids=["progressive", "CMYK", "stray bytes", "no end", "PNG", "empty"],
)
def test_unusual_files_get_no_table(data):
    assert _kernel.seek_table(data) is None


def test_a_box_or_a_table_that_does_not_fit_gives_no_splice():
    data = encode(noise(64, 64, 3), "JPEG")
    table = _kernel.seek_table(data)
    assert _kernel.splice(data, table, (16, 16, 48, 48))
    for box in [(8, 16, 8, 8), (16, 16, 49, 8), (-16, 0, 32, 8), (0, 0, 0, 8), (0, 64, 8, 8)]:
        assert _kernel.splice(data, table, box) is None
    for wrong in (table[:-8], b"", b"\xff" * len(table)):
        assert _kernel.splice(data, wrong, (32, 32, 16, 16)) is None
