from feedline.storage.names import File

CHANGED: int

def map(file: File, /) -> object | None:
    """A mapping of that version of a file, for `read`; or None if there is no room or no way."""

def read(
    files: tuple[File | int, ...],
    mappings: tuple[object | None, ...],
    counts: bytes,
    offsets: bytes,
    sizes: bytes,
    joined: bool,
    /,
) -> list[bytes] | bytes | tuple[int, int]:
    """The bytes of `Ranges`, whose three arrays are given as int64. Releases the GIL.

    A file is a descriptor, or has a version from `disk.described`. If one fails, the result is its
    place in `files`, and an errno or CHANGED. Ranges that follow closely are read together, and
    scattered ones are copied from the file's mapping if it has one, with SIGBUS caught meanwhile.
    """
