"""Processes that join their batches into one JAX array must agree on its shape.

JAX takes that on trust. So each process posts its shapes at JAX's coordinator, and reads those of
its two neighbours. A collective would hang a process that looks at a batch alone. Here it only
stops waiting, and the neighbour makes the comparison when it gets to that step.
"""

import collections
import contextlib
import sys
from collections.abc import Iterable
from typing import Any

import xxhash

from feedline.core.errors import FeedlineError, UsageError
from feedline.loader.frameworks.target import each_array
from feedline.planning.plan import Plan, Position

_WAIT_MS = 5000
_KEPT_STEPS = 256

_made: collections.Counter[str] = collections.Counter()


class ShapeCheck:
    def __init__(self, plan: Plan, devices: Iterable[Any]) -> None:
        processes = sorted({device.process_index for device in devices})
        self._jax = sys.modules["jax"]
        state = self._jax._src.distributed.global_state
        if state.client is None:
            raise UsageError(
                f"These batches form one array over {len(processes)} processes, which need JAX's "
                "coordinator to compare their shapes. Call jax.distributed.initialize() first."
            )
        self._store, self._own = state.client, self._jax.process_index()
        at = processes.index(self._own)
        self._neighbours = {*processes[max(0, at - 1) : at + 2]} - {self._own}
        self._behind: set[int] = set()
        self._posted: collections.deque[str] = collections.deque()
        # The same loader in each process: the nth that has this data, in this order.
        order = (plan.survey.manifest.digest, plan.describe_order())
        name = xxhash.xxh64_hexdigest(repr(order).encode())
        _made[name] += 1
        self._name = f"feedline/{name}/{_made[name]}"

    def compare(self, batch: Any, step: Position) -> None:
        fields: list[str] = []
        each_array(batch, lambda array, name: fields.append(f"{name} as {array.shape}"))
        ours, key = "\n".join(sorted(fields)), f"{self._name}/{step.epoch}/{step.samples}"
        self._post(f"{key}/{self._own}", ours)
        for other in self._neighbours:
            if (theirs := self._read(key, other)) not in (None, ours):
                raise FeedlineError(
                    f"Process {self._own} has {_differing(ours, theirs)}, and process {other} has "
                    f"{_differing(theirs, ours)}. Their batches form one JAX array, so the shapes "
                    "must be equal. Pad to a fixed length."
                )

    def _post(self, key: str, shapes: str) -> None:
        self._store.key_value_set(key, shapes, allow_overwrite=True)
        if key not in self._posted:
            self._posted.append(key)
        if len(self._posted) > _KEPT_STEPS:
            self._store.key_value_delete(self._posted.popleft())

    def _read(self, key: str, other: int) -> Any:
        with contextlib.suppress(self._jax.errors.JaxRuntimeError):  # It is not there yet.
            if other in self._behind:
                shapes = self._store.key_value_try_get(f"{key}/{other}")
            else:
                shapes = self._store.blocking_key_value_get(f"{key}/{other}", _WAIT_MS)
            self._behind.discard(other)
            return shapes
        self._behind.add(other)
        return None


def _differing(shapes: str, others: str) -> str:
    lines = [line for line in shapes.splitlines() if line not in others.splitlines()]
    return ", ".join(lines) or "no such field"
