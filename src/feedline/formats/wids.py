"""WebDataset's index of shards, "wids": JSON that lists each shard and its number of samples."""

import codecs
import io
import os
from typing import NamedTuple

import msgspec

from feedline.core.errors import FeedlineError
from feedline.core.limits import NAMES, NESTING
from feedline.formats.base import Count, Size
from feedline.formats.nesting import too_deep
from feedline.storage.compression import detect, unpacked
from feedline.storage.files import is_pipe, is_remote, join, read_files, shown
from feedline.storage.names import is_web

SUFFIXES = (".json", ".json.gz")


class Shard(NamedTuple):
    path: str
    samples: int
    size: int | None


class _Item(msgspec.Struct):
    url: str
    nsamples: Count
    filesize: Size | None = None


class _Index(msgspec.Struct):
    wids_version: int | None = None
    base: str | None = None
    source_url: str | None = None
    shardlist: list[_Item] = []
    datasets: "list[_Index]" = []


def read_shards(path: str) -> list[Shard]:
    """An index's own shards, and then those of the indexes in it."""
    walk = _Walk(path)
    walk.add_file(path, 1)
    if not walk.shards:
        raise FeedlineError(f"The wids index {shown(path)} lists no shards. Check what wrote it.")
    return walk.shards


class _Walk:
    def __init__(self, path: str) -> None:
        self.shards: list[Shard] = []
        self._name, self._most, self._deepest = shown(path), NAMES.value, NESTING.value
        # Each file is read once: a few that each include the next twice would stand for billions.
        self._seen: dict[tuple[str, str], range | None] = {}  # None until it is done.

    def add_file(self, path: str, depth: int) -> None:
        folder = _folder(path)
        key = ("", path) if is_remote(path) else (os.path.realpath(folder), os.path.basename(path))
        if key not in self._seen:
            self._seen[key], start = None, len(self.shards)
            self._add(_read(path), folder, path, depth)
            self._seen[key] = range(start, len(self.shards))
        elif (span := self._seen[key]) is None:
            raise FeedlineError(
                f"The wids index {shown(path)} includes itself. Check each source_url."
            )
        else:
            self._make_room(len(span))
            self.shards += self.shards[span.start : span.stop]

    def _add(self, index: _Index, folder: str, path: str, depth: int) -> None:
        if depth > self._deepest:
            raise FeedlineError(f"The wids index {self._name} {too_deep()}")
        if index.source_url:
            self.add_file(_resolved(folder, index.source_url, path), depth + 1)
        if index.base:
            folder = _resolved(folder, index.base, path)
        self._make_room(len(index.shardlist))
        for item in index.shardlist:
            shard = Shard(_resolved(folder, item.url, path), item.nsamples, item.filesize)
            self.shards.append(shard)
        for inner in index.datasets:
            self._add(inner, folder, path, depth + 1)

    def _make_room(self, count: int) -> None:
        if len(self.shards) + count > self._most:
            raise FeedlineError(f"The wids index {self._name} lists {NAMES.refusal()}")


def _read(path: str) -> _Index:
    (text,) = read_files([path])
    if kind := detect(text[:512], ("gzip",)):
        text = unpacked(io.BytesIO(text), kind, path).read()
    try:
        index = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=_Index, strict=False)
        if index.wids_version != 1:
            raise ValueError(f"its wids_version is {index.wids_version}, not 1")
    except RecursionError:
        raise FeedlineError(f"The wids index {shown(path)} {too_deep()}") from None
    except ValueError as error:
        raise FeedlineError(
            f"{shown(path)} is not a wids index ({error}). Name the shards themselves, or an "
            "index that `widsindex` or `feedline index` wrote."
        ) from None
    return index


def _resolved(folder: str, name: str, path: str) -> str:
    if is_pipe(name):
        raise FeedlineError(
            f"The wids index {shown(path)} names the command {shown(name)!r}. A command runs only "
            "if the program itself names it, so list files or URLs there."
        )
    return join(folder, name)


def _folder(path: str) -> str:
    path, mark, query = path.partition("?") if is_web(path) else (path, "", "")
    return (path.rpartition("/")[0] or "/") + mark + query
