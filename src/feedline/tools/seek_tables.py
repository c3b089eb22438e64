"""Make the seek tables of a dataset's JPEGs ahead, in this host's cache."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.core.errors import UsageError
from feedline.core.progress import with_progress
from feedline.core.settings import cache_limit, size_text
from feedline.core.text import counted
from feedline.image import _kernel, jpeg
from feedline.image.seek_tables import SHARE_OF_CACHE, SeekTables
from feedline.loader.loader import Loader
from feedline.sources.image_folder import image_folder
from feedline.sources.parquet import parquet
from feedline.sources.tfrecord import tfrecord
from feedline.sources.webdataset import webdataset
from feedline.tools.recognise import Found
from feedline.tools.terminal import say

_SOURCES: dict[str, Any] = {s.__name__: s for s in (image_folder, parquet, tfrecord, webdataset)}


def check(found: Found) -> None:
    if found.kind.source not in _SOURCES:
        raise UsageError(f"{found.kind.title} hold no JPEGs. Drop --seek-tables.")


def make_seek_tables(found: Found, workers: int | None, **options: Any) -> None:
    began = time.monotonic()
    data = _SOURCES[found.kind.source](found.files, **options).batch(64, collate=_make_tables)
    with Loader(data, workers=workers, rank=0, world_size=1) as loader:
        totals = sum(with_progress(iter(loader), len(loader), "Reading"), np.zeros(3, np.int64))
    jpegs, tables, size = totals.tolist()
    say(
        f"Made seek tables for {tables:,} of {counted(jpegs, 'JPEG')} ({size_text(size)}) in "
        f"{time.monotonic() - began:.1f} s",
        bold=True,
    )
    if tables < jpegs:
        say("The others are progressive or unusual, and are always decoded whole.")
    if size > SHARE_OF_CACHE * cache_limit():
        needed = size_text(1.3 * size / SHARE_OF_CACHE)
        say(f"The cache keeps only the last of them. Raise FEEDLINE_CACHE_SIZE to {needed}.")


def _make_tables(samples: list[Any]) -> Any:
    with contextlib.closing(SeekTables()) as tables:
        made = [tables.of(data, _kernel.seek_table) or b"" for data in _jpegs(samples)]
        tables.save()
    return np.array([len(made), sum(map(bool, made)), sum(map(len, made))])


def _jpegs(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes) and value.startswith(jpeg.SIGNATURE):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _jpegs(item)
