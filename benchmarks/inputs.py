"""What the loaders read. The first run that needs an input makes it, and later ones find it."""

import io
import itertools
import os
import shutil
import struct
import sys
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path

import google_crc32c
import numpy as np

from environments import ENVIRONMENTS

FILES = 8  # Of each kind of small record.
_INVENTED = 100


def made(folder: Path, write: Callable[[Path], object]) -> Path:
    if not folder.exists():
        shutil.rmtree(unfinished := folder.with_suffix(".unfinished"), ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
        os.sync()  # Or the disk's writing would take the cores' time.
    return folder


def photographs(given: str) -> Path:
    """A folder with a folder of JPEGs for each class. It is the `type` of an argument."""
    if given:
        return Path(given)
    print(
        "No photographs were given, so these figures are for invented ones, with about the sizes "
        "and bytes of ImageNet's. Set DATA to a folder of real ones.",
        file=sys.stderr,
    )
    return made(ENVIRONMENTS / "photographs", _invent)


def _invent(folder: Path) -> None:
    """Noise that is weaker at finer scales, as in nature, and that is patchy in its detail."""
    from PIL import Image

    rng = np.random.default_rng(0)

    def field(size: tuple[int, int], grain: int) -> np.ndarray:
        coarse = rng.standard_normal((size[1] // grain + 2, size[0] // grain + 2), np.float32)
        return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))

    for number in range(_INVENTED):
        size = [(500, 375), (500, 333), (375, 500), (500, 400)][number % 4]
        detail = sum(field(size, grain) * grain**0.5 for grain in (1, 2, 4, 8, 16))
        light = 128 + 35 * field(size, 90) + rng.uniform(1, 7) * detail * np.abs(field(size, 60))
        colours = [128 + 12 * field(size, 70) + 3 * field(size, 4) for _ in range(2)]
        pixels = np.dstack([light, *colours]).clip(0, 255).astype(np.uint8)
        (path := folder / f"{number % 10}/{number}.jpg").parent.mkdir(exist_ok=True)
        image = Image.frombytes("YCbCr", size, pixels.tobytes())
        image.save(path, quality=96, subsampling=0 if number % 5 else 2, optimize=True)


def jpegs(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpeg", ".jpg"))


def write_distinct(originals: list[Path], count: int, folder: Path) -> Path:
    """Copies that differ in a comment, so that to any loader or cache they are other files."""
    for number, original in zip(range(count), itertools.cycle(originals)):
        (path := folder / f"{number % 100}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        data = original.read_bytes()
        path.write_bytes(data[:2] + b"\xff\xfe\0\x0a%08d" % number + data[2:])
    return folder


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_tfrecord(path: Path, records: Iterable[bytes]) -> None:
    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    with open(path, "wb") as file:
        for data in records:
            file.write(checked(struct.pack("<Q", len(data))) + checked(data))


def examples(folder: Path) -> None:
    """80,000 Examples, each of 128 tokens and a label."""
    rng, codes = np.random.default_rng(0), [_varint(token) for token in range(32_000)]

    def feature(name: bytes, numbers: list[int]) -> bytes:
        packed = b"".join([codes[number] for number in numbers])
        return _message(1, _message(1, name) + _message(2, _message(3, _message(1, packed))))

    for number in range(FILES):
        rows = rng.integers(len(codes), size=(10_000, 128)).tolist()
        features = (feature(b"tokens", row) + feature(b"label", [row[0] % 2]) for row in rows)
        write_tfrecord(folder / f"{number}.tfrecord", (_message(1, each) for each in features))


def lines(folder: Path) -> None:
    """400,000 lines of 50 to 149 letters."""
    rng = np.random.default_rng(0)
    for number in range(FILES):
        ends = np.cumsum(rng.integers(50, 150, 50_000) + 1)
        text = _lowercase(rng, ends[-1])
        text[ends - 1] = ord("\n")
        text.tofile(folder / f"{number}.txt")


def members(folder: Path) -> None:
    """40,000 samples in tar files, each one file of 1,024 bytes."""
    rng = np.random.default_rng(0)
    for number in range(FILES):
        samples = ((f"{number}_{key}.bin", _lowercase(rng, 1024).tobytes()) for key in range(5_000))
        write_tar(folder / f"{number}.tar", samples)


def texts(folder: Path) -> None:
    """1,000 files of 100 kB."""
    rng = np.random.default_rng(0)
    for number in range(1000):
        _lowercase(rng, 100_000).tofile(folder / f"{number}.txt")


def _lowercase(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.integers(26, size=size, dtype=np.uint8) + np.uint8(ord("a"))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(data)) + data
