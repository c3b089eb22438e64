"""Tells a module's private settings from its notes of what this process has done.

A flag that says a library is set up, or a registry of names, would mislead another process.
"""

import dis
import functools
from types import CodeType
from typing import Any

from feedline.code.editions import functions_in

_COLLECTING = ("add", "append", "setdefault")


def bookkeeping(variables: dict[str, Any], names: set[str]) -> set[str]:
    """Those of `names` that one function both reads and changes, itself or by a call."""
    path, codes = variables.get("__file__"), functions_in(variables) if names else ()
    own = (code for code in codes if code.co_filename == path)
    uses = [(code.co_name, *_uses(code)) for code in own if _mentions(code, names)]
    found: set[str] = set()
    for _, read, changed in uses:
        found |= read & changed.union(*(theirs for name, _, theirs in uses if name in read))
    return found & names


def _mentions(code: CodeType, names: set[str]) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return not names.isdisjoint(code.co_names) or any(_mentions(each, names) for each in inner)


@functools.cache
def _uses(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals and attributes that it reads, and those that it assigns or writes into."""
    read: set[str] = set()
    changed: set[str] = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
        if step.opcode not in dis.hasname:
            continue
        is_target = second.opname == "STORE_ATTR" or third.opname == "STORE_SUBSCR"
        is_store = step.opname.startswith("STORE") or is_target
        (changed if is_store else read).add(step.argval)
        if second.opcode in dis.hasname and second.argval in _COLLECTING:
            changed.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            read, changed = read | _uses(inner)[0], changed | _uses(inner)[1]
    return read, changed
