"""Feedline feeds machine-learning trainers the same bytes through any fault.

The names in `__all__`, and those in `feedline.image.__all__`, are public. All else is private.
"""

from feedline import image
from feedline.core.errors import FeedlineError
from feedline.core.settings import VERSION
from feedline.loader.loader import Loader
from feedline.pipeline.dataset import Dataset
from feedline.pipeline.source import Streaming
from feedline.service.local import Service
from feedline.sources.arrays import arrays
from feedline.sources.byte_windows import byte_windows
from feedline.sources.concat import concat
from feedline.sources.files import files
from feedline.sources.image_folder import image_folder
from feedline.sources.indexable import source
from feedline.sources.names import file_list
from feedline.sources.parquet import parquet
from feedline.sources.text import jsonl, text_lines
from feedline.sources.tfrecord import tfrecord
from feedline.sources.webdataset import webdataset

__version__ = VERSION

__all__ = [
    "Dataset",
    "FeedlineError",
    "Loader",
    "Service",
    "Streaming",
    "arrays",
    "byte_windows",
    "concat",
    "file_list",
    "files",
    "image",
    "image_folder",
    "jsonl",
    "parquet",
    "source",
    "text_lines",
    "tfrecord",
    "webdataset",
]
