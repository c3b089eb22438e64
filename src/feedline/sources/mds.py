"""A folder of Mosaic's shards. Its index.json counts the samples, which spares a scan."""

import posixpath
from dataclasses import dataclass

import msgspec

from feedline.core.errors import FeedlineError
from feedline.dataset.dataset import Dataset
from feedline.formats.base import Count, Size
from feedline.formats.mds import Mds
from feedline.pipeline.kinds import pipeline_of
from feedline.pipeline.source import Listed, Streaming
from feedline.sources.fields import Fields, stored_names
from feedline.sources.names import streaming_of
from feedline.sources.records import RecordFiles
from feedline.sources.sidecars import Counted, stat_if_there
from feedline.storage.archives.paths import as_folder
from feedline.storage.files import MissingError, read_files, shown
from feedline.storage.listing.listing import FileNames, PathLike, absolute

INDEX_NAME = "index.json"


def mds(folder: PathLike, fields: Fields = None, *, stream: bool | Streaming = False) -> Dataset:
    """Read the MDS shards of Mosaic's Streaming, and give each sample as a dict of its columns.

    JPEGs, PNGs and pickles stay as bytes. Mosaic's library is not needed.

    Args:
        folder: The folder, on a disk or at a URL, that holds `index.json` and the shards.
        fields: A list of the columns to read, or a dict `{name: stored name}` that also renames
            them. By default all are read.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
    """
    selection = stored_names(fields, "columns", {"image": "x"})
    format = Mds(tuple(selection.items()) if selection else None)
    path = absolute(folder).rstrip("/").removesuffix(f"/{INDEX_NAME}")
    return Dataset(pipeline_of(_Shards(FileNames.of([path]), format, streaming_of(stream))))


class _Stored(msgspec.Struct):
    basename: str
    bytes: Size


class _Shard(msgspec.Struct):
    format: str
    samples: Count
    raw_data: _Stored
    zip_data: _Stored | None = None
    compression: str | None = None


class _Index(msgspec.Struct):
    shards: list[_Shard]


@dataclass(frozen=True, eq=False)
class _Shards(RecordFiles):
    names: FileNames

    def list_parts(self) -> list[Listed]:
        folder = as_folder(self.names.names[0])
        shards = _listed_shards(index := f"{folder}/{INDEX_NAME}")
        stored = [shard.zip_data or shard.raw_data for shard in shards]
        # Mosaic's reader leaves the shards unpacked in its local folder, and deletes the others.
        if not stat_if_there(f"{folder}/{stored[0].basename}"):
            stored = [shard.raw_data for shard in shards]
        for shard, file in zip(shards, stored, strict=True):
            _check(shard, file, shown(index))
        paths = [f"{folder}/{file.basename}" for file in stored]
        if self.streaming:
            return self.listed(paths)
        return [
            Listed(path, self._note(Counted(shard.samples, file.bytes, INDEX_NAME)))
            for path, shard, file in zip(paths, shards, stored, strict=True)
        ]


def _listed_shards(index: str) -> list[_Shard]:
    try:
        shards = msgspec.json.decode(read_files([index])[0], type=_Index).shards
    except MissingError:
        raise MissingError(
            f"{shown(index)} does not exist. Pass the folder that MDSWriter wrote, which for a set "
            "with splits is that of one split. A writer that was not closed leaves no index."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FeedlineError(
            f"{shown(index)} is not an index of MDS shards ({error}). Copy it again."
        ) from None
    if not shards:
        raise FeedlineError(f"{shown(index)} lists no shards. Write the set again.")
    return shards


def _check(shard: _Shard, file: _Stored, index: str) -> None:
    if shard.format != "mds":
        cause = f"is in the format {shard.format!r}. Read those files with fl.jsonl or fl.csv"
    elif file is shard.zip_data and (shard.compression or "").startswith(("br", "snappy")):
        cause = (
            f"is compressed with {shard.compression}, which Feedline does not unpack. Write the "
            "set with compression='zstd', or replace the shards by unpacked ones"
        )
    elif posixpath.normpath(file.basename).partition("/")[0] in ("", ".."):
        cause = "lies outside its folder. Move the shards there"
    else:
        return
    raise FeedlineError(f"{index} lists {file.basename!r}, which {cause}.")
