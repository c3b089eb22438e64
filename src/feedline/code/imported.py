"""The code that a module was imported with, although its file may have been edited since.

Python keeps no copy of the text. But it leaves the bytecode in `__pycache__`, and the module's
functions show whether some code can be the one that ran.
"""

import contextlib
import importlib.util
import inspect
import marshal
import os
import sys
import warnings
import zipimport
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from feedline.code.bytecode import with_inner
from feedline.core import linux


class ModuleCode(NamedTuple):
    """A module's text or its bytecode, or neither if the code is lost."""

    source: bytes | None = None
    bytecode: bytes | None = None


_started = linux.start_time()  # Now, since a forked child inherits its parent's modules.
# So that a loader that starts hours later runs what the first did. A reload makes a new spec.
_known: dict[str, tuple[object, ModuleCode]] = {}


def imported_code(path: str, variables: dict[str, Any]) -> ModuleCode | None:
    """None for a module that only claims to have a file."""
    spec = variables.get("__spec__")
    loader = getattr(spec, "loader", None)
    # Another loader may rewrite code, and IPython's autoreload makes it follow the file.
    if type(loader) is not SourceFileLoader or "IPython.extensions.autoreload" in sys.modules:
        return None if (source := _text(path, loader)) is None else ModuleCode(source)
    if path not in _known or _known[path][0] is not spec:
        if (code := _deduce(path, _text(path, loader), variables)) == ModuleCode():
            return code  # The user may yet put the file back.
        _known[path] = spec, code
    return _known[path][1]


def _text(path: str, loader: object) -> bytes | None:
    with contextlib.suppress(OSError):
        if isinstance(loader, zipimport.zipimporter):
            return loader.get_data(path)
        return Path(path).read_bytes()
    return None


def _deduce(path: str, source: bytes | None, variables: dict[str, Any]) -> ModuleCode:
    status = None
    with contextlib.suppress(OSError):
        status = os.stat(path)
    if status and status.st_ctime < _started:
        return ModuleCode(source)
    running = set(map(_bare, defined_in(variables)))
    with contextlib.suppress(OSError, EOFError, ValueError):
        if (bytecode := _outdated_bytecode(path, status)) and running <= _all(
            marshal.loads(bytecode)
        ):
            return ModuleCode(bytecode=bytecode)
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        if source is not None and running <= _all(compile(source, path, "exec", dont_inherit=True)):
            return ModuleCode(source)
    return ModuleCode()


def _outdated_bytecode(path: str, status: os.stat_result | None) -> bytes | None:
    """The import brought it up to date, if it could. So the file has been changed since."""
    cached = Path(importlib.util.cache_from_source(path))
    if sys.dont_write_bytecode or not os.access(cached.parent, os.W_OK):
        return None
    data = cached.read_bytes()
    stamp = (int(status.st_mtime), status.st_size) if status else ()
    is_current = data[8:16] == b"".join((n % 2**32).to_bytes(4, "little") for n in stamp)
    is_dated = data[:8] == importlib.util.MAGIC_NUMBER + bytes(4)
    return data[16:] if is_dated and not is_current else None


def defined_in(variables: dict[str, Any]) -> list[CodeType]:
    """The code of the functions that a module's own file defines."""
    codes = (each.__code__ for each in functions_in(variables.values(), variables.get("__name__")))
    return [code for code in codes if code.co_filename == variables.get("__file__")]


def functions_in(values: Iterable[Any], module: str | None = None) -> Iterator[FunctionType]:
    """Also within the usual wrappers, and the classes of `module`. It wakes no lazy object."""
    waiting, seen = list(values), {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if type(value) is FunctionType:
            yield value
            waiting.append(vars(value).get("__wrapped__"))
        elif issubclass(type(value), type):
            if module and vars(value).get("__module__") == module:
                waiting += vars(value).values()
        elif type(value) in (staticmethod, classmethod):
            waiting.append(value.__func__)
        elif type(value) is property:
            waiting.append(value.fget)
        elif callable(value):
            waiting.append(inspect.getattr_static(value, "__wrapped__", None))


def _all(code: CodeType) -> set[CodeType]:
    return set(map(_bare, with_inner(code)))


def _bare(code: CodeType) -> CodeType:
    """Without its place in the file, so that a new comment changes nothing."""
    constants = tuple(_bare(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)
