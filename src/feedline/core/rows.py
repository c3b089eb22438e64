"""A sequence of samples that stay in their columns until one of them is looked at.

To make a dict of each small sample, and take those apart again for a batch, would cost more than
reading them.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.core import nested
from feedline.core.nested import Columns

Piece = tuple[Columns, int]  # With its number of rows.


class Rows:
    """It is sliced, added and iterated as a list of its samples would be."""

    def __init__(self, *pieces: Piece) -> None:
        self._pieces, self._count = pieces, sum(count for _, count in pieces)

    @property
    def columns(self) -> Columns:
        return self._pieces[0][0] if len(self._pieces) == 1 else joined(self._pieces)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return iter(_listed(self._pieces))

    def __getitem__(self, rows: Any) -> Any:
        if not isinstance(rows, slice):
            return list(self)[rows]
        if (kept := range(self._count)[rows]) == range(self._count):
            return self
        return Rows((nested.copied(self.columns, rows, np.empty), len(kept))) if kept else []

    def __add__(self, other: "Items") -> "Items":
        if isinstance(other, Rows):
            return Rows(*self._pieces, *other._pieces)
        return [*self, *other] if other else self

    def __radd__(self, other: list[Any]) -> "Items":
        return [*other, *self] if other else self


Items = list[Any] | Rows


def taken(columns: Columns, rows: Sequence[int]) -> Columns:
    """Of what `joined` gives. The result's arrays are its own."""
    if isinstance(columns, dict):
        return {name: taken(column, rows) for name, column in columns.items()}
    if isinstance(columns, np.ndarray):
        return columns.take(rows, 0)
    return [columns[row] for row in rows]


def joined(pieces: Sequence[Piece]) -> Columns:
    """End to end. Where the pieces differ in form, a column becomes a list."""
    each: list[Any] = [columns for columns, count in pieces if count]
    if nested.are_alike_dicts(each):
        return {name: joined([(c[name], n) for c, n in pieces if n]) for name in each[0]}
    forms = {(c.dtype, c.shape[1:]) if type(c) is np.ndarray else None for c in each}
    if len(forms) == 1 and None not in forms and each[0].dtype.kind in nested.NUMERIC_KINDS:
        return np.concatenate(each)
    return _listed(pieces)


def _listed(pieces: Sequence[Piece]) -> list[Any]:
    return list(itertools.chain.from_iterable(itertools.starmap(nested.rows, pieces)))
