"""Brace patterns, which are counted before they are expanded."""

import re

from braceexpand import braceexpand

from feedline.core.errors import FeedlineError
from feedline.core.limits import NAMES, NESTING
from feedline.storage.names import shown, too_many_error

# Ranges, as braceexpand reads them.
_NUMBERS = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\n?\}")
_LETTERS = re.compile(r"\{[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?\n?\}")
_SIGN = re.compile("[{,}]")


def expand(pattern: str) -> list[str]:
    try:
        if count(pattern) > NAMES.value:
            raise too_many_error(f"The pattern {shown(pattern)[:300]}")
        return list(braceexpand(pattern, escape=False))
    except (ValueError, RecursionError) as error:
        if isinstance(error, FeedlineError):
            raise
        raise FeedlineError(
            f"The braces in {shown(pattern)[:300]} do not pair up, or cannot be expanded. Write a "
            "range as in train-{000..127}.tar."
        ) from None


def count(pattern: str) -> int:
    """How many names it stands for, if that is within the limit, or else some number past it."""
    too_many, deepest = NAMES.value + 1, NESTING.value
    # For each open brace: where it is, the names before its last comma, and those before itself.
    opened: list[tuple[int, int, int]] = []
    names = 1
    for sign in _SIGN.finditer(pattern):
        if sign[0] == "{":
            opened.append((sign.start(), 0, names))
            names = 1
            if len(opened) > deepest:
                raise FeedlineError(
                    f"The braces in {shown(pattern)[:300]} nest {NESTING.refusal()}"
                )
        elif opened:
            start, earlier, outside = opened.pop()
            if sign[0] == ",":
                opened.append((start, earlier + names, outside))
                names = 1
            else:
                inside = _range_length(pattern, start) or earlier + names
                names = min(outside * inside, too_many)
        elif sign[0] == "}":
            raise ValueError
    if opened:
        raise ValueError
    return names


def _range_length(pattern: str, start: int) -> int | None:
    if match := _NUMBERS.match(pattern, start):
        return abs(int(match[2]) - int(match[1])) // (int(match[3] or 1) or 1) + 1
    if match := _LETTERS.match(pattern, start):
        return len(list(braceexpand(match[0])))
    return None
