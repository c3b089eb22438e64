"""Files that are one long run of numbers: text, raw tokens, or a `.npy` array."""

import io
import logging
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.nested import NUMERIC_KINDS
from feedline.formats import npy
from feedline.formats.refusals import wrong_kind
from feedline.storage.compression import SUFFIXES, DamagedError, detect, unpacked

DType = np.dtype[Any]

TRIAL_BYTES = 160 * 1024  # More than a block of zstd.
_PACKED_SUFFIXES = (*SUFFIXES, ".tgz")
_ARCHIVE_SUFFIXES = (".npz", ".zip", ".pt", ".pth")

log = logging.getLogger("feedline")


class Items(NamedTuple):
    stored: DType
    offset: int
    stated: int | None  # How many a header says that there are.

    @property
    def native(self) -> DType:
        return self.stored.newbyteorder("=")

    def total(self, size: int, name: str) -> int:
        """How many there are in a file of `size` bytes."""
        found, spare = divmod(size - self.offset, self.stored.itemsize)
        if self.stated is not None and (found, spare) != (self.stated, 0):
            raise FeedlineError(
                f"The header of {name} says that {self.stated:,} items follow, but "
                f"{size - self.offset:,} bytes of {self.native} do. Copy it again; or if several "
                "arrays were saved into it, save each to a file of its own."
            )
        if spare:
            raise FeedlineError(
                f"{name} has {size:,} bytes, which is no whole number of {self.native} items. "
                "Check dtype=, or copy the file again."
            )
        return found


def may_be_compressed(head: bytes) -> str | None:
    return detect(head[:512], ("gzip", "zstd", "bzip2", "xz"))


def compression(head: bytes, name: str) -> str | None:
    """By a file's first TRIAL_BYTES, since raw numbers may start as any magic number does."""
    kind = may_be_compressed(head)
    if kind not in ("gzip", "zstd") or name.lower().endswith(_PACKED_SUFFIXES):
        return kind
    try:
        unpacked(io.BytesIO(head), kind, name).read(4096)
    except DamagedError:
        log.warning("%s starts like %s but does not unpack, so it is read as it is.", name, kind)
        return None
    return kind


def read_items(head: bytes, name: str, dtype: DType | None) -> Items:
    """From the start of the unpacked contents. Without `dtype`, a file with no header is bytes."""
    if header := npy.read_header(head, name):
        return _stated(header, name, dtype)
    is_archive = head.startswith(b"PK\x03\x04") and name.lower().endswith(_ARCHIVE_SUFFIXES)
    if is_archive or head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise wrong_kind(name, "text, tokens or a .npy array", head, "")
    if dtype is None and head and name.lower().endswith(".npy"):
        raise FeedlineError(
            f"{name} has no .npy header, as when np.memmap or tofile wrote it. Pass its type, as "
            "in dtype='uint16'."
        )
    return Items(np.dtype(np.uint8) if dtype is None else dtype, 0, None)


def _stated(header: npy.Header, name: str, dtype: DType | None) -> Items:
    items = Items(header.dtype, header.size, header.items)
    if header.dtype.kind not in NUMERIC_KINDS:
        raise FeedlineError(
            f"{name} holds {header.dtype}, not numbers. Save one flat array of them, as in "
            "np.save(path, np.concatenate(documents))."
        )
    if header.fortran_order and sum(side > 1 for side in header.shape) > 1:
        raise FeedlineError(
            f"{name} is in Fortran order, so a row's items do not lie together. Save "
            "np.ascontiguousarray(array)."
        )
    if dtype is not None and dtype.newbyteorder("=") != items.native:
        raise FeedlineError(
            f"{name} holds {items.native}, but dtype='{dtype}' was passed. Leave dtype out, since "
            "a .npy file states its own; convert with map."
        )
    return items
