"""Finds the sidecars of a list of files: in `index=`, or among the files that lie beside them."""

import functools
import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from feedline.core.errors import FeedlineError
from feedline.formats import dali, index_file, tfds, wids
from feedline.formats.base import Format
from feedline.formats.tfrecord import TFRecords
from feedline.formats.webdataset import Shards
from feedline.sources.contents import read_head
from feedline.sources.sidecars import Counted, Offsets, Shared, Sidecar, stat_if_there
from feedline.storage.files import File, for_files, is_pipe, is_remote, read_files, shown, stat
from feedline.storage.names import is_web, location

T = TypeVar("T")
WithSidecars = list[tuple[str, Sidecar | None]]


def data_files(paths: Sequence[str], format: Format) -> WithSidecars:
    """The files of records that a listing stands for. A wids index stands for its shards."""
    if isinstance(format, TFRecords):
        return [(path, None) for path in _without_side_files(paths)]
    found: WithSidecars = []
    for path in paths:
        if isinstance(format, Shards) and is_wids_index(path):
            found += [(shard.path, _counted(shard, path)) for shard in wids.read_shards(path)]
        else:
            found.append((path, None))
    # A glob may match both an index and the shards that it lists, which must not count twice.
    listed = {location(path) for path, sidecar in found if sidecar}
    return [each for each in found if not listed or each[1] or location(each[0]) not in listed]


def is_wids_index(path: str) -> bool:
    name = location(path) if is_remote(path) else path
    return not is_pipe(path) and name.lower().endswith(wids.SUFFIXES)


def beside(paths: Sequence[str]) -> list[Sidecar | None]:
    """DALI's and TFDS's sidecars of TFRecord files."""
    # A signature in a query is for one file, so no other is guessed at.
    folders = {p: posixpath.dirname(p) for p in paths if not (is_web(p) and "?" in p)}
    # One file shows how its folder is laid out; and where requests cost, how all folders are.
    groups = {path: "" if is_remote(path) else folder for path, folder in folders.items()}
    firsts = {group: path for path, group in reversed(groups.items())}
    offsets = {group: _offsets_beside(path) for group, path in firsts.items()}
    tfds_folders = {f for p, f in folders.items() if tfds.SHARD_NAME.fullmatch(_name(p))}
    counts = _tfds_counts(sorted(tfds_folders))

    def sidecar(path: str) -> Sidecar | None:
        if path not in folders or offsets[groups[path]]:
            return offsets.get(groups.get(path, path))
        count = tfds.count_of(_name(path), counts.get(folders[path], {}))
        return None if count is None else Counted(count, None, tfds.INFO_NAME)

    return [sidecar(path) for path in paths]


def in_index(paths: Sequence[str], format: Format, index: str) -> list[Sidecar]:
    file = stat(index)
    head = read_head(file)
    if head.startswith(index_file.MAGIC):
        return _matched(paths, _shared_sidecars(file, head, format), index)
    if isinstance(format, Shards) and (head.lstrip().startswith(b"{") or is_wids_index(index)):
        shards = wids.read_shards(index)
        names = relative_names([shard.path for shard in shards])
        sidecars = {name: _counted(shard, index) for name, shard in zip(names, shards, strict=True)}
        return _matched(paths, sidecars, index)
    raise FeedlineError(
        f"{shown(index)} is not an index: it starts with {head[:32]!r}. Pass index= a file that "
        "`feedline index --output` wrote."
    )


def relative_names(paths: Sequence[str]) -> list[bytes]:
    """Each file's name below the deepest folder that holds them all."""
    locations = list(map(location, paths))
    start = common_start(locations).rfind("/") + 1
    return [os.fsencode(each[start:]) for each in locations]


def common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - Characters are meant.


def _shared_sidecars(file: File, head: bytes, format: Format) -> dict[bytes, Sidecar]:
    def read(size: int) -> bytes:
        return head[:size] if size <= len(head) else read_head(file, size)

    directory, end = index_file.read_directory(read, file.size, shown(file.path))
    if directory.format != format.name:
        raise FeedlineError(
            f"The index {shown(file.path)} is of {directory.format} files, but they are read as "
            f"{format.name}. Write it again with `feedline index --format {format.name}`."
        )
    return {
        entry.name: Shared(replace(entry, name=b"", table_offset=end + entry.table_offset))
        for entry in directory.entries
    }


def _matched(paths: Sequence[str], by_name: Mapping[bytes, T], index: str) -> list[T]:
    """What is listed for each file, by the end of its path, since the set may have moved."""
    locations = list(map(location, paths))
    parts = [os.fsencode(each).split(b"/") for each in locations]
    # One root for all comes first: `x/a/0.tar` is `0.tar` under `x/a`, and `a/0.tar` under `x`.
    for depth in range(common_start(locations).count("/") + 1):
        if all(b"/".join(each[depth:]) in by_name for each in parts):
            return [by_name[b"/".join(each[depth:])] for each in parts]
    found = []
    for path, each in zip(paths, parts, strict=True):
        ends = (b"/".join(each[depth:]) for depth in range(len(each)))
        if (name := next((end for end in ends if end in by_name), None)) is None:
            example = os.fsdecode(next(iter(by_name), b""))
            raise FeedlineError(
                f"{shown(path)} is not in the index {shown(index)}, which lists {len(by_name):,} "
                f"by names such as {example!r}. Leave the file out, or write the index again."
            )
        found.append(by_name[name])
    return found


def _without_side_files(paths: Sequence[str]) -> list[str]:
    """A glob such as `train*` matches what lies beside the records too."""
    sides = {side for path in paths for side in dali.index_names(path)}
    for path in paths:
        if tfds.SHARD_NAME.fullmatch(_name(path)):
            sides.add(posixpath.dirname(path))
    return [
        path
        for path in paths
        if path not in sides
        and not (posixpath.dirname(path) in sides and path.endswith(tfds.METADATA_SUFFIXES))
    ]


def _offsets_beside(path: str) -> Offsets | None:
    names = [*dict.fromkeys(dali.index_names(path))]
    found = for_files(stat_if_there, names, names)
    return next((Offsets(number) for number, file in enumerate(found) if file), None)


def _tfds_counts(folders: Sequence[str]) -> dict[str, tfds.Counts]:
    @functools.cache
    def read(folder: str) -> tfds.Counts:
        path = f"{folder}/{tfds.INFO_NAME}"
        return tfds.read_counts(read_files([path])[0]) if stat_if_there(path) else {}

    if not folders or (is_remote(folders[0]) and not read(folders[0])):
        return {}
    return dict(zip(folders, for_files(read, folders, folders), strict=True))


def _counted(shard: wids.Shard, index: str) -> Sidecar:
    return Counted(shard.samples, shard.size, ascii(_name(location(index)))[1:-1])


def _name(path: str) -> str:
    return path.rpartition("/")[2]
