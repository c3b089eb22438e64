"""Text for a person. What comes from their files is shown, and never obeyed by the terminal."""

import logging
import sys
from collections.abc import Sequence

_BOLD, _PLAIN = "\x1b[1m", "\x1b[0m"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "", *, bold: bool = False) -> None:
    encoding = sys.stdout.encoding
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    print(f"{_BOLD}{text}{_PLAIN}" if bold and sys.stdout.isatty() else text, flush=True)


def say_columns(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


class PrintableFormatter(logging.Formatter):
    """The log names files, keys and peers too."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
