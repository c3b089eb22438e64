"""Feedline feeds machine-learning trainers the same bytes through any fault.

The names in `__all__`, and those in `feedline.image.__all__`, are public. All else is private.
"""

from feedline import image
from feedline.core.errors import FeedlineError
from feedline.core.settings import VERSION
from feedline.loader.loader import Loader
from feedline.pipeline.dataset import Dataset
from feedline.service.local import Service
from feedline.sources.arrays import arrays
from feedline.sources.image_folder import image_folder
from feedline.sources.indexable import source
from feedline.sources.webdataset import webdataset

__version__ = VERSION

__all__ = [
    "Dataset",
    "FeedlineError",
    "Loader",
    "Service",
    "arrays",
    "image",
    "image_folder",
    "source",
    "webdataset",
]
