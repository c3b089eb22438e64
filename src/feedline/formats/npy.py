"""The header of a NumPy `.npy` file, which says what type the items after it have."""

import ast
import math
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import FeedlineError

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 10_000  # NumPy's own limit.


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    size: int  # In bytes, so where the items start.

    @property
    def items(self) -> int:
        return math.prod(self.shape)


def read_header(head: bytes, name: str) -> Header | None:
    """From a file's first MAX_HEADER_BYTES. None if it is another kind of file."""
    if not head.startswith(MAGIC):
        return None
    start = 10 if head[6:7] == b"\1" else 12  # Later versions have a wider length.
    end = start + int.from_bytes(head[8:start], "little")
    try:
        if end > len(head):
            raise ValueError
        fields = ast.literal_eval(head[start:end].decode("latin-1").strip())
        shape = tuple(map(int, fields["shape"]))
        return Header(np.dtype(fields["descr"]), shape, bool(fields["fortran_order"]), end)
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise FeedlineError(
            f"{name} starts as a .npy file does, but its header is damaged: {head[:80]!r}. Copy "
            "or write it again."
        ) from None
