"""Which large installed packages a pipeline needs, so that its workers can share one import."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from feedline.code.generators import values_reached
from feedline.code.modules import is_own, variables_of
from feedline.core.errors import FeedlineError

# Slow to import, and known to be sound after a fork. Another package might seed a generator of its
# own on import, and every worker would then draw the same numbers. Each worker imports those.
_SHARED = (
    *("torch", "torchvision", "timm", "transformers", "lightning", "pytorch_lightning"),
    *("datasets", "pandas", "pyarrow", "scipy"),
)
# A script's functions are sent without the rest of it.
_NOT_SEARCHED = {"", "__main__", "feedline", "numpy", *sys.stdlib_module_names}
# Feedline, torch, OpenCV and scikit-learn set these for themselves. They change no shared import.
_HARMLESS = ("FEEDLINE_", "TORCHINDUCTOR_CACHE_DIR", "LD_LIBRARY_PATH", "QT_", "KMP_")


class EarlyImportError(FeedlineError):
    """A job sets variables, such as HF_HOME, too late for the packages that its process has."""


def large_imports(start: object) -> tuple[str, ...]:
    """Their modules that unpickling `start` would import. If one is missed, only time is lost."""
    shared = {name for name in _SHARED if name in sys.modules and not is_own(name)}
    if not shared:
        return ()
    waiting = set(map(_home, values_reached(start)))
    seen, found, by_value = set(), set(), cloudpickle.list_registry_pickle_by_value()
    while waiting:
        seen.add(name := waiting.pop())
        package = name.partition(".")[0]
        if package in shared and name in sys.modules:
            found.add(name)
        elif package not in _NOT_SEARCHED and name not in by_value:
            waiting |= set(_imported_by(name)) - seen
    return tuple(sorted(found))


def as_text(modules: Iterable[str]) -> bytes:
    """Their packages, for a service's worker."""
    return " ".join(sorted({name.partition(".")[0] for name in modules})).encode()


def from_text(text: bytes) -> tuple[str, ...]:
    """Only those that are known to be sound after a fork."""
    return tuple(name for name in _SHARED if name.encode() in text.split())


@contextlib.contextmanager
def watching_variables() -> Iterator[None]:
    """Raises `EarlyImportError` if the block changes the environment, even for a moment."""
    changed, writers = set(), (os.putenv, os.unsetenv)  # `os.environ` calls these first.

    def watched(write: Callable[..., None]) -> Callable[..., None]:
        def watched_write(name: str | bytes, *value: str | bytes) -> None:
            write(name, *value)
            if os.getenv(name := os.fsdecode(name)) != (os.fsdecode(*value) if value else None):
                changed.add(name)

        return watched_write

    os.putenv, os.unsetenv = watched(os.putenv), watched(os.unsetenv)
    try:
        yield
    finally:  # Also after an error, which a package that missed its setting may have raised.
        os.putenv, os.unsetenv = writers
        if names := sorted(name for name in changed if not name.startswith(_HARMLESS)):
            raise EarlyImportError(f"Loading the pipeline sets {', '.join(names)}")


def _imported_by(name: str) -> Iterator[str]:
    yield name.rpartition(".")[0]
    for variable, value in variables_of(sys.modules.get(name)).copy().items():
        # A package has a variable for each of its modules that anyone has imported.
        if (home := _home(value)) != f"{name}.{variable}":
            yield home


def _home(value: Any) -> str:
    """The module that defines a value or its class. It wakes no lazy object."""
    if issubclass(kind := type(value), ModuleType):
        name = variables_of(value).get("__name__")
    elif kind is FunctionType:
        name = value.__module__
    else:
        name = vars(value if issubclass(kind, type) else kind).get("__module__")
    return name if type(name) is str else ""
