"""What the trainer has set in its own modules since it imported them, such as its arguments."""

import argparse
import contextlib
import dataclasses
import enum
import io
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from feedline.code.bookkeeping import bookkeeping
from feedline.code.installed import is_own_place

Settings = dict[str, bytes]  # Pickled, by the name of a variable or of a class's attribute.

_KINDS = (argparse.Namespace, SimpleNamespace, Mapping, enum.Enum)
# Besides values, these hold the functions by which pickles make them.
_PACKAGES = {"builtins", "collections", "copyreg", "datetime", "numpy", "omegaconf", "pathlib"}
_MAX_ARRAY = 1 << 20  # A larger one is data, which the import loads again.


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:  # Not asked about Python's basic types.
        kind = value if issubclass(type(value), type) else type(value)
        package = str(getattr(value if callable(value) else kind, "__module__", None))
        is_setting = package.partition(".")[0] in _PACKAGES or _is_setting(kind)
        if not is_setting or (isinstance(value, np.ndarray) and value.nbytes > _MAX_ARRAY):
            raise pickle.PicklingError
        return NotImplemented


def _is_setting(kind: type) -> bool:
    if kind.__module__ == "__main__" or kind.__module__.startswith("feedline."):
        return False
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = isinstance(path, str) and is_own_place(path)
    return is_own or issubclass(kind, _KINDS) or dataclasses.is_dataclass(kind)


def settings_of(variables: dict[str, Any]) -> Settings:
    settings = _pickled(_values(variables))
    lasts = {name: name.rpartition(".")[2] for name in settings}
    kept = bookkeeping(variables, {last for last in lasts.values() if last.startswith("_")})
    return {name: value for name, value in settings.items() if lasts[name] not in kept}


def _pickled(values: Iterable[tuple[str, Any]]) -> Settings:
    settings = {}
    for name, value in values:
        with contextlib.suppress(Exception):  # An object's own pickling may raise anything.
            _Pickler(file := io.BytesIO()).dump(value)
            settings[name] = file.getvalue()
    return settings


def apply_settings(module: ModuleType, settings: Settings) -> None:
    wanted = {"__name__", *(name.partition(".")[0] for name in settings)}
    fresh = _pickled(_values({n: value for n, value in vars(module).items() if n in wanted}))
    for name, pickled in settings.items():
        if fresh.get(name) != pickled:
            kind, _, last = name.rpartition(".")
            if (owner := getattr(module, kind, None) if kind else module) is not None:
                setattr(owner, last, pickle.loads(pickled))


def _values(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in variables.copy().items():
        if name.startswith("__") or issubclass(type(value), ModuleType | FunctionType):
            continue
        if not issubclass(type(value), type):
            yield name, value
        elif value.__module__ == variables.get("__name__") and not issubclass(value, enum.Enum):
            yield from ((f"{name}.{own}", part) for own, part in _values(dict(vars(value))))
