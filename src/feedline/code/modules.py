"""The user's own modules, sent along with a job so that a worker's stale copy never runs.

A pickle names importable functions and does not hold them. Installed packages are left to the
worker's environment. A worker imports a module afresh, so what the trainer has since set in it,
such as its parsed arguments, is sent too.
"""

import contextlib
import functools
import importlib.util
import linecache
import marshal
import os
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple, TypeVar

from feedline.code import bytecode, late_imports
from feedline.code.generators import reached_from, values_reached
from feedline.code.imported import ModuleCode, functions_in, imported_code
from feedline.code.installed import is_own_place, search_path
from feedline.code.module_settings import Settings, apply_settings, settings_of, values_in
from feedline.core import linux
from feedline.core.errors import WorkersError

T = TypeVar("T")

_importing: set[str] = set()


class Module(NamedTuple):
    """One of the user's modules, as it is sent."""

    path: str | None  # None for a folder with no __init__.py.
    code: ModuleCode
    package_path: list[str] | None
    settings: Settings = {}  # noqa: RUF012
    used: frozenset[str] = frozenset()  # The variables that the pipeline's functions refer to.
    made: frozenset[str] = frozenset()  # Those of them that they also assign or fill.


class Modules(dict[str, Module]):
    """With what a worker needs to judge an import by a computed name, which none could foresee."""

    view: str  # Which machine's files the trainer sees.
    search_path: list[str]
    own_names: set[str]  # Those that the trainer's own top-level modules and packages may have.


def collect(*sent: object) -> Modules:
    """The user's modules, with what the trainer has set in them for the objects that are `sent`."""
    codes, values = reached_from(*sent)
    found, reached = Modules(_own_modules(values)), set(map(id, values))
    uses = [bytecode.uses(code) for code in codes]
    # A class's attribute has a dot before it. `self.data` may be one, but is no module's `data`.
    mentioned = {f".{name}" for code in codes for name in bytecode.names(code)}
    mentioned.update(*(each.beyond_self for each in uses))
    changed = {f".{name}" for each in uses for name in each.changed}
    changed.update(*(each.changed & each.beyond_self for each in uses))
    for name, module in found.items():
        variables = variables_of(sys.modules.get(name)) if module.path else {}
        used = frozenset(
            own
            for own, value in values_in(variables)
            if id(value) in reached and _last(own) in mentioned
        )
        made = frozenset(own for own in used if _last(own) in changed)
        found[name] = module._replace(settings=settings_of(variables, used), used=used, made=made)
    found.view, found.search_path = _view(), search_path()
    found.own_names = {name.partition(".")[0] for name in found}
    for folder in filter(is_own_place, found.search_path):
        with contextlib.suppress(OSError):
            names = (entry.removesuffix(".py") for entry in os.listdir(folder))
            found.own_names.update(filter(str.isidentifier, names))
    return found


def _last(name: str) -> str:
    return "".join(name.rpartition(".")[1:])


def is_own(name: object) -> bool:
    """Whether this names the script, or one of the user's modules that has been imported."""
    path = variables_of(sys.modules.get(str(name))).get("__file__")
    return name == "__main__" or _is_own(str(name), path)


def not_yet_imported(pipeline: object) -> dict[str, ModuleCode]:
    """Of a module that only a function will import, there is nothing to see but its text."""
    found = _own_modules(values_reached(pipeline))
    return {name: found[name].code for name in sorted(found.keys() - sys.modules.keys())}


def load(modules: Modules, unpickle: Callable[[], T]) -> T:
    """Have imports find the trainer's modules from now on, and unpickle what refers to them."""
    sys.meta_path.insert(0, finder := _Finder(modules))
    result = unpickle()
    # Only now, or modules that register themselves with another would be registered twice.
    for name in modules.keys() & sys.modules.keys():
        apply_settings(sys.modules[name], modules[name].settings, modules[name].made)
    finder.is_loaded = True
    return result


def _own_modules(reached: list[Any]) -> dict[str, Module]:
    """Each module that is not installed, standard or Feedline's, and is or may be imported."""
    found = {}
    for name, module in sys.modules.copy().items():
        variables = variables_of(module)
        path, folders = variables.get("__file__", ""), variables.get("__path__")
        if (
            _is_own(name, path)
            and variables.get("__name__") == name
            and (code := imported_code(path, variables))
        ):
            found[name] = Module(path, code, folders and [*folders])
    script = functions_in(variables_of(sys.modules.get("__main__")).values(), "__main__")
    _add_late_imports(found, late_imports.in_scripts([*reached, *script]))
    return found


