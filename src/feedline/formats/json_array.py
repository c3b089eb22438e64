"""Cuts a file that is one JSON array into its items, a block at a time and without parsing them."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.formats.refusals import cut_short, too_large

_BLOCK = 1 << 18
_QUOTE, _COMMA, _OPEN, _CLOSE = range(1, 5)
_KINDS = {'"': _QUOTE, ",": _COMMA, "[": _OPEN, "{": _OPEN, "]": _CLOSE, "}": _CLOSE}
_TO_KINDS = bytes(_KINDS.get(chr(code), 0) for code in range(256))


def items(file: BinaryIO, path: str) -> Iterator[tuple[int, bytes]]:
    """Each one's offset and its bytes, which are all that lies between two commas."""
    start, limit = -1, RECORD.value  # Where the present item starts, once the array has.
    pieces: list[bytes] = []
    count = 0
    for offset, block, cuts, is_last in _blocks(file, path):
        for cut in cuts:
            item = block[max(0, start - offset) : cut - offset]
            if pieces:
                item, pieces = b"".join([*pieces, item]), []
            # Only the last can be blank in sound JSON, and people leave a comma before that.
            if start >= 0 and (item.strip() or not (is_last and cut == cuts[-1])):
                if len(item) > limit:
                    raise too_large(path, f"item {count:,}", len(item))
                yield start, item
                count += 1
            start = cut + 1
        if start >= 0 and not is_last:
            pieces.append(block[max(0, start - offset) :])
            if offset + len(block) - start > limit:
                raise too_large(path, f"item {count:,}", None)


def _blocks(file: BinaryIO, path: str) -> Iterator[tuple[int, bytes, list[int], bool]]:
    """Each with its offset, those of the array's own brackets and commas, and whether it ends."""
    offset = depth = quotes = 0
    escape = b""  # A backslash that ended the block before.
    while block := file.read(_BLOCK):
        plain = (escape + block).replace(b"\\\\", b"..").replace(b'\\"', b"..")[len(escape) :]
        escape = b"\\" * plain.endswith(b"\\")
        kinds = np.frombuffer(plain.translate(_TO_KINDS), np.uint8)
        kinds = kinds[places := np.flatnonzero(kinds != 0)]
        is_quote = kinds == _QUOTE
        is_outside = ~is_quote & ((is_quote.cumsum() + quotes) & 1 == 0)
        quotes += int(is_quote.sum())
        kinds, places = kinds[is_outside], places[is_outside]
        steps: Array = (kinds == _OPEN).astype(np.int64) - (kinds == _CLOSE)
        depths = depth + steps.cumsum()
        depth += int(steps.sum())
        cuts = places[((depths == 1) & (kinds != _CLOSE)) | (depths == 0)]
        if len(ends := places[depths == 0]):
            end = int(ends[0])
            _refuse_more(block[end + 1 :], file, path, offset + end)
            yield offset, block, (offset + cuts[cuts <= end]).tolist(), True
            return
        yield offset, block, (offset + cuts).tolist(), False
        offset += len(block)
    raise cut_short(path, offset, "within its JSON array, or a quote or a bracket is not closed")


def _refuse_more(rest: bytes, file: BinaryIO, path: str, end: int) -> None:
    while not rest.strip():
        if not (rest := file.read(_BLOCK)):
            return
    raise FeedlineError(
        f"In {path}, the JSON array ends at byte {end:,}, but {rest.strip()[:20]!r} follows. If "
        "files were joined, keep them apart, or convert them with `jq -c '.[]'`. Otherwise look "
        "for a stray quote or bracket before that byte."
    )
