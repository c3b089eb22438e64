"""Text for a person. What comes from their files is shown, and never obeyed by the terminal."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.core.text import printable as escaped
from feedline.storage.names import is_remote, shown, without_bare_logins

_BOLD, _PLAIN = "\x1b[1m", "\x1b[0m"


def printable(text: str) -> str:
    """One line that the terminal can encode. Its escapes mean the same in a Python string."""
    encoding = sys.stdout.encoding or "utf-8"  # Rich's stand-in for a stream has none.
    line = escaped(text).replace("\n", "\\n")
    return line.encode(encoding, "backslashreplace").decode(encoding)


def shell_word(text: str) -> str:
    if printable(text) == text:
        return shlex.quote(text)
    spelt = re.sub(rb"[^\w ./*-]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(text))
    return f"$'{spelt.decode()}'"


def unsigned(value: Any) -> Any:
    """A sample's value, without its secrets if it is a URL, as those for `read` often are."""
    if not isinstance(value, str | bytes):
        return value
    text = value if isinstance(value, str) else value.decode("latin-1")
    if re.search(r"\s", text):
        return value
    if not is_remote(text):
        text = without_bare_logins(text) if text.isprintable() else text
    elif shown(text) != text:
        text = f"{shown(text).removesuffix('?...')}?..."
    return text if isinstance(value, str) else text.encode("latin-1")


def say(*lines: str, bold: bool = False) -> None:
    text = "\n".join(map(printable, lines))
    try:
        print(f"{_BOLD}{text}{_PLAIN}" if bold and sys.stdout.isatty() else text, flush=True)
    except OSError as error:
        # Or Python would try again at its exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # As from `| head`, which needs no words.
            sys.exit(1)
        raise FeedlineError(
            f"Cannot write to standard output: {error.strerror}. Redirect it elsewhere."
        ) from None


def say_columns(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    for line in columns(rows):
        say(indent + line)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
