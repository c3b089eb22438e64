"""Which large installed packages a pipeline needs, so that its workers can share one import."""

import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from feedline.code import late_imports
from feedline.code.generators import values_reached
from feedline.code.imported import imported_code
from feedline.code.modules import is_own, variables_of

# Slow to import, and known to be sound after a fork. Another package might seed a generator of its
# own on import, and every worker would then draw the same numbers. Each worker imports those.
_SHARED = (
    *("torch", "torchvision", "timm", "transformers", "lightning", "pytorch_lightning"),
    *("datasets", "pandas", "pyarrow", "scipy"),
)
# A script's functions are sent without the rest of it.
_NOT_SEARCHED = {"", "__main__", "feedline", "numpy", *sys.stdlib_module_names}
_SETS_A_VARIABLE = re.compile(
    rb"environ\s*(\[.*\]\s*\+?=[^=]|\|=|\.(setdefault|update|pop))|putenv|dotenv"
)


def large_imports(start: object, *, is_for_service: bool = False) -> tuple[str, ...]:
    """Their modules that unpickling `start` would import. If one is missed, only time is lost.

    A service lacks the trainer's environment. So where the user's modules set variables, such as
    HF_HOME, it must import nothing before them.
    """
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
    if found and is_for_service and _may_set_variables(seen - by_value):
        return ()
    return tuple(sorted(found))


def as_text(modules: Iterable[str]) -> bytes:
    """Their packages, for a service's worker."""
    return " ".join(sorted({name.partition(".")[0] for name in modules})).encode()


def from_text(text: bytes) -> tuple[str, ...]:
    """Only those that are known to be sound after a fork."""
    return tuple(name for name in _SHARED if name.encode() in text.split())


def _may_set_variables(names: set[str]) -> bool:
    """Whether the user's modules among these do, or any of the user's that they import."""
    waiting, seen = set(names), {"", "__main__"}
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        waiting.add(name.rpartition(".")[0])
        variables = variables_of(sys.modules.get(name))
        if is_own(name) and (code := imported_code(variables["__file__"], variables)):
            if code.source is None or _SETS_A_VARIABLE.search(code.source):
                return True
            waiting.update(late_imports.in_source(code.source, variables.get("__package__")))
    return False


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
