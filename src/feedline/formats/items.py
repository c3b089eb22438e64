"""Files that are one long run of numbers: text, raw tokens, a `.npy` array or llm.c's shard."""

import io
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import FeedlineError
from feedline.core.nested import NUMERIC_KINDS
from feedline.formats import npy
from feedline.formats.refusals import wrong_kind
from feedline.storage.compression import SUFFIXES, DamagedError, detect, unpacked

DType = np.dtype[Any]

TRIAL_BYTES = 160 * 1024  # More than a block of zstd.
_NEVER_RAW_SUFFIXES = (*SUFFIXES, ".tgz", ".txt", ".text")
# What follows the magic number, as gzip and zstd write it.
_SOUND_START = re.compile(
    rb"\x1f\x8b.{6}[\0\2\4][\0-\x13\xff]"
    rb"|\x28\xb5\x2f\xfd[\x00\x04\x20\x24\x40\x44\x60\x64\x80\x84\xa0\xa4\xc0\xc4\xe0\xe4]",
    re.DOTALL,
)
_ARCHIVE_SUFFIXES = (".npz", ".zip", ".pt", ".pth")

# llm.c's header is 256 int32: a magic number, a version, the count of tokens, and zeros.
_LLMC_BYTES = 1024
_LLMC_START = struct.Struct("<IIi")
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # GPT-2's, and Llama 3's.
_LLMC_MAGICS = (20240520, 20240801, 20240522)  # The last is of its files for evaluation.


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
                f"{max(0, size - self.offset):,} bytes of {self.native} do. Copy it again; or if "
                "several arrays were saved into it, save each to a file of its own."
            )
        if spare:
            raise FeedlineError(
                f"{name} has {size:,} bytes, which is not a whole number of {self.native} items. "
                "Check dtype=, or copy the file again."
            )
        return found


def may_be_compressed(head: bytes) -> str | None:
    return detect(head[:512], ("gzip", "zstd", "bzip2", "xz"))


def compression(head: bytes, name: str) -> str | None:
    """By a file's first TRIAL_BYTES, since raw numbers may start as any magic number does."""
    kind = may_be_compressed(head)
    is_sure = name.lower().endswith(_NEVER_RAW_SUFFIXES) or _SOUND_START.match(head)
    if is_sure or kind not in ("gzip", "zstd"):
        return kind
    try:
        unpacked(io.BytesIO(head), kind, name).read(4096)
    except DamagedError:
        return None
    return kind


def read_items(head: bytes, name: str, dtype: DType | None) -> Items:
    """From the start of the unpacked contents. Without `dtype`, a file with no header is bytes."""
    if header := npy.read_header(head, name):
        return _agreed(_of_npy(header, name), name, dtype)
    if is_llmc(head):
        return _agreed(_of_llmc(head, name), name, dtype)
    is_archive = head.startswith(b"PK\x03\x04") and name.lower().endswith(_ARCHIVE_SUFFIXES)
    if is_archive or head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise wrong_kind(name, "text, tokens or a .npy array", head, "")
    if dtype is None and head and name.lower().endswith(".npy"):
        raise FeedlineError(
            f"{name} has no .npy header, as when np.memmap or tofile wrote it. Pass its type, as "
            "in dtype='uint16'."
        )
    return Items(np.dtype(np.uint8) if dtype is None else dtype, 0, None)


def is_llmc(head: bytes) -> bool:
    return len(head) >= _LLMC_START.size and _LLMC_START.unpack_from(head)[0] in _LLMC_MAGICS


def _of_llmc(head: bytes, name: str) -> Items:
    magic, version, count = _LLMC_START.unpack_from(head)
    if (magic, version) not in _LLMC_TYPES:
        raise FeedlineError(
            f"{name} has a header of llm.c, with the magic number {magic} and the version "
            f"{version}, which is not that of a shard of tokens. Leave the file out, or save its "
            "tokens with np.save."
        )
    return Items(np.dtype(_LLMC_TYPES[magic, version]), _LLMC_BYTES, count)


def _of_npy(header: npy.Header, name: str) -> Items:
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
    return Items(header.dtype, header.size, header.items)


def _agreed(items: Items, name: str, dtype: DType | None) -> Items:
    if dtype is not None and dtype.newbyteorder("=") != items.native:
        raise FeedlineError(
            f"{name} holds {items.native}, but dtype='{dtype}' was passed. Leave dtype out, since "
            "its header states the type; convert with map."
        )
    return items
