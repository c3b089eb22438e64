"""Tells files of tokens from others, and finds what `fl.tokens` needs to read them."""

from typing import Any

import numpy as np

from feedline.formats import items, megatron, npy
from feedline.sources.tokens import index_beside
from feedline.storage.compression import with_compressed
from feedline.storage.files import is_pipe, shown
from feedline.storage.listing.folders import has_suffix

# What ends a document for GPT-2, Llama 3, Qwen, and tiktoken's cl100k and o200k.
_ENDS = (50256, 128001, 151643, 100257, 199999)
_LARGEST = {"uint32": 2**20, "uint16": 0xFF00}  # Other data soon has larger numbers.


def guessed(head: bytes, path: str) -> dict[str, Any] | None:
    """The arguments that a file needs, or None if its first bytes do not look like tokens."""
    if is_pipe(path):
        return None
    if head.startswith(megatron.MAGIC) or index_beside(path, may_be_flat=True):
        return {}
    if (header := npy.read_header(head, shown(path))) or items.is_llmc(head):
        if header and (header.dtype.kind not in "iu" or len(header.shape) != 1):
            return None
        found = items.read_items(head, shown(path), None)
        end = _end(_values(head[found.offset :], found.stored))
        return end if end or not header else None
    is_binary = head.count(0) > 1
    for dtype, largest in _LARGEST.items():
        if is_binary and has_suffix(shown(path).rpartition("/")[2], with_compressed(".bin")):
            values = _values(head, np.dtype(dtype))
            if 0 < values.max(initial=0) < largest:
                return {"dtype": dtype, **_end(values)}
    return None


def _values(data: bytes, dtype: items.DType) -> Any:
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def _end(values: Any) -> dict[str, int]:
    """Such a token is among the last of its vocabulary. In a larger one, it is a word."""
    largest = int(values.max(initial=0))
    return next(({"eos": e} for e in _ENDS if e <= largest < e + 64 and e in values), {})
