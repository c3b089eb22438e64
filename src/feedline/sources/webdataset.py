"""WebDataset shards: tar files in which the files with one stem are one sample."""

from typing import Literal

from feedline.core.errors import one_of
from feedline.dataset.dataset import Dataset
from feedline.formats.webdataset import DottedShards, Shards
from feedline.pipeline.source import Streaming
from feedline.sources.fields import Fields, stored_names
from feedline.sources.names import Files
from feedline.sources.records import record_files
from feedline.storage.listing.listing import PathLike


def webdataset(
    files: Files,
    fields: Fields = None,
    *,
    key_ends: Literal["first_dot", "last_dot"] = "first_dot",
    stream: bool | Streaming = False,
    index: PathLike | None = None,
) -> Dataset:
    """Read samples from WebDataset tar shards, which may be compressed.

    Files that share a key make one sample, which has a field for each extension and the field
    `__key__`. Labels (`cls`), text (`txt`), JSON, MessagePack, CBOR and NumPy files are decoded.
    Everything else, including images, stays as bytes.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.tar`, a list of
            those, or a `file_list`.
        fields: A list of the extensions to read, or a dict that also renames them, such as
            `{"image": "jpg;png", "label": "cls"}`. Among extensions separated by semicolons, the
            first one present is used. By default all are read.
        key_ends: Where the key ends in a file's name, at the `"first_dot"` or the `"last_dot"`. The
            latter suits names such as `mix 2.0.mp3`.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
        index: The path or URL of a file that `feedline index` wrote, which saves the scan.
    """
    one_of("key_ends", key_ends, ("first_dot", "last_dot"))
    names = stored_names(fields, "extensions", {"image": "jpg;png", "label": "cls"})
    selection = {
        name: tuple(choice.strip().lstrip(".").lower() for choice in choices.split(";"))
        for name, choices in (names or {}).items()
    }
    shards = Shards if key_ends == "first_dot" else DottedShards
    return record_files(files, shards(selection), stream=stream, index=index)
