"""A digest that is the same for pipelines that were built alike, in whichever process.

A pickle will not do: it holds addresses, random names for classes and the order of sets. And the
user's modules count only by what the pipeline uses of them, so that a sweep's jobs may differ in
all else.
"""

import copyreg
import hashlib
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_SIMPLE = (type(None), bool, int, float, complex, str, bytes, type(...))
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__slotnames__",
    "__firstlineno__",
    "_abc_impl",
}


def likeness(value: Any, user_modules: Collection[str]) -> str:
    return _Walk({"__main__", *user_modules}).digest(value).hex()[:32]


def outline(value: Any) -> str:
    """Likewise, but of settings alone: code counts by its name, and an array by its shape."""
    return _Outline(set()).digest(value).hex()[:32]


class _Walk:
    def __init__(self, user_modules: set[str]) -> None:
        self._user_modules = user_modules
        self._seen: dict[int, tuple[Any, bytes]] = {}  # With the object, which keeps its id taken.

    def digest(self, value: Any) -> bytes:
        if type(value) in _SIMPLE:
            text = hex(value) if type(value) is int else ascii(value)
            return hashlib.sha256(text.encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"a cycle")
            self._seen[id(value)] = (value, hashlib.sha256(self._contents(value)).digest())
        return self._seen[id(value)][1]

    def _contents(self, value: Any) -> bytes:
        if type(value) in (set, frozenset):
            return b"set" + b"".join(sorted(map(self.digest, value)))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return f"{value.dtype} {value.shape}".encode() + data.digest()
        return type(value).__name__.encode() + b"".join(map(self.digest, self._parts(value)))

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return value.items()
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, ModuleType):
            return [value.__name__, self._variables(value, None)]
        if isinstance(value, FunctionType | type):
            is_ours = value.__module__ in self._user_modules or "<" in value.__qualname__
            return [value.__module__, value.__qualname__, *(self._code(value) if is_ours else ())]
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, "__func__", None) or getattr(value, "fget", None)]
        if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
            flat = value.detach().cpu().contiguous().reshape(-1)
            return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
        return _reduced(value)

    def _code(self, value: FunctionType | type) -> list[Any]:
        if isinstance(value, type):
            return [
                value.__bases__,
                {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING},
            ]
        names = set(_names(value.__code__))
        used = {name: value.__globals__[name] for name in sorted(names & value.__globals__.keys())}
        imported = sorted(names & self._user_modules & sys.modules.keys() - used.keys())
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        around = [*used.values(), *(sys.modules[name] for name in imported), *cells]
        around = [self._variables(v, names) if isinstance(v, ModuleType) else v for v in around]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), around]

    def _variables(self, module: ModuleType, names: set[str] | None) -> Any:
        """Those of a user's module that some code names, or else all."""
        if module.__name__ not in self._user_modules:
            return module.__name__
        chosen = {}
        for name, value in sorted(vars(module).items()):
            if name in names if names is not None else not name.startswith("__"):
                is_inner = isinstance(value, ModuleType) and names is not None
                chosen[name] = self._variables(value, names - {name}) if is_inner else value  # type: ignore[operator]
        return chosen


class _Outline(_Walk):
    def _contents(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray):
            return f"{value.dtype} {value.shape}".encode()
        return super()._contents(value)

    def _code(self, value: FunctionType | type) -> list[Any]:
        return []


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _reduced(value: Any) -> list[Any]:
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # What cannot be pickled cannot have come from the trainer.
        return []
    if isinstance(recipe, str):
        return [recipe, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
