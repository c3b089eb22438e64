"""Reading and writing bytes, wherever they lie. Every function may be called from any thread."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.limits import RECORD
from feedline.storage import disk
from feedline.storage.archives import paths as archives
from feedline.storage.names import (
    UNKNOWN_SIZE,
    File,
    MissingError,
    changed_error,
    is_member,
    is_pipe,
    is_remote,
    is_web,
    join,
    no_ranges_error,
    on_disk,
    shown,
)
from feedline.storage.parallel import for_files, in_parallel
from feedline.storage.ranges import Pairs, Ranges, beyond_error

if TYPE_CHECKING:
    from feedline.storage.archives.members import Member

__all__ = [
    "File",
    "MissingError",
    "changed_error",
    "for_files",
    "in_parallel",
    "is_on_disk",
    "is_pipe",
    "is_remote",
    "join",
    "open_file",
    "read_files",
    "read_ranges",
    "read_versions",
    "refuse_a_change",
    "shown",
    "stat",
    "write_file",
]

Whole = tuple[bytes, File, disk.Status | None]  # Only a file on a disk has a status.

_BUFFER_BYTES = 64 * 1024
# Ranges are merged across a gap that costs less to read than another request does.
_REMOTE_GAP = 64 * 1024
_MAX_MERGED = 8 * 1024 * 1024
_LONG_REPLY = 1024 * 1024


def is_on_disk(path: str) -> bool:
    """Whether the system's own calls reach it: it is no URL, and lies in no archive."""
    return not (is_remote(path) or (archives.may_lead_in(path) and archives.member(path)))


def members_among(paths: Sequence[str]) -> dict[str, "Member"]:
    """Those that name files in archives."""
    if not (likely := list(filter(archives.may_lead_in, paths))):
        return {}
    from feedline.storage.archives import members

    return members.find(likely)


def stat(path: str) -> File:
    if archives.may_lead_in(path) and (found := members_among([path])):
        return found[path].file
    if is_pipe(path):
        raise no_ranges_error(path, "it is a command's output")
    if is_remote(path):
        from feedline.storage.remote import remote

        return remote.stat(path)
    return File(path, *disk.stat(on_disk(path))[1:])


def refuse_a_change(file: File) -> None:
    if stat(file.path) != file:
        raise changed_error(file.path)


def read_ranges(ranges: Sequence[tuple[File, int, int]]) -> list[bytes]:
    """The bytes at each (file, offset, size). A file that is no longer that version is refused."""
    by_file: dict[File, list[tuple[int, int, int]]] = defaultdict(list)
    for row, (file, offset, size) in enumerate(ranges):
        if file.size == UNKNOWN_SIZE:
            raise no_ranges_error(file.path, "its length is not known until it has been read")
        if size:
            start, stop = int(offset), int(offset) + int(size)
            if not 0 <= start < stop <= file.size:
                raise beyond_error(file, file.size, start, stop)
            by_file[file].append((start, stop, row))
    results = [b""] * len(ranges)
    distant: list[tuple[File, _Span]] = []
    archived: dict[File, Pairs] = {}
    found: dict[File, list[bytes]] = {}
    for file, wanted in by_file.items():
        wanted.sort()
        if is_remote(file.path) and not is_member(file):
            distant += [(file, span) for span in _merged(wanted)]
            continue
        pairs = [(start, stop - start) for start, stop, _ in wanted]
        if is_member(file):
            archived[file] = pairs
        else:
            local = File(on_disk(file.path), file.size, file.version)
            found[file] = disk.read_ranges([local], Ranges.of([pairs]))
    if archived:
        from feedline.storage.archives import pieces

        found.update(zip(archived, pieces.read_ranges(archived), strict=True))
    for file, chunks in found.items():
        for (_, _, row), chunk in zip(by_file[file], chunks, strict=True):
            results[row] = chunk
    if distant:
        from feedline.storage.remote import remote

        chunks = remote.read_spans([(file, span.start, span.stop) for file, span in distant])
        for (_, span), chunk in zip(distant, chunks, strict=True):
            span.deal(chunk, results)
        # A web server states a version before it reads its disk, which for these takes a while.
        slow = {
            f for f, span in distant if span.stop - span.start >= _LONG_REPLY and is_web(f.path)
        }
        in_parallel(refuse_a_change, slow)
    return results


def read_files(paths: Sequence[str]) -> list[bytes]:
    return [data for data, *_ in read_versions(paths)]


def read_versions(paths: Sequence[str]) -> list[Whole]:
    """Whole files, each with its version. Names may come from data, so no `pipe:` is run."""
    found: dict[str, Whole] = {}
    limit = RECORD.value
    if archives.may_lead_in(" ".join(paths)):
        from feedline.storage.archives import members

        found = members.read_versions(list(filter(archives.may_lead_in, paths)))
    local, urls = {}, []
    for path in dict.fromkeys(paths):
        if path in found:
            continue
        if path[:1] == "/":  # As most are, and quick to tell.
            local[path] = path
        elif is_pipe(path):
            raise FeedlineError(
                f"{shown(path)} is a command, which runs only if the program itself gives it to "
                "a source. Name a file or a URL."
            )
        elif is_remote(path):
            urls.append(path)
        else:
            local[path] = on_disk(path)
    found.update(zip(local, disk.read_versions([*local.values()], limit), strict=True))
    if urls:
        from feedline.storage.remote import remote

        for url, (data, file) in zip(urls, remote.read_versions(urls, limit), strict=True):
            found[url] = data, file, None
    return [found[path] for path in paths]


def open_file(path: str) -> BinaryIO:
    """A buffered file, which can seek unless it is a pipe or its server has no ranges."""
    if is_pipe(path):
        from feedline.storage.pipes import Pipe

        return io.BufferedReader(Pipe(path), _BUFFER_BYTES)
    if found := members_among([path]):
        from feedline.storage.archives import pieces

        return pieces.open_file(found[path])
    if is_remote(path):
        from feedline.storage.remote import remote

        return remote.open_file(path, _BUFFER_BYTES)
    return io.BufferedReader(disk.DiskFile(on_disk(path)), _BUFFER_BYTES)


def write_file(path: str, source: BinaryIO) -> None:
    """On a disk or in a bucket, readers see the old file or all of the new one."""
    if is_pipe(path) or archives.member(path):
        raise UsageError(f"Cannot write to {shown(path)}. Name a file on a disk or in a bucket.")
    if is_remote(path):
        from feedline.storage.remote import remote

        return remote.write_file(path, source)
    return disk.write_file(on_disk(path), source)


class _Span:
    """Bytes to read at once, and the (start, stop, row) of each range within them."""

    __slots__ = ("ranges", "start", "stop")

    def __init__(self, start: int, stop: int, row: int) -> None:
        self.start, self.stop, self.ranges = start, stop, [(start, stop, row)]

    def deal(self, chunk: bytes, results: list[bytes]) -> None:
        for start, stop, row in self.ranges:
            results[row] = chunk[start - self.start : stop - self.start]


def _merged(wanted: list[tuple[int, int, int]]) -> list[_Span]:
    spans: list[_Span] = []
    for start, stop, row in wanted:
        last = spans[-1] if spans else None
        is_near = last and start - last.stop <= _REMOTE_GAP
        if last and is_near and stop <= max(last.stop, last.start + _MAX_MERGED):
            last.stop = max(last.stop, stop)
            last.ranges.append((start, stop, row))
        else:
            spans.append(_Span(start, stop, row))
    return spans
