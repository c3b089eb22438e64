"""Columns that are written in folders' names, as Hive does: `label=cat/`."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any
from urllib.parse import unquote

from feedline.storage.names import is_pipe, location

_NULL = "__HIVE_DEFAULT_PARTITION__"
_BOOLS = {"true": True, "false": False, "True": True, "False": False}


def partition_values(
    files: Sequence[tuple[str, str]], wanted: Collection[str] | None
) -> list[dict[str, Any]]:
    """Each file's, from its path and the name by which it was found. A column has one type.

    A folder that is spelt out in that name may be anything, such as `lr=0.1`. So it counts only if
    it is `wanted`, or if it differs between the files.
    """
    texts = [_pairs(location(path).rpartition("/")[0]) for path, _ in files]
    spelt = {name: _pairs(location(name)) for name in {name for _, name in files}}
    values: list[dict[str, Any]] = [{} for _ in files]
    for column in dict.fromkeys(column for pairs in texts for column in pairs):
        found = [pairs.get(column, _NULL) for pairs in texts]
        if wanted is None:
            is_given = all(spelt[name].get(column) == found[0] for _, name in files)
            if is_given and len(set(found)) == 1:
                continue
        elif column not in wanted:
            continue
        typed = _typed(set(found) - {_NULL})
        for each, text in zip(values, found, strict=True):
            each[column] = typed.get(text)
    return values


def _pairs(folder: str) -> dict[str, str]:
    parts = (name.partition("=") for name in folder.split("/") if not is_pipe(folder))
    return {unquote(column): unquote(text) for column, mark, text in parts if column and mark}


def _typed(texts: set[str]) -> dict[str, Any]:
    readers: tuple[Callable[[str], Any], ...] = (_whole, _real, _BOOLS.__getitem__)
    for read in readers:
        with contextlib.suppress(ValueError, KeyError):
            return {text: read(text) for text in texts}
    return {text: text for text in texts}


def _whole(text: str) -> int:
    """Only as Python would write it, so that names such as `007` stay as they are."""
    if str(number := int(text)) != text or not -(2**63) <= number < 2**63:
        raise ValueError
    return number


def _real(text: str) -> float:
    if not abs(number := float(text)) < 2**53 or text not in (repr(number), f"{number:.0f}"):
        raise ValueError
    return number
