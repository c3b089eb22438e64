"""Small samples that are only to be stacked stay in their columns, and flows pass on their rows.

To make a dict of each, and then take those apart again, would cost more than reading them.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.nested import Columns
from feedline.execution.block_bytes import size_of
from feedline.pipeline.request import Block

_SAMPLE_BYTES, _ROUND_BYTES = 8 << 10, 32 << 20  # Beyond these, the copy costs more than it saves.


@dataclass(eq=False)
class _Round:
    columns: Columns


class Row(msgspec.Struct, gc=False):
    round: _Round
    number: int


def rows_of(blocks: Sequence[Block]) -> list[Row] | None:
    """None unless the blocks are small, sound and alike."""
    count, columns = sum(block.size for block in blocks), [b.columns for b in blocks if b.size]
    if not count or any(block.faults for block in blocks):
        return None
    if sum(map(size_of, columns)) > min(count * _SAMPLE_BYTES, _ROUND_BYTES):
        return None
    if not isinstance(joined := _joined(columns), dict):
        return None
    return list(map(Row, itertools.repeat(_Round(joined)), range(count)))


def gathered(samples: list[Any]) -> Columns:
    """A step's samples, of which any may be a `Row`."""
    if Row not in (kinds := set(map(type, samples))):
        return samples
    if kinds == {Row}:
        runs = itertools.groupby(samples, operator.attrgetter("round"))
        pieces = [_taken(each.columns, [row.number for row in rows]) for each, rows in runs]
        if (joined := _joined(pieces)) is not None:
            return joined
    return [
        nested.rows(_taken(each.round.columns, [each.number]), 1)[0] if type(each) is Row else each
        for each in samples
    ]


def _taken(columns: Any, rows: list[int]) -> Columns:
    if isinstance(columns, dict):
        return {name: _taken(column, rows) for name, column in columns.items()}
    return [columns[row] for row in rows] if isinstance(columns, list) else columns.take(rows, 0)


def _joined(pieces: list[Any]) -> "Columns | None":
    """End to end, if that changes no sample."""
    if (kinds := set(map(type, pieces))) == {list}:
        return list(itertools.chain.from_iterable(pieces))
    if kinds == {np.ndarray} and len({(piece.dtype, piece.shape[1:]) for piece in pieces}) == 1:
        return np.concatenate(pieces) if pieces[0].dtype.kind in nested.NUMERIC_KINDS else None
    if not (nested.are_alike_dicts(pieces) and pieces[0]):
        return None
    fields: Any = {name: _joined([piece[name] for piece in pieces]) for name in pieces[0]}
    return None if any(column is None for column in fields.values()) else fields
