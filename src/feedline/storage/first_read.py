"""Refuses a file that data names, if it is not what it was when the run first read it.

No scan knows such files, so a table notes them as they come. A trainer shares it with its own
workers, since another of them reads the file in each epoch. No date is compared with a clock.

A slot has two words: a file's key XOR its mark, and the mark. So one that two processes write at
once belongs to no file, and needs no lock. A file that finds no free slot takes another's.
"""

import functools
import os

import numpy as np
from xxhash import xxh3_64_intdigest

from feedline.core.buffers import anonymous_file, map_file
from feedline.storage import disk
from feedline.storage.identity import this_run
from feedline.storage.names import File
from feedline.storage.stamps import written_error

_SLOTS, _TRIED = 1 << 22, 8
_BYTES = 16 * (_SLOTS + _TRIED)
# Of a mark. The rest stands for the size and the date of writing, or for a URL's contents.
_ATTRIBUTES, _CHANGED = 0xFFFF, 0xFFFF_0000
_WRITTEN = 0xFFFF_FFFF_0000_0000

_descriptor: int | None = None


def descriptor() -> int:
    """Of this process's table, which takes no memory until it is used."""
    global _descriptor
    if _descriptor is None:
        _descriptor = anonymous_file(0)
    return _descriptor


def adopt(trainers: int) -> None:
    global _descriptor
    os.set_inheritable(_descriptor := trainers, False)


def confirm(path: str, data: bytes | File, status: disk.Status | None) -> None:
    """A URL has no `status`. Its contents count, since a server's mirrors differ in their dates.

    But of one that is read in part, only the version is known.
    """
    name = this_run() + path
    if status:
        written, changed, attributes = hash(status[:2]), hash(status[2:3]), hash(status[3:])
        mark = written & _WRITTEN | changed & _CHANGED | attributes & _ATTRIBUTES
    elif isinstance(data, File):
        name, mark = f"part {name}", xxh3_64_intdigest(ascii(data[1:]).encode()) & _WRITTEN
    else:
        mark = xxh3_64_intdigest(data) & _WRITTEN
    table, key = _table(), xxh3_64_intdigest(name.encode("utf-8", "surrogatepass"))
    place = first = key % _SLOTS * 2
    while (then := table[place + 1]) and table[place] ^ then != key:
        if (place := place + 2) == first + 2 * _TRIED:
            place, then = first + (key >> 32) % _TRIED * 2, 0
            break
    if then == mark:
        return
    # As in `stamps`, a new date of change counts as a write, unless new attributes explain it.
    if then and ((then ^ mark) & _WRITTEN or not (then ^ mark) & _ATTRIBUTES):
        raise written_error(path)
    table[place], table[place + 1] = key ^ mark, mark


@functools.cache
def _table() -> memoryview:
    try:
        os.ftruncate(descriptor(), _BYTES)
        memory = map_file(descriptor(), shared=True)
    except OSError:  # As under `ulimit -f`.
        memory = np.zeros(_BYTES, np.uint8)
    return memory.data.cast("Q")
