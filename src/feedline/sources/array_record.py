"""The files that Grain reads."""

from feedline.dataset.dataset import Dataset
from feedline.formats.array_record import ArrayRecords
from feedline.pipeline.source import Streaming
from feedline.sources.indexed_files import IndexedFiles
from feedline.sources.names import Files


def array_record(files: Files, *, stream: bool | Streaming = False) -> Dataset:
    """Read ArrayRecord files, which Grain uses, and give `{"record": bytes}` for each record.

    Files that were written with `group_size:1` shuffle fastest.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.array_record`, a
            list of those, or a `file_list`.
        stream: If true or a `Streaming`, the result is a stream. The files are still indexed first.
    """
    return IndexedFiles.dataset(files, ArrayRecords(), stream)
