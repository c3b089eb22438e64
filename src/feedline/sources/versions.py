"""Which version of a file a run began with, and the refusal of any other.

A part's digest must be the same for every copy of its file, and seldom covers every byte. So an
edit that it misses is found by the file's version, which can be compared only with one of the same
copy: the one in the part's note, or on a host with its own copy the first that a worker met.
"""

import collections
import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec

from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Source
from feedline.storage import recent, stamps
from feedline.storage.cache import tables
from feedline.storage.cache.mapped import losses
from feedline.storage.files import (
    File,
    MissingError,
    for_files,
    is_pipe,
    is_remote,
    open_file,
    stat,
)
from feedline.storage.identity import identity, this_run
from feedline.storage.names import CLOUDS, scheme
from feedline.storage.remote.confirmed import confirmed

T = TypeVar("T")
R = TypeVar("R")

# A stream is for sets too large to be asked about file by file, on every rank.
_WORTH_LISTING = 64  # Files in one folder of a bucket.
_MAX_ASKED = 1024
_BYTES_FOR_A_FILE = 900  # Its names and the like, beside its index.


class _Note(msgspec.Struct, frozen=True, array_like=True):
    terms: bytes  # The source's own. They keep apart what is known of one file read in two ways.
    size: int = 0  # With `version`, it spares other workers a request.
    version: str = ""
    attributes: int = 0
    viewpoint: stamps.Viewpoint | None = None  # None until the file has been looked at.


class _Known(NamedTuple):
    file: File
    learnt: Any
    weight: int  # As `recent.indexes` counts it.

    @classmethod
    def of(cls, file: File, learnt: object) -> "_Known":
        size = getattr(learnt, "packed_bytes", None)
        return cls(file, learnt, recent.MAPPING if size is None else size + _BYTES_FOR_A_FILE)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Note).decode


class FileSource(Source):
    """Each part is a file, whose version is noted when it is scanned, or for a stream listed."""

    def listed_names(self) -> Sequence[str]:
        return getattr(getattr(self, "names", None), "names", ())

    def listed(self, paths: Sequence[str], terms: Sequence[bytes] = ()) -> list[Listed]:
        found = _versions(paths) if self.streaming else {}
        pairs = zip(paths, terms or [b""] * len(paths), strict=True)
        return [Listed(path, note(each, found.get(path))) for path, each in pairs]

    def edition(self, part: Part) -> bytes | None:
        if is_pipe(part.path):
            return None
        if not is_remote(part.path):
            file = stat(part.path)
        elif _decode(part.note).viewpoint:
            file = scanned_as(part)
        else:
            file = _first_asked(part, this_run())
        return part.digest + terms_of(part) + os.fsencode(identity(file)) if file.version else None

    def stored_size(self, part: Part) -> int | None:
        return _decode(part.note).size or None

    def confirm(self, parts: Iterable[Part]) -> None:
        # Ranges are checked as they are read, and so is a remote stream.
        for part in parts if self.streaming else ():
            if not (is_pipe(part.path) or is_remote(part.path)):
                refuse_if_written(part)


def note(terms: bytes, scanned: File | None = None, attributes: int | None = None) -> bytes:
    """A part's note: as it is listed, or once its file is scanned."""
    if scanned is None:
        return _encode(_Note(terms))
    path, size, version = scanned
    attributes = stamps.attributes(path) if attributes is None else attributes
    return _encode(_Note(terms, size, version, attributes, stamps.viewpoint(_folder(path))))


def terms_of(part: Part) -> bytes:
    return _decode(part.note).terms


def with_terms(noted: bytes, terms: bytes) -> bytes:
    return _encode(msgspec.structs.replace(_decode(noted), terms=terms))


def scanned_as(part: Part) -> File:
    noted = _decode(part.note)
    return File(part.path, noted.size, noted.version)


