"""Small records per second: shuffled batches of 256 from files in the page cache, on all cores.

Prints one JSON line. The other loaders' side of each case is in records_peers.py.
"""

import argparse
import json

import numpy as np

import feedline as fl
import inputs
from harness import inputs_folder, scratch_folder, steady_rate
from records_peers import BATCH, WINDOW, shifted

# How to write the files, how to read them, and the field to look at.
CASES = {
    "tfrecord": (inputs.examples, fl.tfrecord, "tokens"),
    "lines": (inputs.lines, fl.text_lines, "text"),
    "tar": (
        inputs.members,
        lambda files, stream: fl.webdataset(files, ["bin"], stream=stream),
        "bin",
    ),
    "windows": (
        inputs.texts,
        lambda files, stream: fl.byte_windows(files, WINDOW, stream=stream),
        "tokens",
    ),
}


def size(column: object) -> int:
    if isinstance(column, np.ndarray):
        column.reshape(-1)[:: 4096 // column.itemsize].max()  # Shared pages are really there.
    return len(column)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument(
        "--stream", type=int, nargs="?", const=fl.Streaming().block_size, metavar="BLOCK_SIZE"
    )
    parser.add_argument("--map", action="store_true", help="for tfrecord: a cheap function")
    parser.add_argument("--unseeded", action="store_true", help="map with seed_globals=False")
    given = parser.parse_args()
    write, source, field = CASES[given.case]
    stream = fl.Streaming(block_size=given.stream) if given.stream else False
    with inputs_folder() as folder, scratch_folder():
        data = source(inputs.made(folder / write.__name__, write), stream=stream)
        data = data.map(shifted, seed_globals=not given.unseeded) if given.map else data
        with fl.Loader(data.shuffle().repeat().batch(BATCH)) as loader:
            rate = steady_rate((size(batch[field]) for batch in loader), given.seconds)
    print(json.dumps({"rate": round(rate)}))


if __name__ == "__main__":
    main()
