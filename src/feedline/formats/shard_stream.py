"""A shard's samples as they come. Files that lie apart cannot be joined so, and are refused."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from operator import itemgetter
from typing import BinaryIO

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.formats import tar
from feedline.formats.bookmark import Bookmark
from feedline.formats.cursor import temporary_copy
from feedline.formats.refusals import misfit, too_large
from feedline.formats.shard_index import Split
from feedline.formats.tar_links import AbsentError, Links, out_of_reach
from feedline.storage.names import is_pipe, is_remote

_REMEMBERED = 1 << 16  # A stream may be endless, so it remembers only this many files and keys.
_HELD_BYTES = 1 << 22

Wanted = Callable[[bytes], float]  # How many bytes of the file with this name.
Run = tuple[bytes, list[str], dict[str, bytes], int]  # A key, its fields, their data, its offset.
Runs = Generator[Run, None, None]


def runs(
    file: BinaryIO,
    path: str,
    split: Split,
    wanted: Wanted,
    whole: "WholeShard | None" = None,
    start: int = 0,
) -> Runs:
    keys, limit = _Keys(path), RECORD.value
    files = _files(file, path, split, wanted, whole, start)
    for key, group in itertools.groupby(files, itemgetter(0)):
        fields: list[str] = []
        data, size = {}, 0
        for _, field, contents, offset in group:
            start = start if fields else offset
            if (size := size + len(contents)) > limit:
                raise too_large(path, f"sample {tar.quoted(key)}", None)
            fields.append(field)
            data[field] = contents
        keys.add(key, fields)
        yield key, fields, data, start


def checked_runs(
    open_file: Callable[[], BinaryIO], path: str, split: Split, wanted: Wanted, bookmark: Bookmark
) -> Runs:
    """Like `runs`, but what may be half a sample is not given until more of the shard is seen."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_file())
        whole = None if is_pipe(path) else WholeShard(open_file, path, stack)
        (start,) = bookmark.start or (0,)
        found = runs(file, path, split, wanted, whole, start)
        usual: set[str | None]
        if file.seekable() and not is_remote(path):
            # In most shards every sample has the last file's field, and no look is needed.
            usual = {next(filter(None, map(split, tar.last_names(file))), (b"", None))[1]}
            file.seek(0)
        elif start:  # The keys before it are unknown, so a change of fields is all that shows.
            usual = set()
        else:
            yield from itertools.chain(list(_while_alone(found)), found)
            return
        for run in found:
            usual = usual or set(run[1])
            if may_be_half := usual.isdisjoint(run[1]):
                with open_file() as again:
                    _refuse_files_apart(again, path, split)
            yield run
            if may_be_half:
                break
        yield from found


class WholeShard:
    """All of a shard's members, which are looked for only once a link needs them."""

    def __init__(
        self, open_file: Callable[[], BinaryIO], path: str, stack: contextlib.ExitStack
    ) -> None:
        self._open_file, self._path, self._stack = open_file, path, stack

    def data(self, link: tar.Member, wanted: float) -> bytes | None:
        links, its_links = self._members
        if link not in its_links:
            raise misfit(self._path, link.offset)
        return _data(links, link, wanted)

    @functools.cached_property
    def _members(self) -> tuple[Links, set[tar.Member]]:
        file = self._stack.enter_context(self._open_file())
        if not file.seekable():
            file = self._stack.enter_context(temporary_copy(file, self._path))
        links = Links(file, self._path)
        members = links.noting(tar.files(file, self._path, lambda name: 0))
        return links, {member for member in members if member.link is not None}


def _files(
    file: BinaryIO, path: str, split: Split, wanted: Wanted, whole: WholeShard | None, start: int
) -> Iterator[tuple[bytes, str, bytes, int]]:
    links = Links(file, path, _REMEMBERED)
    followed: list[tar.Member] = []

    def linked(link: tar.Member) -> bytes | None:
        # Only the whole shard shows that no later file has the name of a symbolic link's target.
        if link.is_hard or not whole:
            with contextlib.suppress(AbsentError):
                data = _data(links, link, wanted(link.name))
                if len(followed) < _REMEMBERED:
                    followed.append(link)
                return data
        if whole:
            with contextlib.suppress(*([] if wanted(link.name) else [AbsentError])):
                return whole.data(link, wanted(link.name))
            return None
        if wanted(link.name):
            raise out_of_reach(path, link)
        return b""

    for member in links.noting(tar.files(file, path, wanted, start)):
        if parts := split(member.name):
            data = member.data if member.link is None else linked(member)
            if data is not None:
                yield *parts, data, start
        start = member.end
    for link in followed:  # A pipe can only refuse such a link afterwards.
        links.target(link)


def _data(links: Links, link: tar.Member, wanted: float) -> bytes | None:
    target = links.target(link)
    return target and links.data(target, wanted)


def _while_alone(found: Iterable[Run]) -> Iterator[Run]:
    """The first few megabytes, or up to the first sample of several files."""
    size = 0
    for run in found:
        yield run
        size += tar.BLOCK + sum(map(len, run[2].values()))
        if len(run[1]) > 1 or size > _HELD_BYTES:
            return


def _refuse_files_apart(file: BinaryIO, path: str, split: Split) -> None:
    keys = _Keys(path)
    named = filter(None, (split(member.name) for member in tar.files(file, path, lambda name: 0)))
    for key, group in itertools.groupby(named, itemgetter(0)):
        keys.add(key, [field for _, field in group])


class _Keys:
    """The fields of a shard's first keys, and of its latest."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._layouts: dict[int, frozenset[tuple[str, ...]]] = {}  # By the hash of a key.

    def add(self, key: bytes, fields: list[str]) -> None:
        earlier = self._layouts.get(hash(key), ())
        if earlier and any(map(set(fields).isdisjoint, earlier)):
            raise FeedlineError(
                f"In {self._path}, the files of the sample {tar.quoted(key)} lie apart, and a "
                "stream cannot join them. Read the shard without stream=, from a file or a URL, "
                "or pack it again with `tar --sort=name`."
            )
        self._layouts[hash(key)] = _shared(*earlier, tuple(fields))
        if len(self._layouts) == 3 * _REMEMBERED:
            for old in list(self._layouts)[_REMEMBERED:-_REMEMBERED]:
                del self._layouts[old]


@functools.lru_cache(maxsize=256)
def _shared(*layouts: tuple[str, ...]) -> frozenset[tuple[str, ...]]:
    return frozenset(layouts)
