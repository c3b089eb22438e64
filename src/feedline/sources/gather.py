"""Many equally long windows of files' items, with as little work for each as can be."""

import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.buffers import Array
from feedline.formats.items import DType
from feedline.sources.contents import Contents, read_contents
from feedline.sources.recent import Recent
from feedline.storage import disk
from feedline.storage.files import changed_error, is_remote, stat

_WORTH_MAPPING = 32  # Windows of one file in one block.

_mapped: Recent[mmap.mmap] = Recent(16)  # Each holds a descriptor.


class Run(NamedTuple):
    """A file's items."""

    contents: Contents
    stored: DType
    offset: int
    items: int


def gather(wanted: Sequence[tuple[Run, Array, Array]], out: Array, copy_remote: bool) -> None:
    """For each (run, rows, starts), put the windows at those starts in those rows of `out`."""
    ranged = []
    for run, rows, starts in wanted:
        length, size = min(out.shape[1], run.items), run.stored.itemsize
        firsts = starts.tolist()
        low, high = min(firsts), max(firsts) + length
        if len(firsts) > 1 and high - low <= 2 * length * len(firsts):
            ranges = [(run.offset + low * size, (high - low) * size)]
            ranged.append((run, rows, length, starts - low, ranges))
        elif len(firsts) >= _WORTH_MAPPING and (whole := _whole(run)) is not None:
            out[rows, :length] = _windows(whole, length)[starts]
        else:
            ranges = [(run.offset + first * size, length * size) for first in firsts]
            ranged.append((run, rows, length, None, ranges))
    found = read_contents([(run.contents, ranges) for run, *_, ranges in ranged], copy_remote)
    for (run, rows, length, within, _), chunks in zip(ranged, found, strict=True):
        items = np.frombuffer(b"".join(chunks), run.stored)
        out[rows, :length] = (
            items.reshape(-1, length) if within is None else _windows(items, length)[within]
        )


def _windows(items: Array, length: int) -> Array:
    shape = (len(items) - length + 1, length)
    return np.ndarray(shape, items.dtype, items, strides=items.strides * 2)


def _whole(run: Run) -> Array | None:
    """A plain file on disk as an array, or None if it cannot be mapped."""
    file = run.contents.file
    if run.contents.compression or is_remote(file.path):
        return None
    if stat(file.path) != file:  # To read past the end of a file that has shrunk is fatal.
        raise changed_error(file.path)
    if (memory := _mapped.get(file)) is None:
        try:
            with open(file.path, "rb") as opened:
                if disk.described(file.path, os.fstat(opened.fileno())) != file:
                    raise changed_error(file.path)
                memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
            memory.madvise(mmap.MADV_RANDOM)  # Or each window would read far around itself.
        except OSError:
            return None
        _mapped.put(file, memory)
    return np.frombuffer(memory, run.stored, run.items, run.offset)
