"""Inputs to start framing.c from."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from formats.wire import framed

KERNEL = "src/feedline/formats/kernel"


def write_seeds(folder: Path) -> None:
    """A mutation seldom gets a length's checksum right, so they hold many lengths."""
    for number, sizes in enumerate([[0], range(20), [251, 252, 255, 256], [65_535, 65_536]]):
        records = framed(*map(bytes, sizes))
        for label in (1, 0x4000, 2**64 - 1):
            (folder / f"{number}-{label}").write_bytes(label.to_bytes(8, "little") + records)
