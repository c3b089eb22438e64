"""What code may import later, from inside a function, found without running any of it."""

import builtins
import dis
import gc
import importlib.util
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

# Many times faster than parsing. A match in a comment only sends a file that is never run.
_STATEMENT = re.compile(
    r"(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^)]*\)|(?:[\w., \t]|\\\r?\n)+)"
)
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def in_source(source: bytes, package: str | None) -> Iterator[str]:
    """Names that may be those of modules. Most of those after `from` are not."""
    for origin, listed in _STATEMENT.findall(source.decode(errors="replace")):
        items = re.sub(r"#.*|[()\\]", " ", listed).split(",")
        names = [words[0] for item in items if (words := item.split())]
        yield from _under(origin, names, package) if origin else names


def in_scripts() -> Iterator[str]:
    """The same for functions that belong to no module, such as a notebook's, which has no file."""
    for function in gc.get_referrers(vars(builtins)):  # Every function refers to these.
        if type(function) is FunctionType:
            home = function.__globals__.get("__name__")
            if home == "__main__" or not (isinstance(home, str) and home in sys.modules):
                yield from in_code(function.__code__, function.__globals__.get("__package__"))


def in_code(code: CodeType, package: str | None) -> Iterator[str]:
    if _IMPORT_NAME in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opcode != dis.EXTENDED_ARG]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                yield from _under("." * level.argval + step.argval, names.argval or [], package)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from in_code(constant, package)


def _under(origin: str, names: list[str], package: str | None) -> list[str]:
    try:
        origin = importlib.util.resolve_name(origin, package)
    except ImportError:
        return []
    return [origin, *(f"{origin}.{name}" for name in names)]
