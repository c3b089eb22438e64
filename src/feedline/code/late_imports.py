"""What code may import later, from inside a function, found without running any of it."""

import dis
import functools
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from feedline.code import bytecode

# Many times faster than parsing. A match in a comment only sends a file that is never run.
_STATEMENT = re.compile(
    r"(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^)]*\)|(?:[\w., \t]|\\\r?\n)+)"
)
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


@functools.cache  # Each loader asks about every module.
def in_source(source: bytes, package: str | None) -> tuple[str, ...]:
    """Names that may be those of modules. Most of those after `from` are not."""
    found: list[str] = []
    for origin, listed in _STATEMENT.findall(source.decode(errors="replace")):
        items = re.sub(r"#.*|[()\\]", " ", listed).split(",")
        names = [words[0] for item in items if (words := item.split())]
        found += _under(origin, names, package) if origin else names
    return tuple(found)


def in_scripts(values: Iterable[object]) -> Iterator[str]:
    """The same for functions that belong to no module, such as a notebook's, which has no file."""
    for function in values:
        if type(function) is FunctionType:
            home = function.__globals__.get("__name__")
            if home == "__main__" or not (isinstance(home, str) and home in sys.modules):
                yield from in_code(function.__code__, function.__globals__.get("__package__"))


def in_code(code: CodeType, package: str | None) -> Iterator[str]:
    if any(_IMPORT_NAME in inner.co_code[::2] for inner in bytecode.with_inner(code)):  # Seldom.
        for origin, names in bytecode.uses(code).imports:
            yield from _under(origin, names, package)


def _under(origin: str, names: Iterable[str], package: str | None) -> list[str]:
    try:
        origin = importlib.util.resolve_name(origin, package)
    except ImportError:
        return []
    return [origin, *(f"{origin}.{name}" for name in names)]
