"""Which type a CSV's column has. It is a number only if no cell would lose anything by that."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from feedline.core.errors import FeedlineError

# What pandas, R, databases and spreadsheets write for no value. In a column of text they are text.
_MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "None", "\\N"]
)
_MISSING |= {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_CURRENCIES = "$€£¥₹"
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\xa0": None, "\u202f": None, "\u2009": None})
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


def _undressing(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(cell: str) -> Any:
        text = cell.strip()
        sign = -1 if text.endswith("-") or text[:1] + text[-1:] == "()" else 1
        text = re.sub(f"[{_CURRENCIES}]", "", text.strip("()").removesuffix("-")).strip()
        is_share = text.endswith("%") and isinstance(convert("1"), float)
        return sign * (convert(text[:-1].strip() + "e-2") if is_share else convert(text))

    return number


def _typed(cell: str) -> str:
    """With plain digits and signs, and without the fixed spaces that group digits."""
    wide = (unicodedata.normalize("NFKC", c) if "\uff01" <= c <= "\uff5e" else c for c in cell)
    return "".join(wide).translate(_TYPOGRAPHY).strip()


def _from_scan(cell: str) -> str:
    """A scan reads each byte as a character. What is long is no number in any case."""
    if cell.isascii() or len(cell) > 200:
        return cell.strip()
    return _typed(cell.encode("latin-1").decode(errors="replace"))


def _truth(cell: str) -> bool:
    return _TRUTH[cell.strip().lower()]


_ANY = "|".join([_number(r"\.", ","), _number(",", r"\.")])
# The ways to read a cell. A mark at the end is the decimal one, and the other then groups digits.
_PATTERNS = {
    "bool": "true|false",
    "int": _WHOLE,
    "float": _number(r"\."),
    "int.": _grouped(","),
    "int,": _grouped(r"\."),
    "float.": _number(r"\.", ","),
    "float,": _number(",", r"\."),
    # As accounts show them. Only a stated type reads these.
    "dressed": rf"(?:[-+]?[{_CURRENCIES}] ?(?:{_ANY})|(?:{_ANY})(?: ?[{_CURRENCIES}%]|-)?)"
    rf"|\([{_CURRENCIES}]?(?:{_ANY})\)",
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
_CONVERT |= {f"${name}": _undressing(each) for name, each in _CONVERT.items() if name != "bool"}
_CONVERT |= {f"{name}?": _or_nan(convert) for name, convert in _CONVERT.items()}


class Evidence(msgspec.Struct, array_like=True):
    """What a column's cells have shown."""

    fits: set[str] = msgspec.field(default_factory=lambda: set(_PATTERNS))
    has_values: bool = False
    has_gaps: bool = False
    largest: int = 0  # Of its long whole numbers.
    marked: str = ""  # Its first value that is no plain number, or else has a point, for messages.
    is_odd: bool = False  # Whether that is no plain number.

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if not self.fits:
            return
        values = set(map(str.strip if "".join(cells).isascii() else _from_scan, set(cells)))
        self.has_gaps |= not values.isdisjoint(_MISSING)
        if not (values := values - _MISSING):
            return
        self.has_values = True
        if all(map(_FITS["int"], values)):  # The other numbers take in these.
            self.fits.discard("bool")
        else:
            # Plain numbers fit the two that take in the most, and need no second look.
            odd = [*itertools.filterfalse(_FITS["float"], values)]
            self.fits = {
                name
                for name in self.fits
                if all(map(_FITS[name], odd if name in ("float", "float.", "dressed") else values))
            }
            if self.fits and (example := odd or [each for each in values if "." in each]):
                if not self.marked or (odd and not self.is_odd):
                    wanted = set(example)
                    row = next(n for n, cell in enumerate(cells) if _from_scan(cell) in wanted)
                    self.marked = f"{_from_scan(cells[row])!r} on line {lines[row]:,}"
                self.is_odd |= bool(odd)
        if self.fits:
            long = (each for each in values if len(each) > 15 and each.lstrip("-").isdecimal())
            self.largest = max([self.largest, *(abs(int(each)) for each in long)])
            if self.largest >= 2**63:
                self.fits, self.largest = set(), 0

    @property
    def is_numbers(self) -> bool:
        return self.has_values and bool(self.fits)


class AmbiguousError(FeedlineError):
    def __init__(self, column: str, example: str, cause: str) -> None:
        super().__init__(
            f"The column {column!r} has values such as {example}, {cause}; or "
            f"types={{{column!r}: str}} to keep the text."
        )
        self.column = column


def is_number(cell: str) -> bool:
    return any(fits(_from_scan(cell)) for fits in _FITS.values())


def is_missing(cell: str) -> bool:
    return cell.strip() in _MISSING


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
    path, worst = max(
        zip(paths, every, strict=True), key=lambda f: (f[1].is_odd, bool(f[1].marked))
    )
    if fits != {"dressed"}:
        cause = (
            "whose marks may be decimal, group digits, or separate a list. Pass decimal='.' or "
            "decimal=',', whichever comes before a fraction"
        )
    else:
        cause = f"which may be amounts. Pass types={{{column!r}: float}} to read them as numbers"
    raise AmbiguousError(column, f"{worst.marked} of {path}", cause)


def stated(kind: type, decimal: str | None) -> str:
    """The reading for a type that the user has named."""
    return {int: f"$int{decimal or ''}", float: f"$float{decimal or ''}?"}.get(kind, kind.__name__)


def converted(cells: Sequence[str], how: str) -> list[Any]:
    """Raises ValueError or KeyError for a cell that a stated type does not fit."""
    if how == "str":
        return list(cells)
    try:
        return list(map(_CONVERT[how], cells))
    except (ValueError, KeyError):
        return list(map(_CONVERT[how], map(_typed, cells)))
