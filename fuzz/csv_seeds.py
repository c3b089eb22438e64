"""Inputs to start csv.c from."""

from pathlib import Path

KERNEL = "src/feedline/formats/kernel"


def write_seeds(folder: Path) -> None:
    for dialect in range(32):
        text = '\ufeffa, "b\r\n""c""",-0.25\r\n\n1;2\t3 ,,\r"open'
        (folder / f"{dialect}.csv").write_bytes(bytes([dialect]) + text.encode())
