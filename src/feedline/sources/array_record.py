"""The files that Grain reads."""

from feedline.dataset.dataset import Dataset
from feedline.formats.array_record import ArrayRecords
from feedline.pipeline.source import Streaming
from feedline.sources.indexed_files import IndexedFiles
from feedline.sources.names import Files


def array_record(files: Files, *, stream: bool | Streaming = False) -> Dataset:
    """`{"record": bytes}` for each record. Files written with `group_size:1` shuffle fastest."""
    return IndexedFiles.dataset(files, ArrayRecords(), stream)
