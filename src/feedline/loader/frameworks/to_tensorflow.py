"""Batches as TensorFlow tensors."""

import functools
from typing import Any

from feedline.core.buffers import Array
from feedline.core.errors import UsageError
from feedline.loader.frameworks.target import (
    Arrival,
    Target,
    copier,
    each_array,
    imported,
    no_such_type,
)
from feedline.planning.plan import Position

# TensorFlow accepts memory that is aligned less, and then aborts the process in the first kernel.
_ALIGNMENT = 64


class TensorFlowTarget(Target):
    def __init__(self, device: Any) -> None:
        self._tf = imported("tensorflow", "to='tensorflow'")
        self._device, self._copier = device, copier()

    def send(self, batch: Any, step: Position) -> Arrival:
        tensors = functools.partial(each_array, batch, self._on_host)
        if self._device is None:
            return tensors
        return self._copier.submit(self._copy, batch, self._device_name).result

    def _copy(self, batch: Any, device: str) -> Any:
        with self._tf.device(device):
            return each_array(batch, lambda *field: self._tf.identity(self._on_host(*field)))

    def _on_host(self, array: Array, name: str) -> Any:
        can_share = array.size and array.flags.c_contiguous and array.dtype.kind != "c"
        try:
            if can_share and array.ctypes.data % _ALIGNMENT == 0:
                return self._tf.experimental.dlpack.from_dlpack(array.__dlpack__())
            return self._tf.convert_to_tensor(array)
        except (BufferError, ValueError):
            raise no_such_type("TensorFlow", array, name) from None

    @functools.cached_property
    def _device_name(self) -> str:
        """Found at first use, since listing the devices ends the time for configuring them."""
        names: list[str] = [device.name for device in self._tf.config.list_logical_devices()]
        parse = self._tf.DeviceSpec.from_string
        try:
            wanted = parse(getattr(self._device, "name", self._device))
        except (AttributeError, TypeError, ValueError):
            wanted = None
        # TensorFlow itself would put the tensors of a device that it lacks on the CPU.
        for name in names if wanted and wanted.device_type else ():
            if parse(name).make_merged_spec(wanted) == parse(name):
                return name
        raise UsageError(
            f"TensorFlow has no device={self._device!r}. Pass one of {', '.join(names)}."
        )