def _add_late_imports(found: dict[str, Module], in_scripts: Iterable[str]) -> None:
    """Add what the modules and the script name in `import` statements, and the folders above."""

    @functools.cache
    def visit(name: str) -> list[str] | None:
        """Returns a package's folders."""
        parent, _, last = name.rpartition(".")
        above = visit(parent) if parent else None
        if name in found:
            return found[name].package_path
        if (parent and parent not in found) or not last.isidentifier():
            return None
        if name in sys.modules:
            variables = variables_of(sys.modules[name])
            path, folders = variables.get("__file__"), variables.get("__path__")
        elif (above or not parent) and (spec := _locate(last, above)):
            path, folders = spec.origin, spec.submodule_search_locations
        else:
            return None
        with contextlib.suppress(OSError, TypeError):
            folders = folders and [*folders]
            if path is None and folders and any(map(is_own_place, folders)):
                found[name] = Module(None, ModuleCode(), folders)
            elif path and _is_own(name, path) and name not in sys.modules:
                found[name] = Module(path, ModuleCode(Path(path).read_bytes()), folders)
                waiting.append(name)
        return folders if name in found else None

    waiting = list(found)
    for name in set(in_scripts):
        visit(name)
    while waiting:
        module = found[name := waiting.pop()]
        package = name if module.package_path is not None else name.rpartition(".")[0]
        if module.code.bytecode:
            names: Iterable[str] = late_imports.in_code(
                marshal.loads(module.code.bytecode), package
            )
        else:
            names = late_imports.in_source(module.code.source or b"", package)
        for other in (name, *names):
            visit(other)


def _locate(name: str, folders: list[str] | None) -> ModuleSpec | None:
    """Imports nothing. A package's module is looked for as if it were at the top of `folders`."""
    if spec := PathFinder.find_spec(name, folders):
        return spec
    if folders is None and name not in sys.stdlib_module_names:
        with contextlib.suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)  # An editable install may bring its own finder.
    return None


def _is_own(name: str, path: object) -> bool:
    return (
        isinstance(path, str)
        and is_own_place(path)
        and path.endswith(".py")
        and name.partition(".")[0] not in ("__main__", "feedline")
    )


def _view() -> str:
    boot, mounts = linux.boot_id(), linux.mount_namespace()
    return boot + mounts if boot and mounts else socket.gethostname()


def current_settings(modules: Modules) -> dict[str, Settings]:
    return {n: settings_of(variables_of(sys.modules.get(n)), m.used) for n, m in modules.items()}


def variables_of(module: object) -> dict[str, Any]:
    # Not `getattr` or `isinstance`, which would wake lazy modules.
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


class _Finder:
    """Gives a worker's imports the trainer's modules."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._sees_trainers_files = modules.view == _view()
        self.is_loaded = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _importing:  # It wants another module of its own name, as OpenCV does.
            return None
        if (module := self._modules.get(name)) is None:
            is_own = name.partition(".")[0] in self._modules.own_names
            return self._unforeseen(name, path) if is_own else None
        if module.path is None:
            return self._folder(name, path, module.package_path)
        loader = _Loader(
            name, module.path, module if self.is_loaded else module._replace(settings={})
        )
        return importlib.util.spec_from_file_location(
            name, module.path, loader=loader, submodule_search_locations=module.package_path
        )

    def _unforeseen(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if name in sys.builtin_module_names:
            return None
        if self._sees_trainers_files:
            spec = PathFinder.find_spec(name, path or self._modules.search_path)
            if spec and spec.origin is None:
                return self._folder(name, path, spec.submodule_search_locations)
            return spec if spec and _is_own(name, spec.origin) else None
        if (spec := self._workers_own(name, path)) and _is_own(name, spec.origin):
            spec.loader = _Unchecked(name, str(spec.origin))
        return spec

    def _folder(
        self, name: str, path: Sequence[str] | None, folders: list[str] | None
    ) -> ModuleSpec:
        """A package with no code. One that is installed here may add to it, or come before it."""
        here = self._workers_own(name, path)
        if here and here.origin and not _is_own(name, here.origin):
            return here
        more = here.submodule_search_locations if here else None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = list(dict.fromkeys([*(folders or ()), *(more or ())]))
        return spec

    def _workers_own(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)


class _Unchecked(SourceFileLoader):
    """Refuses a worker's own copy of a module that the trainer did not send."""

    def exec_module(self, module: ModuleType) -> None:
        # Not an ImportError, which code that treats the module as optional would swallow.
        raise WorkersError(
            f"The trainer did not send the module {module.__name__}, since no import statement "
            f"names it, and the worker's own {module.__file__} may be stale. Import it in the "
            "trainer before the loader starts"
        )


class _Loader(SourceFileLoader):
    """Runs the code that the trainer sent, and applies its settings."""

    def __init__(self, name: str, path: str, sent: Module) -> None:
        super().__init__(name, path)
        self._sent = sent

    def exec_module(self, module: ModuleType) -> None:
        # A traceback must not quote another copy of the file.
        lines = (self.get_source(None) or "").splitlines(keepends=True)
        linecache.cache[self.path] = (0, None, lines, self.path)
        _importing.add(self.name)
        try:
            super().exec_module(module)
        finally:
            _importing.discard(self.name)
        apply_settings(module, self._sent.settings, self._sent.made)

    def get_code(self, fullname: str | None) -> CodeType:
        source, compiled = self._sent.code
        if source is not None:
            return compile(source, self.path, "exec", dont_inherit=True)
        if compiled is None:
            raise WorkersError(
                f"{self.path} has changed since the trainer imported it, and the old code is gone. "
                f"Restart the trainer, or call importlib.reload({self.name}) and build the "
                "pipeline again"
            )
        code: CodeType = marshal.loads(compiled)
        return code

    def get_source(self, fullname: str | None) -> str | None:
        source = self._sent.code.source
        return None if source is None else importlib.util.decode_source(source)
