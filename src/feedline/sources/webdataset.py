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
    """Samples from tar shards, which may be compressed.

    A sample has a field for each extension, and `__key__`. `fields` picks and renames them, as in
    `{"image": "jpg;png", "label": "cls"}`: the first extension present is used, and the rest of
    the sample is not read. `key_ends="last_dot"` is for files with names like `mix 2.0.mp3`.
    """
    one_of("key_ends", key_ends, ("first_dot", "last_dot"))
    names = stored_names(fields, "extensions", {"image": "jpg;png", "label": "cls"})
    selection = {
        name: tuple(choice.strip().lstrip(".").lower() for choice in choices.split(";"))
        for name, choices in (names or {}).items()
    }
    shards = Shards if key_ends == "first_dot" else DottedShards
    return record_files(files, shards(selection), stream=stream, index=index)
