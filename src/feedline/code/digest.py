"""A digest that is the same for pipelines that were built alike, in whichever process.

A pickle will not do: it holds addresses, random names for classes and the order of sets. And the
user's modules count only by what the pipeline uses of them, so that a sweep's jobs may differ in
all else. In doubt, two pipelines differ: that costs time, while the opposite is a wrong batch.
"""

import argparse
import contextlib
import functools
import gc
import mmap
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from feedline.code import bytecode
from feedline.code.generators import is_generator
from feedline.code.modules import is_own

_NAMESPACES = (argparse.Namespace, SimpleNamespace)
_SIMPLE = (type(None), bool, int, float, complex, str, bytes, type(...))
_CONTAINERS = (list, tuple, dict)
_PLAIN = {type(None), bool, int, float, str, bytes, *_CONTAINERS}
_LONG = 256
_CLOCKS = {"now", "utcnow", "today", "time_ns", "localtime", "gmtime"}
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__slotnames__",
    "__firstlineno__",
    "_abc_impl",
}


def digest_of(value: Any, run: str, *, by_date: bool = False, wary: bool = False) -> str:
    """What cannot be looked into is alike only within one `run`.

    If `by_date`, a mapped array counts by its file's dates, and is not read. `wary` is for results
    that are kept though nobody asked: code that reads the clock is then alike only within one
    `run`, and a function with `functools.cache` counts with what it remembers.
    """
    try:
        return _Walk(run, by_date, wary).digest(value).hex()
    except Exception:  # Objects may raise anything, or be nested too deeply.
        return run


def mapped_path(array: Any) -> str | None:
    """The file that a `np.memmap`, or any view of one, lies in."""
    return None if (whole := mapping(array)) is None else os.fspath(whole.filename)


class _Walk:
    """Digests each object once, from the digests of its parts."""

    def __init__(self, run: str, by_date: bool, wary: bool) -> None:
        self._run, self._by_date, self._wary = run, by_date, wary
        self._seen: dict[int, tuple[Any, bytes]] = {}  # With the object, which keeps its id taken.

    def digest(self, value: Any) -> bytes:
        if type(value) in _SIMPLE:
            text = hex(value) if type(value) is int else ascii(value)
            return xxhash.xxh3_128_digest(text.encode())
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"a cycle")
            self._seen[id(value)] = (value, xxhash.xxh3_128_digest(self._contents(value)))
        return self._seen[id(value)][1]

    def _contents(self, value: Any) -> bytes:
        if type(value) in (set, frozenset):
            return b"set" + b"".join(sorted(map(self.digest, value)))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            mask = self.digest(np.ma.getmask(value)) if hasattr(value, "mask") else b""
            return f"{value.dtype} {value.shape}".encode() + self._array(value) + mask
        if type(value) in _CONTAINERS and len(value) > _LONG:
            with contextlib.suppress(ValueError, RecursionError):  # It contains itself.
                return self._pickled(value)
        return type(value).__name__.encode() + b"".join(map(self.digest, self._parts(value)))

    def _array(self, value: Any) -> bytes:
        if self._by_date and (whole := mapping(value)) is not None and whole.mode == "r":
            with contextlib.suppress(OSError):
                file, start = os.stat(whole.filename), value.ctypes.data - whole.ctypes.data
                place = (os.fspath(whole.filename), whole.offset + start, value.strides)
                return self.digest((place, file.st_size, file.st_mtime_ns, file.st_ctime_ns))
        return xxhash.xxh3_128_digest(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)

    def _pickled(self, value: Any) -> bytes:
        """Many times faster for a list of a million names. Objects in it are walked as usual."""
        checksum = xxhash.xxh3_128()
        pickler = _Pickler(SimpleNamespace(write=checksum.update), 5)
        pickler.fast, pickler.digest = True, self.digest  # No memo, which depends on addresses.
        pickler.dump(value)
        return checksum.digest()

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return value.items()
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames
            return value.co_code, value.co_exceptiontable, value.co_consts, names
        if isinstance(value, ModuleType):
            variables = vars(value) if is_own(value.__name__) else {}
            public = {n: variables[n] for n in sorted(variables) if not n.startswith("__")}
            return [value.__name__, _release(value.__name__), public]
        if isinstance(value, FunctionType | type):
            is_ours = is_own(value.__module__) or not _is_importable(value)
            code = self._code(value) if is_ours else _release(value.__module__)
            return [value.__module__, value.__qualname__, code]
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, "__func__", None) or getattr(value, "fget", None)]
        if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
            flat = value.detach().cpu().contiguous().reshape(-1)
            return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
        # A generator's state does not matter, since it is seeded for each sample.
        return [] if is_generator(type(value)) else self._reduced(value)

    def _reduced(self, value: Any) -> list[Any]:
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            return [self._run, id(value)]
        if isinstance(recipe, str):
            remembered = _remembered(value) if self._wary else []
            return [recipe, getattr(value, "__wrapped__", None), *remembered]
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]

    def _code(self, value: FunctionType | type) -> list[Any]:
        if isinstance(value, type):
            return [
                value.__bases__,
                {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING},
            ]
        attributes, imports, *_ = bytecode.uses(value.__code__)
        used = {}
        for name in sorted(attributes.keys() & value.__globals__.keys()):
            found, names = value.__globals__[name], attributes[name]
            is_picked = "" not in names and _is_namespace(found)
            used[name] = [getattr(found, n, None) for n in sorted(names)] if is_picked else found
        home = str(value.__globals__.get("__package__")).partition(".")[0]
        imported = _own_modules_in({module.partition(".")[0] or home for module, _ in imports})
        cells = list(bytecode.closure(value).values())
        environment = _environment(value.__code__, [*used.values(), *cells])
        around = [used, [sys.modules.get(name) for name in imported], cells, environment]
        if self._wary and _reads_clock(value.__code__, [*used.values(), *cells]):
            around.append(self._run)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), around]


