"""Memory for batches: pooled, so that its pages stay warm, and shared between processes."""

import ctypes
import math
import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Allocate = Callable[[tuple[int, ...], DTypeLike], Array]

# Smaller arrays get memory of their own, so that a trainer that keeps its labels pins no slot.
POOLED_BYTES = 64 * 1024
MAX_SLOTS = 32

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def anonymous_file(size: int) -> int:
    """A descriptor of memory with no name: nothing can leak, and /dev/shm's size is no limit."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("feedline")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_file(descriptor: int, *, shared: bool) -> Bytes:
    """Map a whole file until its last view is gone. Unless `shared`, writes stay private.

    Python's `mmap` would hold a descriptor for each mapping, and there can be thousands.
    """
    size = os.fstat(descriptor).st_size
    sharing = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


def lend(memory: Bytes, size: int, returned: Callable[[], object]) -> Bytes:
    """View the start of `memory`, and call `returned` when that view and all its views are gone."""
    # NumPy points a view's `base` at the first array made from a foreign buffer: this one.
    loan = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(loan, returned).atexit = False
    return loan


def byte_size(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


class SlotPool:
    """Up to MAX_SLOTS numbered buffers, each reused once nothing refers to it."""

    def __init__(self, create: Callable[[int, int], Bytes]) -> None:
        self._create = create  # (slot, capacity) -> memory
        self._memory: dict[int, Bytes] = {}
        self._free: list[int] = []
        self._returned: deque[int] = deque()  # Any thread may add to it, at any moment.

    def borrow(self, size: int) -> tuple[int, Bytes] | None:
        """A slot and `size` bytes of it, or None while all are in use."""
        while self._returned:
            self._free.append(self._returned.popleft())
        if self._free:
            fitting = [slot for slot in self._free if self._memory[slot].size >= size]
            slot = min(fitting or self._free, key=lambda slot: self._memory[slot].size)
        elif len(self._memory) < MAX_SLOTS:
            slot = len(self._memory)
        else:
            return None
        if slot not in self._memory or self._memory[slot].size < size:
            # Room to grow is free, since pages that are never touched are never allocated.
            self._memory[slot] = self._create(slot, 1 << (size - 1).bit_length())
        if slot in self._free:
            self._free.remove(slot)
        return slot, lend(self._memory[slot], size, lambda: self._returned.append(slot))
