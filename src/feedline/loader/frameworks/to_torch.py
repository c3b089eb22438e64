"""Batches as torch tensors."""

from typing import Any

import numpy as np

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


def torch_target(device: Any) -> Target:
    torch = imported("torch", "to='torch'")
    try:
        chosen = torch.device("cpu" if device is None else device)
        if chosen.type != "cuda":  # Trying CUDA would take memory on a GPU, perhaps another rank's.
            torch.empty(0, device=chosen)
    except Exception as error:  # Each backend has its own way to be absent.
        raise UsageError(
            f"torch cannot use device={device!r}: {str(error).splitlines()[0]:.200}. Pass a "
            "torch.device that this machine has, or its name, such as 'cuda:0' or 'cpu'."
        ) from error
    if chosen.type != "cuda":
        return _Plain(torch, chosen)
    if (count := torch.cuda.device_count()) <= (chosen.index or 0):
        raise UsageError(
            f"Got device={device!r}, but torch {torch.__version__} finds {count} CUDA devices. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or pass another device, such as 'cpu'."
        )
    return _Cuda(torch, chosen)


class _Plain(Target):
    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device

    def send(self, batch: Any, step: Position) -> Arrival:
        # The copy blocks, since not every backend keeps the source of one that does not.
        tensors = each_array(batch, lambda *field: _view(self._torch, *field).to(self._device))
        return lambda: tensors


class _Cuda(Target):
    """Through pinned memory, on a stream of its own, so that copies overlap the model's kernels."""

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device, self._copier = torch, device, copier()
        self._stream: Any = None

    def send(self, batch: Any, step: Position) -> Arrival:
        # A bare "cuda" is this thread's current device, which is often set after a loader is made.
        if self._stream is None:
            self._stream = self._torch.cuda.Stream(self._device)
        copying = self._copier.submit(self._copy, batch)
        return lambda: self._hand_over(*copying.result())

    def _copy(self, batch: Any) -> tuple[Any, list[Any], Any]:
        torch, stream, tensors = self._torch, self._stream, []

        def copy(array: Array, name: str) -> Any:
            # Pinning copies, which frees the slot. torch keeps a pinned block until it is read.
            # NumPy does it: torch's own copy would start a thread on each of the workers' cores.
            dtype = _view(torch, array, name).dtype
            pinned = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
            np.copyto(pinned.numpy(), array)
            tensors.append(pinned.to(stream.device, non_blocking=True))
            return tensors[-1]

        torch.cuda.set_device(stream.device)  # Or this thread would open a context on GPU 0.
        with torch.cuda.stream(stream):
            return each_array(batch, copy), tensors, stream.record_event()

    def _hand_over(self, batch: Any, tensors: list[Any], copied: Any) -> Any:
        trainers = self._torch.cuda.current_stream(self._stream.device)
        trainers.wait_event(copied)
        for tensor in tensors:
            # Or a later copy could be given this memory while kernels that read it are queued.
            tensor.record_stream(trainers)
        return batch


def _view(torch: Any, array: Array, name: str) -> Any:
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise no_such_type("torch", array, name) from None
