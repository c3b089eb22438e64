"""Feedline feeds machine-learning trainers the same bytes through any fault.

Start with a source such as `image_folder`, `webdataset` or `jsonl`, which gives a `Dataset`. Add
stages with its methods, and loop over a `Loader` of the result. To keep a torch dataset as it is,
use `DataLoader` in place of torch's.

The names in `__all__`, here and in the packages that it names, are public. All else is private.
`__version__` is the release, as a string.
"""

import importlib
import logging
from typing import TYPE_CHECKING

from feedline.core.settings import VERSION
from feedline.core.text import make_printable

if TYPE_CHECKING:
    from feedline import audio, broadcast, image, presets, text
    from feedline.core.errors import FeedlineError
    from feedline.dataloader.loader import DataLoader
    from feedline.dataset.dataset import Dataset
    from feedline.loader.frameworks.for_keras import for_keras
    from feedline.loader.frameworks.for_transformers import TrainerMixin
    from feedline.loader.loader import Loader
    from feedline.pipeline.source import Streaming
    from feedline.service.service import Service
    from feedline.sources.array_record import array_record
    from feedline.sources.arrays import arrays
    from feedline.sources.arrow import arrow
    from feedline.sources.byte_windows import byte_windows
    from feedline.sources.coco import coco
    from feedline.sources.csv_files import csv
    from feedline.sources.files import files
    from feedline.sources.image_folder import audio_folder, image_folder, video_folder
    from feedline.sources.indexable import source
    from feedline.sources.iterable import iterable
    from feedline.sources.joining import concat, mix
    from feedline.sources.mds import mds
    from feedline.sources.names import file_list
    from feedline.sources.own_format import records
    from feedline.sources.parquet import parquet
    from feedline.sources.text import jsonl, text_lines
    from feedline.sources.tfrecord import tfrecord
    from feedline.sources.tokens import tokens
    from feedline.sources.webdataset import webdataset
else:
    # Each name is imported when it is first used: a worker or a command needs few of them.
    _HOMES = {
        "DataLoader": "dataloader.loader",
        "Dataset": "dataset.dataset",
        "FeedlineError": "core.errors",
        "Loader": "loader.loader",
        "Service": "service.service",
        "Streaming": "pipeline.source",
        "TrainerMixin": "loader.frameworks.for_transformers",
        "array_record": "sources.array_record",
        "arrays": "sources.arrays",
        "arrow": "sources.arrow",
        "audio_folder": "sources.image_folder",
        "byte_windows": "sources.byte_windows",
        "coco": "sources.coco",
        "concat": "sources.joining",
        "csv": "sources.csv_files",
        "file_list": "sources.names",
        "files": "sources.files",
        "for_keras": "loader.frameworks.for_keras",
        "image_folder": "sources.image_folder",
        "iterable": "sources.iterable",
        "jsonl": "sources.text",
        "mds": "sources.mds",
        "mix": "sources.joining",
        "parquet": "sources.parquet",
        "records": "sources.own_format",
        "source": "sources.indexable",
        "text_lines": "sources.text",
        "tfrecord": "sources.tfrecord",
        "tokens": "sources.tokens",
        "video_folder": "sources.image_folder",
        "webdataset": "sources.webdataset",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)

    def __dir__() -> list[str]:
        from importlib.util import find_spec

        absent = () if find_spec("torch") else ("DataLoader",)  # `help` gets all that is listed.
        return [*(name for name in __all__ if name not in absent), "__version__"]


logging.getLogger("feedline").addFilter(make_printable)

__version__ = VERSION

__all__ = [
    "DataLoader",
    "Dataset",
    "FeedlineError",
    "Loader",
    "Service",
    "Streaming",
    "TrainerMixin",
    "array_record",
    "arrays",
    "arrow",
    "audio",
    "audio_folder",
    "broadcast",
    "byte_windows",
    "coco",
    "concat",
    "csv",
    "file_list",
    "files",
    "for_keras",
    "image",
    "image_folder",
    "iterable",
    "jsonl",
    "mds",
    "mix",
    "parquet",
    "presets",
    "records",
    "source",
    "text",
    "text_lines",
    "tfrecord",
    "tokens",
    "video_folder",
    "webdataset",
]
