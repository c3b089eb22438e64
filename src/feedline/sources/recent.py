"""What a process remembers of files, within a bound, since there may be millions."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Part
from feedline.storage.files import File, in_parallel, is_pipe, is_remote, stat

T = TypeVar("T")
R = TypeVar("R")


class Recent(Generic[T]):
    """A dict that forgets what was used longest ago. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
        return value

    def put(self, key: Hashable, value: T) -> T | None:
        """Returns what made room."""
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            is_full = len(self._values) > self._capacity
            return self._values.popitem(last=False)[1] if is_full else None

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.pop(key, None)


# Each may hold a mapped index, and this many are well within the kernel's limit on mappings.
_known: Recent[tuple[File, Any]] = Recent(8192)
_editions: Recent[bytes] = Recent(8192)


def for_files(function: Callable[[T], R], items: Sequence[T], paths: Sequence[str]) -> list[R]:
    """`function` of each item: in threads if they wait on a network, where alone that pays."""
    if any(map(is_remote, paths)):
        return in_parallel(function, items)
    return [function(item) for item in items]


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
    _known.put(_key(part), (file, learnt))


def with_known_files(
    parts: Sequence[Part],
    scanned_as: Callable[[Part], File],
    learn: Callable[[Part, File], T],
    use: Callable[[list[T]], R],
) -> R:
    """`use` what `learn` finds in each part's file, which it must refuse unless it is the part's.

    Nothing is asked about a file that is known, since reading it fails if its version is another.
    It is then learnt again, so that one which was only touched is read on.
    """
    known = [_known.get(_key(part)) for part in parts]
    files = [
        found[0] if found else scanned_as(part) if is_remote(part.path) else stat(part.path)
        for part, found in zip(parts, known, strict=True)
    ]

    def learn_one(number: int) -> None:
        known[number] = found = (files[number], learn(parts[number], files[number]))
        remember(parts[number], *found)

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


def _key(part: Part) -> Hashable:
    return part.encoded_path, part.digest, part.note
