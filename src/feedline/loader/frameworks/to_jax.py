"""Batches as JAX arrays.

`device_put` returns before its copy is done, and holds the source until then. On a CPU it shares
memory that is aligned to 64 bytes, as a slot is, and holds the source for good.
"""

import warnings
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, UsageError
from feedline.loader.frameworks.jax_shapes import ShapeCheck
from feedline.loader.frameworks.model_parallel import replica_holding
from feedline.loader.frameworks.target import (
    Arrival,
    Target,
    copier,
    each_array,
    imported,
    no_such_type,
)
from feedline.planning.plan import Plan, Position

_KEEP_64_BITS = "call jax.config.update('jax_enable_x64', True)"


class JaxTarget(Target):
    def __init__(self, device: Any) -> None:
        self._jax = jax = imported("jax", "to='jax'")
        if not (device is None or isinstance(device, jax.Device | jax.sharding.Sharding)):
            raise UsageError(
                f"JAX cannot use device={device!r}. Pass one of jax.local_devices(), or a "
                "Sharding, such as NamedSharding(mesh, PartitionSpec('data'))."
            )
        if isinstance(device, jax.Device) and device not in device.client.local_devices():
            raise UsageError(
                f"device={device!r} belongs to process {device.process_index}. Pass one of "
                "jax.local_devices(), or a Sharding."
            )
        self._device: Any = device
        self._asker = copier()
        self._is_global = not getattr(device, "is_fully_addressable", True)
        self._rank, self._world_size = 0, 1
        self._shapes: ShapeCheck | None = None
        self._rounded: set[str] = set()
        self._checked: set[tuple[int, ...]] = set()

    def begin(self, plan: Plan) -> None:
        self._rank, self._world_size = plan.rank, plan.world_size
        if self._is_global and plan.world_size > 1 and not self._shapes:
            self._shapes = ShapeCheck(plan, self._device.device_set)

    def send(self, batch: Any, step: Position) -> Arrival:
        compared = self._shapes and self._asker.submit(self._shapes.compare, batch, step)
        arrays = each_array(batch, lambda array, name: self._put(self._narrowed(array, name), name))
        return lambda: (compared and compared.result()) or arrays

    def _put(self, array: Array, name: str) -> Any:
        jax, device = self._jax, self._device
        is_global, world_size = self._is_global, self._world_size
        shape = array.shape
        if is_global and shape:
            # Left to guess this, JAX would take the ranks' different rows for copies of each other.
            shape = (shape[0] * world_size, *shape[1:])
        try:
            if is_global and not shape and world_size > 1:
                raise ValueError("it has no first axis, along which to join the ranks")
            if is_global:
                self._check_replicas(shape)
                return jax.make_array_from_process_local_data(device, array, shape)
            return jax.device_put(array, device)
        except TypeError:
            raise no_such_type("JAX", array, name) from None
        except ValueError as error:
            ranks = f" on each of {world_size} ranks" if is_global else ""
            raise FeedlineError(
                f"JAX cannot lay {name}, of shape {array.shape}{ranks}, over {device}: {error}\n"
                "Shard the first axis, choose a batch size that its devices divide, and pass "
                "remainder='drop' or remainder='pad' to batch."
            ) from error

    def _check_replicas(self, shape: tuple[int, ...]) -> None:
        if self._world_size == 1 or shape in self._checked:
            return
        places = self._device.devices_indices_map(shape)
        rows = ((device.process_index, index[0].start) for device, index in places.items())
        replica = replica_holding(rows, self._jax.process_index(), "this sharding")
        if replica and replica[:2] != (self._rank, self._world_size):
            raise ValueError(
                "several processes hold the same rows, so the loader in this one needs "
                f"rank={replica.number} and world_size={replica.copies}"
            )
        self._checked.add(shape)

    def _narrowed(self, array: Array, name: str) -> Array:
        """Unless told to keep 64 bits, JAX cuts them to 32, and says nothing of what is lost."""
        dtype = self._jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype == array.dtype:
            return array
        with np.errstate(over="ignore", under="ignore"):
            narrow = array.astype(dtype)
        is_integer = array.dtype.kind in "iu"
        lost = narrow != array if is_integer else _is_more_than_rounded(array, narrow)
        if lost.any():
            raise FeedlineError(
                f"In {name}, the value {array[lost][0]} does not fit in {dtype}, to which JAX "
                f"narrows {array.dtype}. Convert or drop the field with map, or {_KEEP_64_BITS}."
            )
        if not (is_integer or name in self._rounded or np.array_equal(narrow, array, True)):
            self._rounded.add(name)
            warnings.warn(
                f"JAX rounds {name} from {array.dtype} to {dtype}. Make it {dtype} with map, or "
                f"{_KEEP_64_BITS}.",
                stacklevel=2,
            )
        return narrow


def _is_more_than_rounded(wide: Array, narrow: Array) -> Array:
    """Overflow, or a change by a whole unit in what may be an id, a count or a time."""
    with np.errstate(invalid="ignore"):
        moved = (abs(narrow - wide) >= 1) & (abs(wide) <= 2**53)
    lost: Array = moved | (np.isinf(narrow) & np.isfinite(wide))
    return lost
