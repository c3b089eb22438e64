"""What a function's code refers to, read from its bytecode without running it."""

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_COLLECTING = ("add", "append", "setdefault")


class Uses(NamedTuple):
    """What some code, with all that is defined inside it, does with names."""

    globals: dict[str, set[str]]  # With the attributes read from each, and "" for any other use.
    imports: list[tuple[str, tuple[str, ...]]]  # Each module, with its dots, and what is taken.
    read: set[str]  # Globals and attributes alike.
    changed: set[str]  # Those that it assigns, or writes into.
    beyond_self: set[str]  # Those that it uses other than as attributes of `self`.


@functools.cache
def uses(code: CodeType) -> Uses:
    found = Uses({}, [], set(), set(), set())
    for inner in with_inner(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opcode not in dis.hasname:
                continue
            name, second, third = step.argval, steps[at + 1], steps[min(at + 2, len(steps) - 1)]
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                is_read = second.opname in ("LOAD_ATTR", "LOAD_METHOD")
                found.globals.setdefault(name, set()).add(second.argval if is_read else "")
            elif step.opname == "IMPORT_NAME":
                level, taken = steps[at - 2].argval, steps[at - 1].argval
                found.imports.append(("." * level + name, taken or ()))
            if steps[at - 1].argrepr.rpartition(" ")[2] != "self" or "GLOBAL" in step.opname:
                found.beyond_self.add(name)
            is_target = second.opname == "STORE_ATTR" or third.opname == "STORE_SUBSCR"
            (found.changed if step.opname.startswith("STORE") or is_target else found.read).add(
                name
            )
            if second.opcode in dis.hasname and second.argval in _COLLECTING:
                found.changed.add(name)
    return found


def names(code: CodeType) -> set[str]:
    """Its globals, attributes and imports, not told apart. Far quicker than `uses`."""
    return {name for inner in with_inner(code) for name in inner.co_names}


@functools.cache
def may_return(code: CodeType) -> bool:
    """Python leaves out the code after a `while True` that has no way out."""
    returns = ("RETURN_VALUE", "RETURN_CONST")
    return any(step.opname in returns for step in dis.get_instructions(code))


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not filled yet.
            found[name] = cell.cell_contents
    return found
