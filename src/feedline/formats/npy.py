"""NumPy's `.npy` and `.npz` files. NumPy takes memory on a header's word, so that is checked."""

import functools
import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as numpy_format

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.formats.refusals import PastLimitError, is_the_machines, wrong_kind

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 12 + 10_000  # The magic, version and length, and NumPy's own limit.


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
    try:
        return _header(head) if head.startswith(MAGIC) else None
    except ValueError:
        raise FeedlineError(
            f"{name} starts as a .npy file does, but its header is damaged: {head[:80]!r}. Copy "
            "or write it again."
        ) from None


def load(data: bytes) -> Array | dict[str, Array | bytes]:
    """An array, or an archive's. Nothing is unpickled. Bad input can raise any error."""
    return _archive(data) if data.startswith(b"PK") else _array(data)


def read_archive(data: bytes, name: str) -> dict[str, Array | bytes]:
    """Of a `.npz` file."""
    if not data.startswith(b"PK"):
        raise wrong_kind(name, "an .npz file", data[:512], "Copy or download it again.")
    try:
        return _archive(data)
    except PastLimitError as error:
        raise FeedlineError(f"{name} {error}") from None
    except Exception as error:  # zipfile, zlib and NumPy each have errors of their own.
        if is_the_machines(error):
            raise
        raise FeedlineError(
            f"{name} cannot be read as an .npz file ({error}). Copy or download it again."
        ) from None


def _archive(data: bytes) -> dict[str, Array | bytes]:
    import zipfile

    found: dict[str, Array | bytes] = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if (size := sum(member.file_size for member in members)) > RECORD.value:
            raise PastLimitError(f"unpacks to {RECORD.refusal(size)}")
        for member in members:
            # Only these two are unpacked no further than is asked.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed in a way that NumPy does not write")
            with archive.open(member) as file:
                inner = file.read(member.file_size + 1)  # Its checksum is read at its end.
            name = member.filename.removesuffix(".npy")
            found[name] = _array(inner) if inner.startswith(MAGIC) else inner
    return found


def _array(data: bytes) -> Array:
    header = _header(data)
    needed = header.size + header.items * max(1, header.dtype.itemsize)
    if needed > len(data) and not header.dtype.hasobject:
        raise ValueError(f"it has {len(data):,} bytes, too few for the shape {header.shape}")
    return numpy_format.read_array(io.BytesIO(data), allow_pickle=False)


def _header(data: bytes) -> Header:
    start = 10 if data[6:7] == b"\1" else 12  # Later versions have a wider length.
    end = start + int.from_bytes(data[8:start], "little")
    return _parsed(data[: min(end, MAX_HEADER_BYTES)])


@functools.lru_cache(maxsize=256)  # The samples of a set have few different headers.
def _parsed(header: bytes) -> Header:
    file = io.BytesIO(header)
    if (version := numpy_format.read_magic(file)) not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"it is of version {version}")
    is_first = version == (1, 0)  # The third differs from the second only in fields' names.
    read = numpy_format.read_array_header_1_0 if is_first else numpy_format.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read(file)
    except Exception:  # It is a Python expression, whose parser can raise even a MemoryError.
        raise ValueError("its header is damaged") from None
    if not all(0 <= side < 2**63 for side in shape) or len(shape) > 64:
        raise ValueError("its header has an impossible shape")
    return Header(dtype, shape, fortran_order, len(header))
