"""What `draft=True` saves and changes, on one core, for random resized crops to 224.

Large photographs are scarce in test sets, so each input is a mosaic of the given ones, each at its
own size, saved at quality 92 with 4:2:0 colour. That has more fine detail than a camera gives, so
the error is on the high side.
"""

import argparse
import functools
import io
import itertools
import statistics
import time

import numpy as np
from PIL import Image

from feedline.image import RandomResizedCrop, _kernel
from feedline.image.render import Options, render
from harness import alternating, print_table, ratio
from inputs import jpegs, photographs

SIZES = [(1024, 768), (2048, 1536), (4032, 3024)]
TILE, PICTURES, CROPS = (400, 300), 4, 10


def mosaic(tiles: itertools.cycle, size: tuple[int, int]) -> bytes:
    whole = Image.new("RGB", size)
    for corner in itertools.product(*map(range, (0, 0), size, TILE)):
        whole.paste(next(tiles), corner)
    whole.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=2)
    return file.getvalue()


def measure(name: str, files: list[bytes], keys: int) -> list[str]:
    tables = {id(data): _kernel.seek_table(data) for data in files}
    crops: dict[bool, list[np.ndarray]] = {}

    def seconds(draft: bool) -> float:
        options, start = (
            Options(draft=draft, seek_table=lambda d, _: tables[id(d)]),
            time.process_time(),
        )
        jobs = enumerate(files * keys)
        crops[draft] = [render(data, [RandomResizedCrop(224)], n, options) for n, data in jobs]
        return (time.process_time() - start) / len(crops[draft])

    full, draft = alternating(5, *(functools.partial(seconds, choice) for choice in (False, True)))
    gaps = [np.abs(a.astype(int) - b) for a, b in zip(crops[False], crops[True], strict=True)]
    means = [gap.mean() for gap in gaps]
    errors = [f"{statistics.mean(means):.2f}", f"{max(means):.2f}", max(map(np.max, gaps))]
    return [name, f"{1000 * statistics.median(full):.1f}", ratio(full, draft), *errors]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=photographs, default="")
    paths = jpegs(parser.parse_args().folder)
    large = [im for im in map(Image.open, paths) if im.width >= TILE[0] and im.height >= TILE[1]]
    tiles = itertools.cycle(image.convert("RGB").crop((0, 0, *TILE)) for image in large)
    rows = [measure("As they are", [path.read_bytes() for path in paths], 1)]
    for size in SIZES:
        files = [mosaic(tiles, size) for _ in range(PICTURES)]
        rows.append(measure("Mosaics of {} x {}".format(*size), files, CROPS))
    print_table(["Photographs", "Exact, ms", "Speed-up", "Mean error", "Worst crop", "Pixel"], rows)
