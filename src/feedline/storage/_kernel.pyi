from collections.abc import Callable
from typing import Self, TypeVar

from feedline.storage.disk import Status
from feedline.storage.names import File

_T = TypeVar("_T")

CHANGED: int
TOO_LARGE: int

class Mapped:
    """A read-only mapping of a file, which becomes zeros if it faults while it is `guarded`."""

    def __new__(cls, descriptor: int, size: int, /) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def guarded(work: Callable[[], _T], /) -> _T: ...
def enter_database() -> None:
    """Until `leave_database`, any page that faults in this thread becomes zeros."""

def leave_database() -> None: ...
def losses() -> int:
    """It rises whenever a mapping is lost."""

def count_a_loss() -> None: ...
def map(file: File, /) -> object | None:
    """A mapping of that version of a file, for `read`; or None if there is no room or no way."""

def read(
    files: tuple[File, ...],
    mappings: tuple[object | None, ...],
    counts: bytes,
    offsets: bytes,
    sizes: bytes,
    joined: bool,
    /,
) -> list[bytes] | bytes | tuple[int, int]:
    """The bytes of `Ranges`, whose three arrays are given as int64. Releases the GIL.

    Each file has a version from `disk.described`. If one fails, the result is its
    place in `files`, and an errno or CHANGED. Ranges that follow closely are read together, and
    scattered ones are copied from the file's mapping if it has one, with SIGBUS caught meanwhile.
    """

def read_whole(path: str, limit: int, /) -> tuple[bytes | int, Status]:
    """A file to its end, and its status after that. Releases the GIL, and raises `OSError`.

    In place of the bytes, it gives TOO_LARGE if they pass the limit, or CHANGED if a regular file
    was written to meanwhile.
    """
