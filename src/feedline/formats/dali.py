"""The index of a TFRecord file that DALI and the `tfrecord` package write: `OFFSET SIZE` lines."""

import io
import posixpath

import numpy as np

from feedline.core.buffers import Array

_SUFFIXES = (".idx", ".index")
_FRAME_BYTES = 16  # What an empty record takes.


def index_names(path: str) -> list[str]:
    """Where people put the index of this file. Each place in the list is one convention."""
    stem, extension = posixpath.splitext(path)
    # In `a.tfrecord-00001-of-00002` the part after the dot is what tells the files apart.
    if not extension[1:].isalpha() or extension in _SUFFIXES:
        stem = path
    return [start + suffix for start in (path, stem) for suffix in _SUFFIXES]


def read_bounds(text: bytes, file_size: int) -> Array | None:
    """Where each record starts and the last ends; or None unless they cover the file exactly."""
    if not text.strip():
        return None
    try:
        offsets, sizes = np.loadtxt(io.BytesIO(text), "<i8", ndmin=2, unpack=True)
    except (ValueError, OverflowError):
        return None
    bounds = np.concatenate([[0], np.cumsum(sizes)]).astype("<i8")
    fits = bounds[-1] == file_size and sizes.min() >= _FRAME_BYTES
    return bounds if fits and np.array_equal(offsets, bounds[:-1]) else None
