"""Any object with `__len__` and `__getitem__`, such as a torch dataset."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.code.causes import redacted, summary
from feedline.code.mappings import OwnMappings
from feedline.core.errors import FeedlineError, UsageError
from feedline.core.nested import Columns
from feedline.dataset.dataset import Dataset
from feedline.pipeline.kinds import IndexedPipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Places, Scanned, Source
from feedline.stages.map import Lookup


def source(obj: Any) -> Dataset:
    """Make a dataset of anything that has a length and can be indexed, such as a torch dataset.

    Args:
        obj: The object whose items `obj[0]` to `obj[len(obj) - 1]` are the samples. Workers get a
            copy of it, and each call is seeded as a `map` function is.
    """
    kind = type(obj).__name__
    if isinstance(obj, str | bytes):
        raise UsageError(f"source needs a dataset, not a {kind}. For files, use another source.")
    if isinstance(obj, Dataset):
        raise UsageError("source got a Dataset of Feedline's own. Use that as it is.")
    if isinstance(obj, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())):
        raise UsageError(
            f"source needs a map-style dataset, and {kind} can only be iterated. Give it to "
            "fl.iterable, or its files and the code that reads one to fl.files(files, reader)."
        )
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise UsageError(
            f"source needs an object with __len__ and __getitem__, which {kind} lacks. Pass a "
            "map-style dataset or a list."
        )
    if isinstance(obj, Mapping) and obj and 0 not in obj:
        raise UsageError(
            f"source needs samples numbered from 0, but this {kind} has keys such as "
            f"{next(iter(obj))!r}. Pass one of its splits, or pass columns to fl.arrays."
        )
    indexes = _Indexes(obj)
    mappings = OwnMappings(is_strict=isinstance(obj, np.ndarray))  # As for `arrays`.
    lookup = Lookup(indexes.get, f"{kind}.__getitem__", mappings=mappings)
    return Dataset(IndexedPipeline(indexes, sample_transforms=(lookup,)))


@dataclass(frozen=True, eq=False)
class _Indexes(Source):
    """Gives only the numbers. Looking them up is user's code, and so a `Map` like any other."""

    obj: Any

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        return [Scanned(self.live_count(), b"")]

    def live_count(self) -> int:
        try:
            return len(self.obj)
        except Exception as error:
            raise FeedlineError(
                f"len() of the {type(self.obj).__name__} given to source raised "
                f"{summary(error)}. Make it return the number of samples."
            ) from redacted(error)

    def fetch(self, places: Places) -> list[int]:
        indexes: list[int] = places.indexes.tolist()
        return indexes

    def parse(self, records: list[int]) -> Columns:
        return records

    def get(self, index: int) -> Any:
        # Never `__getitems__`: with one call for many, a sample's draws would depend on its batch.
        return self.obj[index]
