"""Small helpers that the image tests share."""

import io

import numpy as np
from PIL import Image

from feedline.image.render import Options, render

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def draw(value, *ops, key=0, gray=False, exif=False, draft=False, out=None):
    return render(value, ops, key, Options(gray, exif, draft), out)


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
