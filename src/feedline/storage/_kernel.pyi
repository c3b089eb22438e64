from feedline.storage.names import File

CHANGED: int

def read(
    files: tuple[File | int, ...], counts: bytes, offsets: bytes, sizes: bytes, /
) -> list[bytes] | tuple[int, int]:
    """The bytes of `Ranges`, whose three arrays are given as int64. Releases the GIL.

    A file is a descriptor, or has a version from `disk.described`. If one fails, the result is its
    place in `files`, and an errno or CHANGED. Ranges that follow closely are read together.
    """
