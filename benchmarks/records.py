"""Small records per second: shuffled batches of 256 from files in the page cache, on all cores.

Each case makes its own seeded input, of the shape that ../shared/tools/peers_streams.py gives the
peers, and prints one JSON line.
"""

import argparse
import io
import json
import struct
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np

import feedline as fl
from harness import scratch_folder

BATCH, FILES = 256, 8


def lowercase(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.integers(26, size=size, dtype=np.uint8) + np.uint8(ord("a"))


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(field: int, data: bytes) -> bytes:
    return varint(field << 3 | 2) + varint(len(data)) + data


def checked(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(folder: Path, rng: np.random.Generator, stream: bool) -> tuple[fl.Dataset, str]:
    """80,000 Examples, each of 128 tokens and a label."""
    codes = [varint(token) for token in range(32_000)]

    def feature(name: bytes, numbers: list[int]) -> bytes:
        packed = b"".join([codes[number] for number in numbers])
        return message(1, message(1, name) + message(2, message(3, message(1, packed))))

    for number in range(FILES):
        with open(folder / f"{number}.tfrecord", "wb") as file:
            for tokens in rng.integers(len(codes), size=(10_000, 128)).tolist():
                data = message(1, feature(b"tokens", tokens) + feature(b"label", [tokens[0] % 2]))
                file.write(checked(struct.pack("<Q", len(data))) + checked(data))
    return fl.tfrecord(folder, stream=stream), "tokens"


def lines(folder: Path, rng: np.random.Generator, stream: bool) -> tuple[fl.Dataset, str]:
    """400,000 lines of 50 to 149 letters."""
    for number in range(FILES):
        ends = np.cumsum(rng.integers(50, 150, 50_000) + 1)
        text = lowercase(rng, ends[-1])
        text[ends - 1] = ord("\n")
        text.tofile(folder / f"{number}.txt")
    return fl.text_lines(folder, stream=stream), "text"


def tar(folder: Path, rng: np.random.Generator, stream: bool) -> tuple[fl.Dataset, str]:
    """40,000 samples, each one file of 1,024 bytes."""
    for number in range(FILES):
        with tarfile.open(folder / f"{number}.tar", "w") as shard:
            for key in range(5_000):
                member = tarfile.TarInfo(f"{number}_{key}.bin")
                member.size = 1024
                shard.addfile(member, io.BytesIO(lowercase(rng, member.size)))
    return fl.webdataset(folder, ["bin"], stream=stream), "bin"


def windows(folder: Path, rng: np.random.Generator, stream: bool) -> tuple[fl.Dataset, str]:
    """Windows of 200 bytes from 1,000 files of 100 kB."""
    for number in range(1000):
        lowercase(rng, 100_000).tofile(folder / f"{number}.txt")
    return fl.byte_windows(folder, 200, stream=stream), "tokens"


CASES = {case.__name__: case for case in (tfrecord, lines, tar, windows)}


def rate(batches: Iterator[dict], field: str, seconds: float) -> float:
    samples, began = 0, time.perf_counter()
    while (now := time.perf_counter()) < began + seconds:
        column = next(batches)[field]
        if isinstance(column, np.ndarray):
            column.reshape(-1)[:: 4096 // column.itemsize].max()  # Shared pages are really there.
        samples += len(column)
    return samples / (now - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--stream", action="store_true", help="read with stream=True")
    arguments = parser.parse_args()
    with scratch_folder() as scratch:
        (folder := scratch / "data").mkdir()
        data, field = CASES[arguments.case](folder, np.random.default_rng(0), arguments.stream)
        with fl.Loader(data.shuffle().repeat().batch(BATCH)) as loader:
            batches = iter(loader)
            next(batches)
            rate(batches, field, 1)  # Warms up, and uses what was prefetched during the start.
            found = round(rate(batches, field, arguments.seconds))
    unit = "segments/s" if arguments.case == "windows" else "records/s"
    print(json.dumps({"case": arguments.case, "rate": found, "unit": unit}))


if __name__ == "__main__":
    main()
