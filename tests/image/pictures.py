"""Small helpers that the image tests share."""

import io
import itertools
import os

import numpy as np
import simplejpeg
from PIL import Image

from feedline.image.render import Options, render

JPEG_SIZES = [(1, 1), (8, 8), (3, 70), (70, 3), (17, 35), (36, 20), (75, 53), (64, 96), (131, 197)]
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def draw(value, *ops, key=0, gray=False, exif=False, draft=False, alpha=False, out=None):
    return render(value, ops, key, Options(gray, exif, draft, alpha=alpha), out)


def some(photographs, count):
    """Spread evenly. The manual's figures are for all, which `PHOTOGRAPHS=250` asks for."""
    return photographs[:: len(photographs) // int(os.environ.get("PHOTOGRAPHS", count))]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encode(image, format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def by_pillow(data, mode="RGB"):
    return np.atleast_3d(Image.open(io.BytesIO(data)).convert(mode))


def difference(ours, theirs):
    theirs = np.atleast_3d(theirs)
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(np.int16) - theirs)


def picture(size, seed):
    """Noise beside flat ground and a gentle slope, whose blocks need few codes or none."""
    pixels = noise(*size, 3, seed=seed)
    pixels[size[0] // 3 : size[0] // 2] = 255 * (seed % 2)
    pixels[size[0] // 2 :, : size[1] // 2] = np.arange(size[1] // 2)[:, None]
    return pixels


def resampled(jpeg, sampling):
    """The same blocks, under a header that arranges them otherwise."""
    data, first = bytearray(jpeg), jpeg.index(b"\xff\xc0") + 11
    data[first : first + 3 * len(sampling) : 3] = sampling
    return bytes(data)


def jpegs_of_every_kind():
    for seed, size in enumerate(JPEG_SIZES):
        pixels, quality = picture(size, seed), (100, 30, 90)[seed % 3]
        for name in ("444", "422", "420", "440", "411", "Gray"):
            yield simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=name)
        for subsampling, optimize, restarts in itertools.product(range(4), (0, 1), (0, 1, 3, 7)):
            options = {"quality": quality, "optimize": optimize, "restart_marker_blocks": restarts}
            if subsampling == 3:
                yield encode(pixels[..., 0], "JPEG", **options)
            else:
                yield encode(pixels, "JPEG", subsampling=subsampling, **options)
        yield encode(pixels, "JPEG", restart_marker_rows=1)
        yield encode(pixels, "JPEG", keep_rgb=True, optimize=True)
    square = noise(48, 48, 3)
    yield resampled(encode(noise(64, 64, 3), "JPEG"), b"\x14\x11\x11")  # 4:4:1
    yield resampled(encode(square[..., 0], "JPEG"), b"\x22")  # Means nothing for one channel.
    for sampling in (b"\x21" * 3, b"\x12" * 3):  # 4:4:4, in larger units.
        yield resampled(encode(square, "JPEG", keep_rgb=True), sampling)
    yield encode(square, "JPEG", qtables=[[2] * 63 + [300]])  # 16 bits each.
    yield encode(noise(40, 4, 3), "JPEG")  # The widest whose colour libjpeg does not interpolate.
