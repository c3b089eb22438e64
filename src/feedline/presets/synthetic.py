"""Samples that cost next to nothing, to show by contrast what the real ones cost."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.core.buffers import Array
from feedline.core.nested import Columns
from feedline.order.keys import hashes, root_key
from feedline.pipeline.request import Part
from feedline.pipeline.source import Places, Scanned, Source


@dataclass(frozen=True, eq=False)
class Synthetic(Source):
    """One image of noise, with each label in turn."""

    count: int
    shape: tuple[int, int, int]
    num_classes: int

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        return [Scanned(self.count, b"synthetic")]

    def fetch(self, places: Places) -> Array:
        return places.indexes

    def parse(self, records: Array) -> Columns:
        images = _noise(self.shape).repeat(len(records), axis=0)
        return {"image": images, "label": records % self.num_classes}


@functools.lru_cache(maxsize=4)
def _noise(shape: tuple[int, int, int]) -> Array:
    words = hashes(int(np.prod(shape)), root_key(0, "synthetic"))
    return words.astype(np.uint8).reshape(1, *shape)
