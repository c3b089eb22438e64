"""WebDataset's index of shards, "wids": JSON that lists each shard and its number of samples."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from feedline.core.errors import FeedlineError
from feedline.storage.compression import detect, unpacked
from feedline.storage.files import is_pipe, join, read_files, shown
from feedline.storage.names import is_web

SUFFIXES = (".json", ".json.gz")
_MAX_DEPTH = 16


class Shard(NamedTuple):
    path: str
    samples: int
    size: int | None


class _Item(msgspec.Struct):
    url: str
    nsamples: int
    filesize: int | None = None


class _Index(msgspec.Struct):
    wids_version: int | None = None
    base: str | None = None
    source_url: str | None = None
    shardlist: list[_Item] = []
    datasets: "list[_Index]" = []


def read_shards(path: str) -> list[Shard]:
    """An index's own shards, and then those of the indexes in it."""
    if shards := list(_in_file(path, 0)):
        return shards
    raise FeedlineError(f"The wids index {shown(path)} lists no shards. Check what wrote it.")


def _in_file(path: str, depth: int) -> Iterator[Shard]:
    if depth > _MAX_DEPTH:
        raise FeedlineError(
            f"The wids index {shown(path)} includes itself, or lies more than {_MAX_DEPTH} deep "
            "in others. Check each source_url."
        )
    (text,) = read_files([path])
    if kind := detect(text[:512], ("gzip",)):
        text = unpacked(io.BytesIO(text), kind, path).read()
    try:
        index = msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=_Index, strict=False)
        if index.wids_version != 1:
            raise ValueError(f"its wids_version is {index.wids_version}, not 1")
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FeedlineError(
            f"{shown(path)} is not a wids index ({error}). Name the shards themselves, or an "
            "index that `widsindex` or `feedline index` wrote."
        ) from None
    return _in_index(index, _folder(path), path, depth)


def _in_index(index: _Index, folder: str, path: str, depth: int) -> Iterator[Shard]:
    if index.source_url:
        yield from _in_file(_resolved(folder, index.source_url, path), depth + 1)
    if index.base:
        folder = _resolved(folder, index.base, path)
    for item in index.shardlist:
        yield Shard(_resolved(folder, item.url, path), item.nsamples, item.filesize)
    for inner in index.datasets:
        yield from _in_index(inner, folder, path, depth)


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
