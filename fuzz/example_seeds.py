"""Inputs to start example.c from."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from formats.wire import UNUSUAL, example, floats, ints, sequences, strings

KERNEL = "src/feedline/formats/kernel"


def write_seeds(folder: Path) -> None:
    features = [ints(*range(-5, 40_000, 3_000)), floats(1, 2), strings(b"", b"x"), ints(), b""]
    usual = [example(**dict(zip("abcde", features, strict=True))), sequences(s=features, t=[])]
    for number, record in enumerate([*usual, b"".join(usual), *UNUSUAL.values()]):
        (folder / f"{number}.example").write_bytes(record)
