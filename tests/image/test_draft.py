"""`draft=True`: large JPEGs decoded at a smaller scale."""

import numpy as np
import pytest
import simplejpeg
from PIL import ExifTags, Image

import feedline as fl
from feedline.image import CenterCrop, Pad, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from image.pictures import difference, draw, encode, noise

# Smooth enough to survive any scale, and steep enough that a shift by one stored pixel shows.
ROWS, COLUMNS = np.mgrid[:1003, :1301]
WAVES = np.stack([np.sin(ROWS / 37), np.sin(COLUMNS / 41), np.sin((ROWS + COLUMNS) / 90)], -1)
WAVES = (128 + 120 * WAVES).astype(np.uint8)


@pytest.fixture
def decoded_sizes(monkeypatch):
    sizes, decode = [], simplejpeg.decode_jpeg

    def spy(*arguments, **options):
        sizes.append((pixels := decode(*arguments, **options)).shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
    monkeypatch.setattr("feedline.image._kernel.DECODES", False)
    return sizes


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 0, "progressive": True}])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_draft_lies_exactly_where_the_full_result_does(options, interpolation):
    data = encode(WAVES, "JPEG", quality=98, **options)
    for key, side in enumerate([40, 60, 80, 100, 150, 200]):
        ops = RandomCrop(990), RandomResizedCrop(side, interpolation=interpolation), RandomFlip()
        gap = difference(draw(data, *ops, key=key, draft=True), draw(data, *ops, key=key))
        assert 0 < gap.mean() < 0.7, side


@pytest.mark.parametrize(("side", "pitch"), [(100, 8), (126, 4), (251, 2), (502, 1)])
def test_the_scale_is_the_smallest_that_needs_no_enlarging(side, pitch, decoded_sizes):
    draw(encode(WAVES, "JPEG"), Resize(side), draft=True)
    assert decoded_sizes == [(-(-1003 // pitch), -(-1301 // pitch))]


@pytest.mark.parametrize(
    ("data", "ops"),
    [
        (encode(WAVES, "PNG", compress_level=1), [Resize(50)]),
        (encode(WAVES, "JPEG"), [CenterCrop(50)]),
        (encode(WAVES, "JPEG"), [Pad(3), Resize(50)]),
        (encode(WAVES, "JPEG"), [Resize((50, 1000))]),
        (encode(noise(15, 900, 3), "JPEG"), [Resize((2, 9))]),
    ],
    ids=["PNG", "no resize", "padded", "one axis", "sliver"],
)
def test_other_cases_are_exact(data, ops):
    assert np.array_equal(draw(data, *ops, draft=True), draw(data, *ops))


def test_an_image_that_exif_turns_is_exact():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode(WAVES, "JPEG", exif=exif)
    exact = draw(data, Resize(50), exif=True)
    assert np.array_equal(draw(data, Resize(50), exif=True, draft=True), exact)


@pytest.mark.parametrize("stored", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("mode", ["rgb", "gray"])
def test_decode_image_takes_the_option(stored, mode):
    files = fl.source([{"image": encode(Image.fromarray(WAVES).convert(stored), "JPEG")}])
    results = []
    for draft in (False, True):
        data = files.decode_image("image", Resize(64), CenterCrop(56), mode=mode, draft=draft)
        with fl.Loader(data, workers=0) as loader:
            results += [sample["image"] for sample in loader]
    assert 0 < difference(*results).mean() < 2
