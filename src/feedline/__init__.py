"""Feedline feeds machine-learning trainers the same bytes through any fault.

The names in `__all__`, here and in the packages that it names, are public. All else is private.
"""

import importlib
from typing import TYPE_CHECKING

from feedline import image
from feedline.core.errors import FeedlineError
from feedline.core.settings import VERSION
from feedline.loader.for_keras import for_keras
from feedline.loader.for_transformers import TrainerMixin
from feedline.loader.loader import Loader
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.source import Streaming
from feedline.service.local import Service
from feedline.sources.arrays import arrays
from feedline.sources.byte_windows import byte_windows
from feedline.sources.files import files
from feedline.sources.image_folder import image_folder
from feedline.sources.indexable import source
from feedline.sources.joining import concat, mix
from feedline.sources.names import file_list
from feedline.sources.parquet import parquet
from feedline.sources.text import jsonl, text_lines
from feedline.sources.tfrecord import tfrecord
from feedline.sources.webdataset import webdataset

if TYPE_CHECKING:
    from feedline import broadcast, presets
else:

    def __getattr__(name: str) -> object:
        # Every worker imports this package, and few of them need these.
        if name in ("broadcast", "presets"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = VERSION

__all__ = [
    "Dataset",
    "FeedlineError",
    "Loader",
    "Service",
    "Streaming",
    "TrainerMixin",
    "arrays",
    "broadcast",
    "byte_windows",
    "concat",
    "file_list",
    "files",
    "for_keras",
    "image",
    "image_folder",
    "jsonl",
    "mix",
    "parquet",
    "presets",
    "source",
    "text_lines",
    "tfrecord",
    "webdataset",
]
