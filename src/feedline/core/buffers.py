"""Memory for batches: pooled, so that its pages stay warm, and shared between processes."""

import ctypes
import functools
import math
import mmap
import os
import tempfile
import weakref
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
_IDLE_BORROWS = 4 * MAX_SLOTS

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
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


def free_pages(memory: Bytes) -> None:
    """Give a shared mapping's pages back to the system, though other processes map it too."""
    if hasattr(mmap, "MADV_REMOVE"):
        _libc.madvise(memory.ctypes.data, memory.size, mmap.MADV_REMOVE)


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

    def __init__(
        self,
        create: Callable[[int, int], Bytes],
        discard: Callable[[Bytes], None] = lambda memory: None,
    ) -> None:
        self._create, self._discard = create, discard  # create(slot, capacity)
        self._memory: dict[int, Bytes] = {}
        self._lent: set[int] = set()
        self._last_used: dict[int, int] = {}
        self._borrows = 0

    def borrow(self, size: int) -> tuple[int, Bytes] | None:
        """A slot and `size` bytes of it, or None while all are in use."""
        self._borrows += 1
        lent = self._lent.copy()  # Any thread may end a loan, at any moment.
        for slot in self._memory.keys() - lent:
            # The same few slots are always preferred, so those that a burst made fall idle.
            if self._borrows - self._last_used[slot] > _IDLE_BORROWS:
                self._discard(self._memory.pop(slot))
        free = sorted((self._memory[slot].size, slot) for slot in self._memory.keys() - lent)
        if fitting := [slot for capacity, slot in free if capacity >= size]:
            slot = fitting[0]
        elif unused := set(range(MAX_SLOTS)) - lent - self._memory.keys() or {s for _, s in free}:
            slot = min(unused)
            # Room to grow is free, since pages that are never touched are never allocated.
            self._memory[slot] = self._create(slot, 1 << (size - 1).bit_length())
        else:
            return None
        self._lent.add(slot)
        self._last_used[slot] = self._borrows
        return slot, lend(self._memory[slot], size, functools.partial(self._lent.discard, slot))

    def retire(self, slot: int) -> None:
        """Leave a slot's memory, as it is, to whoever still holds it."""
        del self._memory[slot]
