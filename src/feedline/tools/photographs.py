"""Generated JPEGs with the sizes and the weight of ImageNet's, packed as WebDataset shards."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

_SIZES = [(500, 375), (375, 500), (500, 333), (400, 400)]
_CLASSES = 10


def photograph(number: int) -> bytes:
    """Patches of colour, with enough grain that it costs a decoder what a real one does."""
    rng = np.random.default_rng(number)
    width, height = _SIZES[number % len(_SIZES)]
    patches = Image.fromarray(rng.integers(30, 200, (6, 8, 3), np.uint8))
    scene = np.asarray(patches.resize((width, height), Image.Resampling.BILINEAR))
    grain = rng.integers(0, 32, (height, width, 1), np.uint8)
    file = io.BytesIO()
    Image.fromarray(scene + grain).save(file, "JPEG", quality=93, subsampling=0)
    return file.getvalue()


def write_shards(folder: Path, shards: int, per_shard: int) -> Iterator[None]:
    """Yields after each photograph, so that a caller can show progress."""
    for shard in range(shards):
        with tarfile.open(folder / f"photos-{shard:04}.tar", "w") as archive:
            for number in range(shard * per_shard, (shard + 1) * per_shard):
                fields = {"cls": b"%d" % (number % _CLASSES), "jpg": photograph(number)}
                for extension, data in fields.items():
                    member = tarfile.TarInfo(f"{number:06}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
                yield