class _Pickler(pickle.Pickler):
    """Pickles plain values, and puts a digest in place of any other."""

    digest: Callable[[Any], bytes]

    def persistent_id(self, value: Any) -> bytes | None:
        return None if type(value) in _PLAIN else self.digest(value)


def mapping(array: Any) -> Any:
    """The `np.memmap` of a file that an array is, or is a view of."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) and array.filename else None


def _is_namespace(value: Any) -> bool:
    return is_own(value.__name__) if isinstance(value, ModuleType) else type(value) in _NAMESPACES


def _own_modules_in(packages: set[str]) -> list[str]:
    names = sys.modules.copy() if packages else ()
    return sorted(name for name in names if name.partition(".")[0] in packages and is_own(name))


def _release(module: object) -> Any:
    """Installed code counts by its name, and by its package's version."""
    package = sys.modules.get(str(module).partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))


def _environment(code: CodeType, settings: list[Any]) -> dict[str, str]:
    """The variables that code may read from the environment, by their names."""
    if not {"environ", "getenv"} & bytecode.names(code):
        return {}
    named = [*settings, *(each for inner in bytecode.with_inner(code) for each in inner.co_consts)]
    names = {name for name in named if type(name) is str}
    return {name: value for name, value in sorted(os.environ.items()) if name in names}


def _reads_clock(code: CodeType, used: list[Any]) -> bool:
    uses = bytecode.uses(code)
    calls_time = "time" in uses.globals.get("time", ()) or "time" in dict(uses.imports)
    return calls_time or bool(_CLOCKS & uses.read) or any(each is time.time for each in used)


def _remembered(function: Any) -> list[Any]:
    """Such as a file's contents, whose reading is over. Only the collector can show them."""
    is_cached = isinstance(function, functools._lru_cache_wrapper)
    if not (is_cached and is_own(function.__module__) and function.cache_info().currsize):
        return []
    # A bounded cache shows each key and result too, beside a dict of its own opaque links.
    is_bounded = function.cache_info().maxsize is not None
    held = [each for each in gc.get_referents(function) if type(each) not in (type, object)]
    return [each for each in held if not (is_bounded and _holds_links(each))]


def _holds_links(value: Any) -> bool:
    first = next(iter(value.values()), None) if type(value) is dict else None
    return type(first).__name__ == "_lru_list_elem"


def _is_importable(value: FunctionType | type) -> bool:
    if isinstance(value, type):
        return "<" not in value.__qualname__
    # Not by its name alone, which `functools.wraps` copies onto a wrapper.
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value
