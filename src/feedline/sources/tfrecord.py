"""TFRecord files of Examples, SequenceExamples or any bytes."""

from collections.abc import Collection

from feedline.core.errors import UsageError, one_of
from feedline.dataset.dataset import Dataset
from feedline.formats.tfrecord import TFRecords
from feedline.pipeline.source import Streaming
from feedline.sources.fields import Fields, stored_names
from feedline.sources.names import Files
from feedline.sources.records import record_files
from feedline.storage.listing.listing import PathLike


def tfrecord(
    files: Files,
    fields: Fields = None,
    ragged: Collection[str] = (),
    *,
    parse: bool = True,
    stream: bool | Streaming = False,
    index: PathLike | None = None,
) -> Dataset:
    """Read the Examples or SequenceExamples in TFRecord files. TensorFlow is not needed.

    Each feature becomes a field of int64, float32 or bytes. A feature with exactly one value
    becomes a scalar.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.tfrecord`, a
            list of those, or a `file_list`.
        fields: A list of the features to read, or a dict that also renames them, such as
            `{"image": "image/encoded"}`. By default all are read.
        ragged: The fields whose length varies. They stay arrays or lists even when they have one
            value.
        parse: If false, records are not parsed, and each sample is `{"record": bytes}`.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
        index: The path or URL of a file that `feedline index` wrote, which saves the scan.
    """
    one_of("parse", parse, (True, False))
    names = stored_names(fields, "names", {"image": "image/encoded"})
    if not isinstance(ragged, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in ragged
    ):
        raise UsageError(f"ragged={ragged!r} is not allowed. Pass a list of fields' names.")
    if not parse and (names or ragged):
        raise UsageError("With parse=False a record has no features. Leave out fields and ragged.")
    if names and (unknown := sorted(set(ragged) - set(names))):
        raise UsageError(
            f"ragged has {unknown[0]!r}, which is not one of the fields {list(names)}. Use the "
            "name that it has in a sample."
        )
    records = TFRecords(names, frozenset(ragged), raw=not parse)
    return record_files(files, records, stream=stream, index=index)
