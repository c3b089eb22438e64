"""Which version of a file a run began with, and the refusal of any other.

A part's digest must be the same for every copy of its file, and seldom covers every byte. So an
edit that it misses is found by the file's version, which can be compared only with one of the same
copy: the scan's, for a URL or on the scan's machine, and elsewhere the first that a worker met.
"""

import contextlib
import functools
import itertools
import operator
import os
import socket
import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Part
from feedline.sources import recent
from feedline.sources.recent import Recent
from feedline.storage.disk import date_written
from feedline.storage.files import File, for_files, is_pipe, is_remote, shown, stat
from feedline.storage.mapped import losses

T = TypeVar("T")
R = TypeVar("R")


class _Note(msgspec.Struct, frozen=True, array_like=True):
    terms: bytes  # The source's own. They keep apart what is known of one file read in two ways.
    size: int = 0  # With `version`, it spares other workers a request.
    version: str = ""
    machine: int = 0


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Note).decode
_key = operator.attrgetter("encoded_path", "digest", "note")

_first_met: Recent[int] = Recent(1 << 17)  # Hashes, of a part and of its file's `_writing`.
_editions: Recent[bytes] = Recent(8192)


def note(terms: bytes, scanned: File | None = None) -> bytes:
    """A part's note: as it is listed, or once its file is scanned."""
    if scanned is None:
        return _encode(_Note(terms))
    return _encode(_Note(terms, scanned.size, scanned.version, _machine()))


def terms_of(part: Part) -> bytes:
    return _decode(part.note).terms


def scanned_as(part: Part) -> File:
    noted = _decode(part.note)
    return File(part.path, noted.size, noted.version)


def file_edition(asker: object, path: str) -> bytes:
    """A file's version. Each `asker` asks a server once, since every block of a stream needs it."""
    if is_pipe(path):
        return b""
    key = (weakref.ref(asker), path)
    if not is_remote(path) or (edition := _editions.get(key)) is None:
        file = stat(path)
        _editions.put(key, edition := f"{file.size} {file.version}".encode())
    return edition


def remember(part: Part, file: File, learnt: object) -> None:
    recent.indexes.put((losses(), _key(part)), (file, learnt))


def with_known_files(
    parts: Sequence[Part],
    learn: Callable[[Part, File], T],
    use: Callable[[list[T]], R],
    is_same: Callable[[Part, File], bool] | None = None,
) -> R:
    """`use` what `learn` finds in each part's file, which it must refuse if its digest differs.

    Nothing is asked about a file that is known, since reading it fails if its version is another.
    One that was written during the run is refused, unless `is_same` shows that every byte is.
    """
    keys = list(zip(itertools.repeat(losses()), map(_key, parts)))
    known = recent.indexes.get_each(keys)
    files = [
        found[0] if found else scanned_as(part) if is_remote(part.path) else stat(part.path)
        for part, found in zip(parts, known, strict=True)
    ]

    def learn_one(number: int) -> None:
        part, file = parts[number], files[number]
        learnt = learn(part, file)
        if _was_written(part, file) and not (is_same and is_same(part, file)):
            raise FeedlineError(
                f"{shown(file.path)} is not what it was when the loader scanned it: it has a new "
                "date or ETag, and its contents cannot be shown to be the same. Leave files alone "
                "during a run. If it was only touched, resume from a saved state in a new loader."
            )
        known[number] = (file, learnt)
        recent.indexes.put(keys[number], known[number])

    def attempt() -> R:
        unknown = [n for n, found in enumerate(known) if not found or found[0] != files[n]]
        for_files(learn_one, unknown, [files[number].path for number in unknown])
        return use([found[1] for found in known if found])

    try:
        return attempt()
    except FeedlineError:
        paths = [file.path for file in files]
        if (current := for_files(stat, paths, paths)) == files:
            raise
    files = current
    return attempt()


def _was_written(part: Part, file: File) -> bool:
    if is_remote(file.path) or _decode(part.note).machine == _machine():
        return _writing(file) != _writing(scanned_as(part))
    key = hash(_key(part))
    if (first := _first_met.get(key)) is None:
        _first_met.put(key, first := _writing(file))
    return _writing(file) != first


def _writing(file: File) -> int:
    """What only a write changes. A new owner, mode or hard link changes a version on disk too."""
    return hash((file.size, file.version if is_remote(file.path) else date_written(file)))


@functools.cache
def _machine() -> int:
    """Alike for processes to which a path is one file. Clones and containers share host names."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(os.readlink("/proc/self/ns/mnt"))
    return zlib.crc32(ascii(marks).encode())
