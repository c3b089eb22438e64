"""Tells a module's private settings from its notes of what this process has done.

A flag that says a library is set up, or a registry of names, would mislead another process.
"""

from typing import Any

from feedline.code import bytecode
from feedline.code.editions import functions_in


def bookkeeping(variables: dict[str, Any], names: set[str]) -> set[str]:
    """Those of `names` that one function both reads and changes, itself or by a call."""
    path, codes = variables.get("__file__"), functions_in(variables) if names else ()
    own = (code for code in codes if code.co_filename == path)
    uses = [(code.co_name, bytecode.uses(code)) for code in own if names & bytecode.names(code)]
    found: set[str] = set()
    for _, ours in uses:
        called = (theirs.changed for name, theirs in uses if name in ours.read)
        found |= ours.read & ours.changed.union(*called)
    return found & names
