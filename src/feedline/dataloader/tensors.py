"""Tensors as arrays, which is how they travel, and how they are stacked in shared memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate

from feedline.core.buffers import POOLED_BYTES, Allocate, Array

# NumPy has no bfloat16 or float8, so all travel as integers of their size.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def is_plain(tensor: Any) -> bool:
    """Whether its class, its attributes and its numbers are all that there is to it."""
    kind = type(tensor)
    return (
        kind.__reduce_ex__ is torch.Tensor.__reduce_ex__
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def taken_apart(tensor: Any) -> tuple[Array, str, list[int]]:
    """A view of its numbers, its type, and the permutation that gives it its layout again."""
    tensor, order = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg(), []
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if tensor.permute(order).is_contiguous():  # Such as channels_last.
            tensor = tensor.permute(order)
        else:
            tensor, order = tensor.contiguous(), []
    array = tensor.view(_CARRIERS[tensor.itemsize]).numpy()
    return array, str(tensor.dtype), sorted(range(len(order)), key=order.__getitem__)


def put_together(array: Array, dtype: str, order: list[int]) -> Any:
    if not array.size:  # Its strides would be NumPy's, which torch's `view` refuses.
        return torch.empty(array.shape, dtype=_DTYPES[dtype], device="cpu")
    tensor = torch.from_numpy(array).view(_DTYPES[dtype])
    return tensor.permute(order) if order else tensor


def of_class(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    tensor = torch.Tensor.as_subclass(tensor, kind)
    vars(tensor).update(attributes)
    return tensor


class Memory:
    """Where one request's batches lie until they are sent."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._stacked: dict[tuple[int, int], Array] = {}  # By address and size.

    def own(self, array: Array) -> Array:
        """An array that nothing changes, though the dataset may fill its buffers again."""
        if array.nbytes >= POOLED_BYTES and array.flags.c_contiguous:
            stacked = self._stacked.pop((array.ctypes.data, array.nbytes), None)
            if stacked is not None:
                return stacked.reshape(-1).view(array.dtype).reshape(array.shape)
        copy = self._allocate(array.shape, array.dtype)
        copy[...] = array
        return copy

    def end_batch(self) -> None:
        self._stacked.clear()

    @contextlib.contextmanager
    def stacking(self) -> Iterator[None]:
        """`default_collate` stacks here, also within a function of the user's."""
        functions = collate.default_collate_fn_map
        if (former := functions.get(torch.Tensor)) is collate.collate_tensor_fn:
            functions[torch.Tensor] = self._stack
        try:
            yield
        finally:
            functions[torch.Tensor] = former

    def _stack(self, tensors: Any, *, collate_fn_map: Any = None) -> Any:
        """Torch's own makes a new file of shared memory each time, and pays for every page."""
        first = tensors[0]
        if first.is_nested or first.layout is not torch.strided:
            return collate.collate_tensor_fn(tensors)  # It refuses them.
        if first.nbytes * len(tensors) < POOLED_BYTES or not all(
            type(each) is torch.Tensor and each.dtype is first.dtype and is_plain(each)
            for each in tensors
        ):
            return torch.stack(tensors)
        array = self._allocate((first.nbytes * len(tensors),), np.uint8)
        self._stacked[array.ctypes.data, array.nbytes] = array
        stacked = torch.from_numpy(array).view(first.dtype).view(len(tensors), *first.shape)
        return torch.stack(tensors, out=stacked)
