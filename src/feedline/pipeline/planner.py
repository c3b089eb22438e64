"""Turns one rank's positions into requests, by arithmetic alone: any step costs the same."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from feedline.core.errors import UsageError
from feedline.order.keys import Words
from feedline.order.slices import rank_positions, step_count
from feedline.pipeline.manifest import Manifest
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.reorder import Order
from feedline.pipeline.request import Request, Step

# NumPy's cost per call outweighs its cost per element until arrays are about this long.
_POSITIONS_AT_ONCE = 4096


def _global_size(pipeline: Pipeline, world_size: int) -> int:
    """Samples in one step of all ranks. Unbatched samples are dealt in turn, one to a rank."""
    batch = pipeline.batch
    if batch is None:
        return world_size
    if batch.size is not None:
        return batch.size * world_size
    assert batch.global_size is not None
    if batch.global_size % world_size:
        raise UsageError(
            f"global_size={batch.global_size} cannot be divided among {world_size} ranks. "
            f"Choose a multiple of {world_size}."
        )
    return batch.global_size


class Plan:
    """The steps of any epoch, for one rank.

    Steps start `offset` samples into the epoch. That is 0, except in an epoch that is resumed with
    another global batch size, between two of the new steps.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        manifest: Manifest,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        offset: int = 0,
    ) -> None:
        self.manifest = manifest
        self._pipeline, self._seed, self._offset = pipeline, seed, offset
        self._rank, self._world_size = rank, world_size
        self._batch = pipeline.batch
        self._remainder = self._batch.remainder if self._batch else None
        self.global_size = _global_size(pipeline, world_size)
        self._samples = Order(pipeline.sample_order, manifest.length, seed)
        self.dropped = 0
        self._shifted: dict[int, Plan] = {}
        self._steps = Order(pipeline.step_order, self._count_batches(), seed)
        self.steps = self._steps.length  # None if endless.

    def has_position(self, samples: int) -> bool:
        if self.steps is None:
            return True
        return samples <= max(self._samples.length or 0, self.steps * self.global_size)

    def through(self, samples: int) -> "Plan":
        """The plan in which a step begins after this many samples."""
        if (offset := samples % self.global_size) == self._offset:
            return self
        if offset not in self._shifted:  # The loader asks at every step.
            ranks = (self._rank, self._world_size)
            self._shifted[offset] = Plan(self._pipeline, self.manifest, self._seed, *ranks, offset)
        return self._shifted[offset]

    def requests(
        self, epoch: int, first_step: int, block: Callable[[], int] = lambda: 1
    ) -> Iterator[Request]:
        """The rest of an epoch: a request for each batch, or for each `block()` lone samples."""
        chunk = max(1, _POSITIONS_AT_ONCE * self._world_size // self.global_size)
        for start in itertools.count(first_step, chunk):
            stop = start + chunk if self.steps is None else min(start + chunk, self.steps)
            if start >= stop:
                return
            yield from self._chunk(epoch, np.arange(start, stop, dtype=np.uint64), block)

    def _chunk(self, epoch: int, steps: Words, block: Callable[[], int]) -> Iterator[Request]:
        steps, step_passes = self._steps.locate(steps, np.full_like(steps, epoch))
        positions = rank_positions(steps, self.global_size, self._rank, self._world_size)
        positions += np.uint64(self._offset)  # (steps, size)
        size = positions.shape[1]
        valid = np.full(len(steps), size)
        if (length := self._samples.length) is not None:
            valid = (positions < length).sum(axis=1)
            positions %= np.uint64(length)  # Padding is real samples, from the epoch's start.
        records, passes = self._samples.locate(positions.ravel(), step_passes.repeat(size))
        if self._batch is None:
            done = 0
            while done < len(records):
                rows = slice(done, done := done + block())
                yield self._request(records[rows], passes[rows], None)
            return
        for row, (number, pass_number, real) in enumerate(
            zip(steps.tolist(), step_passes.tolist(), valid.tolist(), strict=True)
        ):
            rows = slice(row * size, row * size + (size if self._remainder == "pad" else real))
            step = Step(number, pass_number, self._rank, real)
            yield self._request(records[rows], passes[rows], step)

    def _request(self, records: Words, passes: Words, step: Step | None) -> Request:
        parts = self.manifest.parts_holding(records)
        return Request("read", parts, self._seed, records.tobytes(), passes.tobytes(), step)

    def _count_batches(self) -> int | None:
        if self._samples.length is None:
            return None
        length = max(0, self._samples.length - self._offset)
        multiple_of = self._batch.multiple_of if self._batch else 1
        drop = self._remainder == "drop"
        steps = step_count(length, self.global_size, drop=drop, multiple_of=multiple_of)
        if drop:
            self.dropped = length - steps * self.global_size
        elif self._remainder != "pad":
            self._check_kept_remainder(length, steps)
        return steps

    def _check_kept_remainder(self, length: int, steps: int) -> None:
        choose = "Pass remainder='drop' or remainder='pad' to batch"
        if self._world_size > 1 and length % self.global_size:
            if self._batch is None:
                even = length - length % self._world_size
                choose = f"Add take({even}), or batch with remainder='drop' or remainder='pad'"
            raise UsageError(
                f"{length} samples do not divide into steps of {self.global_size}, so the "
                f"{self._world_size} ranks would not all take the same steps. {choose}."
            )
        if steps != (kept := step_count(length, self.global_size, drop=False)):
            raise UsageError(
                f"{length} samples make {kept} steps, which multiple_of does not divide. {choose}."
            )
