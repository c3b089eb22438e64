"""Which type a CSV's column has. It is a number only if no cell would lose anything by that."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from feedline.core.errors import FeedlineError

# What pandas, R, databases and spreadsheets write for no value. In a column of text they are text.
_MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "None", "\\N"]
)
_TRUTH = {"true": True, "false": False}
# A zero in front makes a name, as 007 is, and a plus before many digits a telephone number.
_WHOLE = r"-?(?:0|[1-9]\d{0,18})|\+(?:0|[1-9]\d{0,5})"


def _number(point: str, groups: str = "") -> str:
    whole = rf"0|[1-9]\d*|[1-9]\d{{0,2}}(?:{groups}\d{{3}})+" if groups else r"0|[1-9]\d*"
    fraction = rf"(?:{whole})(?:{point}\d*(?:e[-+]?\d{{1,3}})?|e[-+]?\d{{1,2}})|{point}\d+"
    return rf"[-+]?(?:{fraction}|inf(?:inity)?)|{_grouped(groups) if groups else _WHOLE}"


def _grouped(groups: str) -> str:
    return rf"{_WHOLE}|-?[1-9]\d{{0,2}}(?:{groups}\d{{3}}){{1,5}}"


def _plain(cell: str, point: str) -> str:
    return cell.replace(",", "") if point == "." else cell.replace(".", "").replace(",", ".")


def _or_nan(convert: Callable[[str], Any]) -> Callable[[str], float]:
    return lambda cell: math.nan if cell.strip() in _MISSING else float(convert(cell))


def _truth(cell: str) -> bool:
    return _TRUTH[cell.strip().lower()]


# The ways to read a cell. A mark at the end is the decimal one, and the other then groups digits.
_PATTERNS = {
    "bool": "true|false",
    "int": _WHOLE,
    "float": _number(r"\."),
    "int.": _grouped(","),
    "int,": _grouped(r"\."),
    "float.": _number(r"\.", ","),
    "float,": _number(",", r"\."),
}
_FITS = {name: re.compile(each, re.I | re.A).fullmatch for name, each in _PATTERNS.items()}
_CONVERT: dict[str, Callable[[str], Any]] = {
    "bool": _truth,
    "int": int,
    "float": float,
    "int.": lambda cell: int(_plain(cell, ".")),
    "int,": lambda cell: int(_plain(cell, ",")),
    "float.": lambda cell: float(_plain(cell, ".")),
    "float,": lambda cell: float(_plain(cell, ",")),
}
_CONVERT |= {f"{name}?": _or_nan(convert) for name, convert in _CONVERT.items()}


class Evidence(msgspec.Struct, array_like=True):
    """What a column's cells have shown."""

    fits: set[str] = msgspec.field(default_factory=lambda: set(_PATTERNS))
    has_values: bool = False
    has_gaps: bool = False
    largest: int = 0  # Of its long whole numbers.
    marked: str = ""  # Where a point or a comma first came, for messages.

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if not self.fits:
            return
        values = set(map(str.strip, set(cells)))
        self.has_gaps |= not values.isdisjoint(_MISSING)
        if not (values := values - _MISSING):
            return
        self.has_values = True
        if all(map(_FITS["int"], values)):  # The other numbers take in these.
            self.fits.discard("bool")
        else:
            fits = {name for name in self.fits - {"float."} if all(map(_FITS[name], values))}
            if "float." in self.fits and ("float" in fits or all(map(_FITS["float."], values))):
                fits.add("float.")
            self.fits = fits
            if fits and not self.marked:
                marked = (n for n, cell in enumerate(cells) if "," in cell or "." in cell)
                self.marked = next((f"{cells[n]!r} on line {lines[n]:,}" for n in marked), "")
        if self.fits:
            long = (each for each in values if len(each) > 15 and each.lstrip("-").isdecimal())
            self.largest = max([self.largest, *(abs(int(each)) for each in long)])
            if self.largest >= 2**63:
                self.fits, self.largest = set(), 0

    @property
    def is_numbers(self) -> bool:
        return self.has_values and bool(self.fits)


def is_number(cell: str) -> bool:
    return any(fits(cell) for fits in _FITS.values())


def reading(
    column: str, found: Iterable[tuple[str, Evidence]], decimal: str | None, has_semicolons: bool
) -> str:
    """The one way to read a column, from each file's path and evidence."""
    paths, every = zip(*found, strict=True)
    fits = set.intersection(*(each.fits for each in every))
    gaps = "?" * any(each.has_gaps for each in every)
    is_inexact = max(each.largest for each in every) > 2**53 and (gaps or "int" not in fits)
    if not fits or not any(each.has_values for each in every) or is_inexact:
        return "str"
    if decimal:
        order = ["bool", "int", f"int{decimal}", f"float{decimal}", "float"]
    elif has_semicolons and "float," in fits:  # As spreadsheets save where commas are decimal.
        order = ["int"] if "float." in fits else ["int,", "float,"]
    else:
        order = ["bool", "int", "float"]
    if chosen := next((name for name in order if name in fits), None):
        return chosen + gaps
    where = next(
        f"{each.marked} of {p}" for p, each in zip(paths, every, strict=True) if each.marked
    )
    raise FeedlineError(
        f"The column {column!r} has values such as {where}, whose marks may be decimal, group "
        f"digits, or part a list. Pass decimal='.' or decimal=',', whichever comes before a "
        f"fraction; or types={{{column!r}: str}} to keep the text."
    )


def stated(kind: type, decimal: str | None) -> str:
    """The reading for a type that the user has named."""
    return {int: f"int{decimal or ''}", float: f"float{decimal or ''}?"}.get(kind, kind.__name__)


def converted(cells: Iterable[str], how: str) -> list[Any]:
    """Raises ValueError or KeyError for a cell that a stated type does not fit."""
    return list(cells if how == "str" else map(_CONVERT[how], cells))
