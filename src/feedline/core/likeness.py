"""A digest that is the same for pipelines that were built alike, in whichever process.

A pickle will not do: it holds addresses, random names for classes and the order of sets. And the
user's modules count only by what the pipeline uses of them, so that a sweep's jobs may differ in
all else. In doubt, two pipelines differ: that costs time, while the opposite is a wrong batch.
"""

import argparse
import dataclasses
import dis
import hashlib
import itertools
import mmap
import os
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

_NAMESPACES = (ModuleType, argparse.Namespace, SimpleNamespace)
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


def mapped_path(array: Any) -> str | None:
    """The file that a `np.memmap`, or any view of one, lies in."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    path = getattr(array, "filename", None) if isinstance(array, np.memmap) else None
    return None if path is None else os.fspath(path)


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
            return [value.__name__, self._variables(value)]
        if isinstance(value, FunctionType | type):
            is_ours = value.__module__ in self._user_modules or not _is_importable(value)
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
        attributes, packages = _uses(value.__code__)
        used = {}
        for name in sorted(attributes.keys() & value.__globals__.keys()):
            found, names = value.__globals__[name], attributes[name]
            is_picked = "" not in names and self._is_namespace(found)
            used[name] = [getattr(found, n, None) for n in sorted(names)] if is_picked else found
        own = str(value.__globals__.get("__package__")).partition(".")[0]
        packages |= {own} if "" in packages else set()
        imported = sorted(n for n in self._user_modules if n.partition(".")[0] in packages)
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        around = [used, [sys.modules.get(name) for name in imported], cells]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), around]

    def _is_namespace(self, value: Any) -> bool:
        if isinstance(value, ModuleType):
            return value.__name__ in self._user_modules
        return type(value) in _NAMESPACES

    def _variables(self, module: ModuleType) -> dict[str, Any]:
        variables = vars(module) if self._is_namespace(module) else {}
        return {name: variables[name] for name in sorted(variables) if not name.startswith("__")}


class _Outline(_Walk):
    def _contents(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray):
            return f"{value.dtype} {value.shape}".encode()
        return super()._contents(value)

    def _parts(self, value: Any) -> Any:
        is_ours = type(value).__module__.startswith("feedline.") and hasattr(value, "__dict__")
        if not (is_ours and dataclasses.is_dataclass(value)):
            return super()._parts(value)
        # So that a later release, with another option or this class in another file, agrees.
        usual = {field.name: field.default for field in dataclasses.fields(value)}
        return [
            (name, part)
            for name, part in sorted(vars(value).items())
            if name not in usual or not _is_same_constant(part, usual[name])
        ]

    def _code(self, value: FunctionType | type) -> list[Any]:
        return []


def _is_same_constant(value: Any, default: Any) -> bool:
    return type(value) is type(default) and type(value) in (*_SIMPLE, tuple) and value == default


def _is_importable(value: FunctionType | type) -> bool:
    if isinstance(value, type):
        return "<" not in value.__qualname__
    # Not by its name alone, which `functools.wraps` copies onto a wrapper.
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _uses(code: CodeType) -> tuple[dict[str, set[str]], set[str]]:
    """The globals that code loads, and the packages that it imports ("" is its own).

    With each global come the attributes that are read from it, and "" if it is used otherwise.
    """
    attributes: dict[str, set[str]] = {}
    packages = set()
    for inner in _with_inner(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for step, after in itertools.pairwise(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                is_read = after.opname in ("LOAD_ATTR", "LOAD_METHOD")
                attributes.setdefault(step.argval, set()).add(after.argval if is_read else "")
            elif step.opname == "IMPORT_NAME":
                packages |= {"", step.argval.partition(".")[0]}
    return attributes, packages


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _reduced(value: Any) -> list[Any]:
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    try:
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return [os.urandom(16)]
    if isinstance(recipe, str):
        return [recipe, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
