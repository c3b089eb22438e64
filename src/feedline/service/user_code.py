"""The user's own modules, sent along with a job so that a worker's stale copy never runs.

A pickle names importable functions and does not hold them. Installed packages are left to the
worker's environment.
"""

import importlib.abc
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple


class Module(NamedTuple):
    path: str
    source: bytes
    package_path: list[str] | None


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
            package_path = attributes.get("__path__")
            found[name] = Module(path, Path(path).read_bytes(), package_path and [*package_path])
    return found


def install(modules: dict[str, Module]) -> None:
    sys.meta_path.insert(0, _Finder(modules))


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, modules: dict[str, Module]) -> None:
        self._modules = modules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if module := self._modules.get(name):
            return importlib.util.spec_from_file_location(
                name,
                module.path,
                loader=_Loader(name, module),
                submodule_search_locations=module.package_path,
            )
        if any(other.startswith(f"{name}.") for other in self._modules):
            # A folder with no __init__.py, which this machine need not have.
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, module.path)
        self._source = module.source

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)

    def get_source(self, fullname: str | None) -> str:
        return importlib.util.decode_source(self._source)
