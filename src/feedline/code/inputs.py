"""What the stages before a named cache read besides their records, so that an edit of it shows.

Feedline's own reads are known for each sample. A function's are seen through Python's audit events.
It may remember what it has read, so all that it makes later in that process depends on that too.
"""

import contextlib
import contextvars
import functools
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from feedline.code.installed import is_own_place
from feedline.core import linux
from feedline.core.errors import FeedlineError
from feedline.storage import disk, files, first_read, handles
from feedline.storage.names import File, on_disk

UNDATED = "it reads a command's output, or a file with no date or ETag"
UNWATCHED = "this system does not show what a function reads"

_LISTINGS = {"os.listdir", "os.scandir"}
_CONTACTS = {"socket.connect", "socket.sendto", "http.client.send", "subprocess.Popen", "os.system"}
_EVENTS = {"open", *_LISTINGS, *_CONTACTS}
_NOT_DATA = ("/proc/", "/sys/", "/dev/null", "/dev/urandom")
_REREADS = 4  # How often a parser may pass over a file that it has opened.


@dataclass(eq=False)
class Inputs:
    """Those of one cache in one process, since they were last taken away."""

    opened: dict[str, File] = field(default_factory=dict)  # By functions.
    by_record: dict[int, list[File]] = field(default_factory=lambda: defaultdict(list))
    trails: set[bytes] = field(default_factory=set)  # Stand for what was opened earlier.
    unknown: str = ""  # Why they cannot all be known, which stays so.


@dataclass(eq=False)
class _Watch:
    """One call of the user's code, whose reads are counted."""

    only_files: bool
    explained: int = 0  # How many bytes of reading the files that were opened can account for.


_recording: list[Inputs] = []
_watches: list[_Watch] = []
_read_for_key: dict[int, list[File]] = {}
_opened_here: contextvars.ContextVar[set[File] | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def recording(inputs: Inputs) -> Iterator[None]:
    _recording.append(inputs)
    try:
        yield
    finally:
        _recording.remove(inputs)
        if not _recording:
            _read_for_key.clear()


@contextlib.contextmanager
def opened_here() -> Iterator[set[File]]:
    """The files and folders that this thread reads meanwhile, whatever others do."""
    _listen()
    opened: set[File] = set()
    token = _opened_here.set(opened)
    try:
        yield opened
    finally:
        _opened_here.reset(token)


def is_recording() -> bool:
    return bool(_recording)


def note_unknown(reason: str) -> None:
    for inputs in _recording:
        inputs.unknown = inputs.unknown or reason


def note(record: int, read: Sequence[File], trail: bytes = b"") -> None:
    for inputs in _recording:
        inputs.by_record[record] += read
        inputs.trails.update([trail] if trail else [])


def read_files(paths: Sequence[str], keys: Sequence[int], lazily: bool = False) -> list[Any]:
    """For a stage, which knows its samples by their keys. `assign` then says whose those are."""
    found = handles.open_versions(paths) if lazily else files.read_versions(paths)
    for (data, file, status), path in zip(found, paths, strict=True):
        if file.version:
            first_read.confirm(path, data if isinstance(data, bytes) else file, status)
    for (_, file, _), path, key in zip(found, paths, keys, strict=True) if _recording else ():
        _read_for_key.setdefault(key, []).append(file._replace(path=path))
        if not file.version:
            note_unknown(UNDATED)
    return [data for data, _, _ in found]


def assign(keys: Sequence[int], records: Sequence[int]) -> None:
    for key, record in zip(keys, records, strict=True) if _read_for_key else ():
        note(record, _read_for_key.pop(key, ()))


def are_unchanged(read: Sequence[File]) -> list[bool]:
    paths = [file.path for file in read]
    now = files.for_files(_as_it_is, paths, paths)
    return [then == file for then, file in zip(read, now, strict=True)]


def watched(*, only_files: bool = False) -> contextlib.AbstractContextManager[None]:
    """Around the user's code. A reader's is watched for `only_files`, as it has its own to read."""
    return _watched(_Watch(only_files)) if _recording else contextlib.nullcontext()


@contextlib.contextmanager
def _watched(watch: _Watch) -> Iterator[None]:
    _listen()
    if tokenizers := sys.modules.get("tokenizers"):
        _start_threads(tokenizers)
    before = linux.bytes_read()
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.remove(watch)
        # Compiled code, such as OpenCV's, opens files with no event. But the system counts bytes.
        after = linux.bytes_read()
        if watch.only_files:
            pass
        elif not (before and after):
            note_unknown(UNWATCHED)
        elif after[0] - sum(before) > watch.explained:
            note_unknown("a function reads files that Python does not open for it in that call")


@functools.cache
def _start_threads(tokenizers: Any) -> None:
    """Its first batch reads the system's limits on cores, which would look like unseen data."""
    with contextlib.suppress(Exception):
        tokenizers.Tokenizer(tokenizers.models.BPE()).encode_batch(["", ""])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # It cannot be taken off again, so it is added only when needed.


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (_watches or _opened_here.get() is not None):
        return
    is_import = _is_importing(sys._getframe())
    if event in _CONTACTS:
        if not (is_import or all(watch.only_files for watch in _watches)):
            note_unknown("a function uses the network or runs a program")
        return
    if isinstance(name := arguments[0] or ".", int):
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        return
    file = _as_it_is(path := os.path.abspath(os.fsdecode(name)))
    is_data = not (is_import or path.startswith(_NOT_DATA))
    for watch in _watches:
        watch.explained += file.size * _REREADS if is_data else max(file.size, 4096)
    # A relative name is looked up again from the working folder of the later run.
    file = file._replace(path=os.path.join(".", os.fsdecode(name)))
    for inputs in _recording if is_data else ():
        inputs.opened.setdefault(path, file)
    if is_data and (opened := _opened_here.get()) is not None:
        opened.add(file)
    if is_data and not file.version:
        note_unknown("a function reads a pipe or a device")


def _is_importing(frame: FrameType | None) -> bool:
    """Code has its own digest. But what one of the user's modules reads as it loads is data."""
    while frame:
        code, frame = frame.f_code, frame.f_back
        if code.co_filename.startswith("<frozen importlib"):
            return True
        if code.co_name == "<module>" and is_own_place(code.co_filename):
            break
    return False


def _as_it_is(path: str) -> File:
    """Also of a folder, whose dates change with its names, and of what is absent."""
    try:
        if not files.is_on_disk(path):
            return files.stat(path)._replace(path=path)
        status = os.stat(on_disk(path))
    except (OSError, ValueError, FeedlineError):
        return File(path, 0, "absent")
    is_dated = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    return disk.described(path, disk.status_of(status)) if is_dated else File(path, 0, "")
