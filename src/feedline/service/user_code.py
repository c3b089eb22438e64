"""The user's own modules, sent along with a job so that a worker's stale copy never runs.

A pickle names importable functions and does not hold them. Installed packages are left to the
worker's environment. A worker imports a module afresh, so what the trainer has since set in it,
such as its parsed arguments, is sent too.
"""

import argparse
import contextlib
import importlib.abc
import importlib.util
import io
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PosixPath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_SETTING_TYPES = (PosixPath, argparse.Namespace, SimpleNamespace)


class Module(NamedTuple):
    path: str
    source: bytes
    package_path: list[str] | None
    settings: dict[str, bytes]  # Its public variables that hold plain data, pickled.


def collect() -> dict[str, Module]:
    """The source of each imported module that is not installed, standard or Feedline's."""
    standard = os.path.join(sysconfig.get_path("stdlib"), "")
    found = {}
    for name, module in sys.modules.copy().items():
        # Not `getattr`, which would wake lazy modules.
        attributes = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
        path = attributes.get("__file__")
        if (
            isinstance(path, str)
            and path.endswith(".py")
            and attributes.get("__name__") == name
            and name.partition(".")[0] not in ("__main__", "feedline")
            and not path.startswith(standard)
            and {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
            and os.path.isfile(path)
        ):
            source, folders = Path(path).read_bytes(), attributes.get("__path__")
            found[name] = Module(path, source, folders and [*folders], _settings(attributes))
    return found


def load(modules: dict[str, Module], unpickle: Callable[[], T]) -> T:
    """Have imports find the trainer's modules from now on, and unpickle what refers to them."""
    sys.meta_path.insert(0, finder := _Finder(modules))
    result = unpickle()
    # Only now, or modules that register themselves with another would be registered twice.
    for name in modules.keys() & sys.modules.keys():
        _apply_settings(sys.modules[name], modules[name].settings)
    finder.is_loaded = True
    return result


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:  # Not asked about Python's basic types.
        if type(value) in _SETTING_TYPES or any(value is kind for kind in _SETTING_TYPES):
            return NotImplemented
        raise pickle.PicklingError


def _settings(variables: dict[str, Any]) -> dict[str, bytes]:
    settings = {}
    for name, value in variables.copy().items():
        # Private names hold a module's own bookkeeping, which a fresh import must start anew.
        if not name.startswith("_"):
            with contextlib.suppress(pickle.PicklingError, RecursionError):
                _PlainPickler(file := io.BytesIO()).dump(value)
                settings[name] = file.getvalue()
    return settings


def _apply_settings(module: ModuleType, settings: dict[str, bytes]) -> None:
    fresh = _settings({name: value for name, value in vars(module).items() if name in settings})
    for name, pickled in settings.items():
        if fresh.get(name) != pickled:
            setattr(module, name, pickle.loads(pickled))


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, modules: dict[str, Module]) -> None:
        self._modules = modules
        self.is_loaded = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if module := self._modules.get(name):
            return importlib.util.spec_from_file_location(
                name,
                module.path,
                loader=_Loader(name, module, module.settings if self.is_loaded else {}),
                submodule_search_locations=module.package_path,
            )
        if any(other.startswith(f"{name}.") for other in self._modules):
            # A folder with no __init__.py, which this machine need not have.
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, module: Module, settings: dict[str, bytes]) -> None:
        super().__init__(name, module.path)
        self._source, self._settings = module.source, settings

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _apply_settings(module, self._settings)

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)

    def get_source(self, fullname: str | None) -> str:
        return importlib.util.decode_source(self._source)
