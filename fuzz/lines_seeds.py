"""Inputs to start lines.c from."""

from pathlib import Path

KERNEL = "src/feedline/formats/kernel"


def write_seeds(folder: Path) -> None:
    for number, text in enumerate(["a\nb", "\ufeffé\r\n\r\r\n\n\ufeff\r", "\0\n", "long " * 50]):
        (folder / f"{number}.txt").write_bytes(text.encode())