def open_part(part: Part) -> BinaryIO:
    """A stream's file. One on disk is also to be confirmed after each block."""
    path, noted = part.path, _decode(part.note)
    file = open_file(path)
    if is_pipe(path) or (noted.viewpoint and not noted.version):
        return file
    if is_remote(path) and scheme(path) not in CLOUDS:  # A bucket's reply is all of one version.
        return confirmed(file, functools.partial(refuse_if_written, part))
    try:
        refuse_if_written(part)
    except BaseException:
        file.close()
        raise
    return file


def refuse_if_written(part: Part, file: File | None = None) -> None:
    if (file := file or stat(part.path)).version and _was_written(part, file):
        raise stamps.written_error(part.path)


def for_parts(scan: Callable[[Part], R], parts: Sequence[Part]) -> list[R]:
    paths = [part.path for part in parts]
    with tables.together(" ".join(paths)):
        return for_files(scan, parts, paths)


def remember(part: Part, file: File, learnt: object) -> None:
    recent.indexes.put(_keys([part])[0], _Known.of(file, learnt))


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
    keys = _keys(parts)
    known: list[Any] = recent.indexes.get_each(keys)
    files: dict[int, File] = {}  # By place: the versions that have yet to be learnt.
    for number in itertools.compress(itertools.count(), map(operator.not_, known)):
        path = parts[number].path
        files[number] = scanned_as(parts[number]) if is_remote(path) else stat(path)

    def learn_one(number: int) -> None:
        part, file = parts[number], files[number]
        learnt = learn(part, file)
        if _was_written(part, file) and not (is_same and is_same(part, file)):
            raise stamps.written_error(file.path)
        known[number] = _Known.of(file, learnt)
        recent.indexes.put(keys[number], known[number])

    def attempt() -> R:
        for_files(learn_one, [*files], [file.path for file in files.values()])
        return use([*map(operator.attrgetter("learnt"), known)])

    try:
        return attempt()
    except FeedlineError:
        tried = [files.get(number) or found.file for number, found in enumerate(known)]
        paths = [file.path for file in tried]
        if (current := for_files(stat, paths, paths)) == tried:
            raise
    files = {n: file for n, file in enumerate(current) if not known[n] or known[n].file != file}
    return attempt()


@functools.lru_cache(maxsize=8192)
def _first_asked(part: Part, run: str) -> File:
    """A server is asked once, though every block of a cached stream needs the version."""
    refuse_if_written(part, file := stat(part.path))
    return file


def _was_written(part: Part, file: File) -> bool:
    noted, scanned = _decode(part.note), None
    if noted.viewpoint and stamps.sees_the_same(_folder(file.path), noted.viewpoint):
        scanned = stamps.of_version(File(file.path, noted.size, noted.version), noted.attributes)
    return stamps.was_written(file, scanned)


def _keys(parts: Sequence[Part]) -> list[bytes]:
    """No tuples, since thousands of those for each block would wake the garbage collector."""
    lost = b"%d" % losses()
    return [b"\0".join((lost, part.encoded_path, part.digest, part.note)) for part in parts]


def _folder(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def _versions(paths: Sequence[str]) -> dict[str, File]:
    """Of those files that can be asked at little cost. One that is absent fails when it is read."""
    found: dict[str, File] = {}
    in_buckets = (path.rpartition("/")[0] for path in paths if scheme(path) in CLOUDS)
    for folder, count in collections.Counter(in_buckets).items():
        if count > _WORTH_LISTING:
            from feedline.storage.remote import remote

            with contextlib.suppress(FeedlineError):  # Reading may be allowed, but not listing.
                found |= {file.path: file for file in remote.list_folder(folder, deep=False)[0]}

    def ask(path: str) -> None:
        with contextlib.suppress(MissingError):
            found[path] = stat(path)

    rest = [path for path in dict.fromkeys(paths) if not (path in found or is_pipe(path))]
    urls = list(filter(is_remote, rest))[:_MAX_ASKED]
    for_files(ask, urls, urls)
    for path in itertools.filterfalse(is_remote, rest):
        ask(path)
    return found
