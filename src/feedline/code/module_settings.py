"""What the trainer has set in its own modules since it imported them, such as its arguments.

Plain settings are always sent. Any other value is sent only if the pipeline's functions use it,
since a module may also hold a model or a connection that no worker needs.
"""

import argparse
import contextlib
import dataclasses
import enum
import io
import pickle
import sys
from collections.abc import Container, Iterator, Mapping
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from feedline.code import bytecode
from feedline.code.imported import defined_in, functions_in
from feedline.code.installed import is_own_place
from feedline.code.live import array_checksum
from feedline.core.errors import WorkersError

Settings = dict[str, bytes]  # Pickled, by the name of a variable or of a class's attribute.

_KINDS = (argparse.Namespace, SimpleNamespace, Mapping, enum.Enum)
# Besides values, these hold the functions by which pickles make them.
_PACKAGES = {"builtins", "collections", "copyreg", "datetime", "numpy", "omegaconf", "pathlib"}
_MAX_ARRAY = 1 << 20  # A larger one is data, which the import loads again.
_MAX_USED = 64 << 20  # Of arrays in a value that is used. For more, only a checksum is sent.
_CHECKSUM, _OUTLINE = b"checksum ", b"outline "  # No pickle begins so.
_UNSENT = {
    _CHECKSUM: f"has other arrays in the trainer than its import gives it, and with over "
    f"{_MAX_USED >> 20} MiB they are not sent",
    _OUTLINE: "has another value in the trainer than its import gives it, and cannot be pickled",
}


class _Pickler(pickle.Pickler):
    """Refuses all but plain settings."""

    def reducer_override(self, value: Any) -> Any:  # Not asked about Python's basic types.
        kind = value if issubclass(type(value), type) else type(value)
        package = str(getattr(value if callable(value) else kind, "__module__", None))
        is_setting = package.partition(".")[0] in _PACKAGES or _is_setting(kind)
        if not is_setting or (isinstance(value, np.ndarray) and value.nbytes > _MAX_ARRAY):
            raise pickle.PicklingError
        return NotImplemented


class _TooLargeError(Exception):
    """A value's arrays may be past `_MAX_USED`."""


class _SmallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives up before it copies that much."""

    def __init__(self, file: io.BytesIO) -> None:
        room = _MAX_USED

        def count(size: int) -> bool:
            nonlocal room
            if (room := room - size) < 0:
                raise _TooLargeError
            return True

        self._count = count
        super().__init__(file, 5, lambda buffer: count(memoryview(buffer).nbytes))

    def reducer_override(self, value: Any) -> Any:
        kind, tensor = type(value), getattr(sys.modules.get("torch"), "Tensor", None)
        if kind is tensor or issubclass(kind, np.memmap):  # They hand over no buffer, but a copy.
            self._count(value.numel() * value.element_size() if kind is tensor else value.nbytes)
        return super().reducer_override(value)


def _is_setting(kind: type) -> bool:
    if kind.__module__ == "__main__" or kind.__module__.startswith("feedline."):
        return False
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = isinstance(path, str) and is_own_place(path)
    return is_own or issubclass(kind, _KINDS) or dataclasses.is_dataclass(kind)


def settings_of(variables: dict[str, Any], used: Container[str]) -> Settings:
    settings = {}
    for name, value in values_in(variables):
        with contextlib.suppress(Exception):  # An object's own pickling may raise anything.
            if not _is_as_defined(variables, name, value):
                settings[name] = _pickled(value, name in used)
    lasts = {name: name.rpartition(".")[2] for name in settings}
    kept = _bookkeeping(variables, {last for last in lasts.values() if last.startswith("_")})
    return {name: value for name, value in settings.items() if lasts[name] not in kept}


def _bookkeeping(variables: dict[str, Any], names: set[str]) -> set[str]:
    """Those of `names` that one function both reads and changes, itself or by a call.

    A flag that says a library is set up, or a registry of names, would mislead another process.
    """
    own = defined_in(variables) if names else ()
    uses = [(code.co_name, bytecode.uses(code)) for code in own if names & bytecode.names(code)]
    found: set[str] = set()
    for _, ours in uses:
        called = (theirs.changed for name, theirs in uses if name in ours.read)
        found |= ours.read & ours.changed.union(*called)
    return found & names


def _pickled(value: Any, is_used: bool) -> bytes:
    with contextlib.suppress(*[Exception] * is_used):
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    try:
        with contextlib.suppress(_TooLargeError):
            _SmallPickler(file := io.BytesIO()).dump(value)
            return file.getvalue()
        size, checksum = array_checksum(value)
        return _CHECKSUM + checksum if size > _MAX_USED else bytes(cloudpickle.dumps(value))
    except Exception:
        if hasattr(value, "writable") and (value.closed or value.writable()):
            raise  # A log decides no sample.
        return _OUTLINE + ascii(_outline(value)).encode()


def _outline(value: Any) -> list[Any]:
    """Of a value that cannot be pickled: what its replacement would change, but not its use."""
    if isinstance(value, dict | argparse.Namespace | SimpleNamespace):
        parts = value if isinstance(value, dict) else vars(value)
    else:
        parts = {name: getattr(value, name, None) for name in ("name", "filename")}
    plain = (pair for pair in parts.items() if isinstance(pair[1], str | int | float | PurePath))
    return [type(value).__qualname__, *sorted(map(ascii, plain))]


def apply_settings(module: ModuleType, settings: Settings, made: Container[str]) -> None:
    """`made` has the variables that the pipeline's own functions assign or fill."""
    fresh = dict(values_in(vars(module)))
    for name, pickled in settings.items():
        with contextlib.suppress(Exception):
            if _pickled(fresh[name], is_used=True) == pickled:
                continue
        if why := next((_UNSENT[mark] for mark in _UNSENT if pickled.startswith(mark)), None):
            if name in made and _is_empty(fresh.get(name)):
                continue  # It is made at its first use, or by `worker_init`.
            raise WorkersError(
                f"{module.__name__}.{name} {why}. Let the import set it to None, and make it in "
                "the function that uses it or in the loader's worker_init"
            )
        kind, _, last = name.rpartition(".")
        if (owner := fresh.get(kind) if kind else module) is not None:
            setattr(owner, last, pickle.loads(pickled))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)


def values_in(module: dict[str, Any], kind: type | None = None) -> Iterator[tuple[str, Any]]:
    """A module's variables, and the attributes of the classes that it defines."""
    for name, value in dict(vars(kind) if kind else module).items():
        if not (name.startswith("__") or issubclass(type(value), ModuleType)):
            yield (name := f"{kind.__qualname__}.{name}" if kind else name), value
            is_own_class = issubclass(type(value), type) and _is_as_defined(module, name, value)
            if is_own_class and not issubclass(value, enum.Enum):
                yield from values_in(module, value)


def _is_as_defined(module: dict[str, Any], name: str, value: Any) -> bool:
    """Whether a function or a class stands where the module's code has put it."""
    if issubclass(type(value), type):
        return (value.__module__, value.__qualname__) == (module["__name__"], name)
    codes = (function.__code__ for function in functions_in([value]))
    return any((c.co_filename, c.co_qualname) == (module.get("__file__"), name) for c in codes)
