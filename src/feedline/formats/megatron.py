"""Megatron's `.idx`, which says where the documents lie in the `.bin` beside it.

Little-endian: a header, each sequence's length (int32) and offset (int64), and the number of the
sequence with which each document starts and the last ends (int64). A byte for each sequence may
follow. A document is one sequence, unless it was split into sentences.
"""

import struct
from typing import BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.formats.items import DType
from feedline.formats.refusals import wrong_kind

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # With a version, a type, and the two arrays' lengths.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def read_index(file: BinaryIO, size: int, name: str) -> tuple[DType, Array]:
    """The tokens' type, and the token with which each document starts and the last ends."""
    head = file.read(_HEADER.size)
    if len(head) < _HEADER.size or not head.startswith(MAGIC):
        fix = "Copy it again, or move it away to read the .bin as a flat file."
        raise wrong_kind(name, "an index of Megatron", head + file.read(512), fix)
    _, version, code, sequences, marks = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise _refusal(name, f"has the version {version} and the type {code}, not those of tokens")
    if size - _HEADER.size - 8 * marks not in (12 * sequences, 13 * sequences):
        raise _refusal(name, f"has {size:,} bytes, which do not fit its {sequences:,} sequences")
    dtype, bounds = np.dtype(_TYPES[code]), np.zeros(sequences + 1, np.int64)
    lengths = np.frombuffer(file.read(4 * sequences), "<i4")
    np.cumsum(lengths, out=bounds[1:])
    is_in_order = np.array_equal(
        np.frombuffer(file.read(8 * sequences), "<i8"), bounds[:-1] * dtype.itemsize
    )
    if not is_in_order or lengths.min(initial=0) < 0:
        raise _refusal(name, "has sequences that do not lie end to end")
    firsts = np.frombuffer(file.read(8 * marks), "<i8")
    if (np.diff(firsts, prepend=0, append=sequences) < 0).any():
        raise _refusal(name, "has documents that are out of order")
    # Where the writer ended no document, each sequence is one.
    rest = bounds[firsts[-1] if marks else 0 :]
    return dtype, np.concatenate([[0], bounds[firsts], rest])


def _refusal(name: str, finding: str) -> FeedlineError:
    return FeedlineError(f"Megatron's index {name} {finding}. Copy it or write it again.")
