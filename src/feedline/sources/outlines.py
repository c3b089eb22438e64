"""What is known of a file of numbers before its items are read."""

import numpy as np

from feedline.formats import items, npy
from feedline.sources import contents
from feedline.storage.cache import tables
from feedline.storage.cache.tables import Table
from feedline.storage.files import File, is_remote, shown
from feedline.storage.identity import identity


def outline_of(file: File, costly: bool) -> Table | None:
    """A file's probe, compression, unpacked size and head; None if that needs unpacking it."""

    def key() -> str:
        return f"outline of {identity(file)}"

    if is_remote(file.path) and (table := tables.load(key())) is not None:
        return table
    digest, head = contents.probe(file)
    kind = items.may_be_compressed(head)
    kind = kind and items.compression(contents.read_head(file, items.TRIAL_BYTES), shown(file.path))

    def outline(head: bytes, size: int) -> Table:
        head = head[: npy.MAX_HEADER_BYTES if head.startswith(npy.MAGIC) else 64]
        texts = {"probe": digest, "compression": (kind or "").encode(), "head": head}
        arrays = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        return {**arrays, "size": np.array([size], "<i8")}

    def unpack() -> Table:
        with contents.open_to_scan(file, kind, copy_remote=False) as stream:
            return outline(stream.read(npy.MAX_HEADER_BYTES), contents.size_at_end(stream))

    if kind:
        return tables.load_or_build(key(), unpack) if costly else tables.load(key())
    table = outline(head, file.size)
    return tables.store(key(), table) if is_remote(file.path) else table
