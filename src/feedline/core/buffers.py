"""Memory for batches: pooled, so that its pages stay warm, and shared between processes."""

import contextlib
import ctypes
import math
import mmap
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.core import linux

T = TypeVar("T")
Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Allocate = Callable[[tuple[int, ...], DTypeLike], Array]

# Smaller arrays get memory of their own, so that a trainer that keeps its labels pins no slot.
POOLED_BYTES = 64 * 1024
MAX_SLOTS = 128  # A few chunks of arrays that are only just large.
# A new slot costs as much as several uses, and a late trainer needs a whole chunk of spare ones.
_IDLE_BORROWS = 16 * MAX_SLOTS

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def anonymous_file(size: int) -> int:
    """A descriptor of memory with no name: nothing can leak, and /dev/shm's size is no limit."""
    descriptor = linux.memory_file()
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
    linux.free_pages(memory.ctypes.data, memory.size)


def expect_reuse(size: int) -> None:
    """Have `malloc` keep the pages of small objects that come and go, `size` bytes at a time.

    glibc keeps twice the largest block that has been freed. This one's pages are never touched,
    and the settings that the program has given `malloc` stay as they are.
    """
    with contextlib.suppress(MemoryError):
        np.empty(size, np.uint8)


class Loans(Generic[T]):
    """Views of memory, each with a note that `ended` gives back once it and its views are gone.

    A loan may end in any thread, and runs no Python as it does, in which Ctrl-C would be lost.
    """

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Bytes], T]] = {}  # By the reference's `id`.
        self._ended: deque[weakref.ref[Bytes]] = deque()

    def lend(self, memory: Bytes, size: int, note: T) -> Bytes:
        # NumPy points a view's `base` at the first array made from a foreign buffer: this one.
        loan = np.frombuffer(memory.data, np.uint8, size)
        reference = weakref.ref(loan, self._ended.append)
        self._notes[id(reference)] = reference, note
        return loan

    def note_of(self, loan: Any) -> T | None:
        known = (self._notes.get(id(reference)) for reference in weakref.getweakrefs(loan))
        return next((entry[1] for entry in known if entry), None)

    def ended(self) -> list[T]:
        return [self._notes.pop(id(self._ended.popleft()))[1] for _ in range(len(self._ended))]


def byte_size(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


class SlotPool:
    """Up to MAX_SLOTS numbered buffers, each reused once nothing refers to it.

    One thread at a time may call it, while any thread may end a loan at any moment.
    """

    def __init__(
        self,
        create: Callable[[int, int], Bytes],
        discard: Callable[[Bytes], None] = lambda memory: None,
    ) -> None:
        self._create, self._discard = create, discard  # create(slot, capacity)
        self._memory: dict[int, Bytes] = {}
        self._loans = Loans[int]()
        # By capacity, the latest last: each slot, and the count of borrows when it came back.
        self._free: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._unused = list(reversed(range(MAX_SLOTS)))
        self._borrows = 0

    def borrow(self, size: int) -> tuple[int, Bytes] | None:
        """A slot and `size` bytes of it, or None while all are in use."""
        self._borrows += 1
        self._tidy()
        # Room to grow is free, since pages that are never touched are never allocated.
        capacity = 1 << (size - 1).bit_length()
        if free := self._free[capacity] or self._free[2 * capacity]:
            slot = free.pop()[0]
        else:
            if not self._unused and (others := next(filter(None, self._free.values()), None)):
                self._drop(others.popleft()[0])
            if not self._unused:
                return None
            self._memory[self._unused[-1]] = self._create(self._unused[-1], capacity)
            slot = self._unused.pop()
        return slot, self._loans.lend(self._memory[slot], size, slot)

    def filled_by(self, view: Bytes) -> int | None:
        """The slot of the loan that a contiguous array covers, if there is one."""
        is_whole = isinstance(view.base, np.ndarray) and view.base.nbytes == view.nbytes
        return self._loans.note_of(view.base) if is_whole else None

    def retire(self, slot: int) -> None:
        """Leave a slot's memory, as it is, to whoever still holds it."""
        del self._memory[slot]

    def _tidy(self) -> None:
        for slot in self._loans.ended():
            if slot in self._memory:
                self._free[self._memory[slot].size].append((slot, self._borrows))
            else:
                self._unused.append(slot)
        # The latest slots are always preferred, so those that a burst made fall idle.
        for free in self._free.values():
            while free and self._borrows - free[0][1] > _IDLE_BORROWS:
                self._drop(free.popleft()[0])

    def _drop(self, slot: int) -> None:
        self._discard(self._memory.pop(slot))
        self._unused.append(slot)
