"""Answers, from a worker's memory to the trainer's.

On one host a large array is made in a slot of shared memory and only the slot's number is sent.
The worker keeps the slot on loan until the trainer reports that its last view is gone. When all
slots are out, or over TCP, arrays go through the socket into the trainer's own pool. So a trainer
that keeps every batch is slower, but is never blocked and never sees one change.
"""

import logging
import os
import weakref
from collections import deque

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from feedline.core.buffers import (
    POOLED_BYTES,
    Array,
    Bytes,
    SlotPool,
    anonymous_file,
    byte_size,
    free_pages,
    lend,
    map_file,
)
from feedline.core.errors import FeedlineError, WorkersError
from feedline.core.timing import Span
from feedline.pipeline.request import Answer
from feedline.service import codec
from feedline.service.channel import Channel, close_all
from feedline.service.messages import Alive, Done, Failed, Leaving, Note, Slot

log = logging.getLogger("feedline")

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def _private_memory(slot: int, capacity: int) -> Bytes:
    return np.empty(capacity, np.uint8)


class Outbox:
    """The worker's end."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pool = (
            SlotPool(self._shared_memory, free_pages)
            if channel.is_local
            else SlotPool(_private_memory)
        )
        self._in_use: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self._with_trainer: dict[int, Bytes] = {}
        self._unsent_descriptors: dict[int, int] = {}

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = byte_size(shape, dtype)
        if size < POOLED_BYTES or (borrowed := self._borrow(size)) is None:
            return np.empty(shape, dtype)
        return borrowed[1].view(dtype).reshape(shape)

    def take_back(self, returns: list[tuple[int, bool]]) -> None:
        for slot, is_reusable in returns:
            if not is_reusable:
                self._pool.retire(slot)
            del self._with_trainer[slot]

    def send(self, ticket: int, seconds: float, spans: list[Span], value: codec.Encoded) -> None:
        tree, arrays = value
        slots: list[Slot | None] = []
        buffers, descriptors = [], []
        for array in arrays:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            if (slot := self._share(data) if self._channel.is_local else None) is None:
                slots.append(None)
                buffers.append(data)
                continue
            slots.append(Slot(slot, data.size, is_new := slot in self._unsent_descriptors))
            if is_new:
                descriptors.append(self._unsent_descriptors.pop(slot))
        try:
            self._channel.send(
                Done(ticket, seconds, spans, msgspec.Raw(tree), slots), buffers, descriptors
            )
        finally:
            close_all(descriptors)

    def _share(self, data: Bytes) -> int | None:
        """Put on loan the slot that `data` fills, or else one that it is copied into."""
        for slot, loan in self._in_use.items():
            if data.base is loan and data.size == loan.size and slot not in self._with_trainer:
                break
        else:
            if (borrowed := self._borrow(data.size)) is None:
                return None
            slot, loan = borrowed
            loan[:] = data
        self._with_trainer[slot] = loan
        return slot

    def _borrow(self, size: int) -> tuple[int, Bytes] | None:
        try:
            borrowed = self._pool.borrow(size)
        except OSError:  # Some limit forbids shared memory, but the socket still works.
            return None
        if borrowed:
            self._in_use[borrowed[0]] = borrowed[1]
        return borrowed

    def _shared_memory(self, slot: int, capacity: int) -> Bytes:
        descriptor = anonymous_file(capacity)
        try:
            memory = map_file(descriptor, shared=True)
        except OSError:
            os.close(descriptor)
            raise
        if slot in self._unsent_descriptors:
            os.close(self._unsent_descriptors[slot])
        self._unsent_descriptors[slot] = descriptor
        return memory


class Inbox:
    """The trainer's end."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pool = SlotPool(_private_memory)
        self._shared: dict[int, Bytes] = {}
        self._returns: deque[tuple[int, bool]] = deque()

    def returns(self) -> list[tuple[int, bool]]:
        """Slots to give back, each told once."""
        returns = [self._returns.popleft() for _ in range(len(self._returns))]
        for slot, is_reusable in returns:
            if not is_reusable:
                self._shared.pop(slot, None)
        return returns

    def close(self) -> None:
        """Let go of all memory but the batches that are still in use."""
        self._shared.clear()
        self._pool = SlotPool(_private_memory)

    def receive(self) -> tuple[int, Answer | FeedlineError] | Alive | Leaving:
        message, buffers, descriptors = self._channel.receive(self._allocate)
        try:
            if isinstance(message, Alive | Leaving):
                return message
            if isinstance(message, Note):
                log.warning("%s", message.text)
                return Alive()
            if isinstance(message, Failed) and message.ticket is not None:
                return message.ticket, FeedlineError(message.message)
            if not isinstance(message, Done):
                raise ConnectionError(f"{type(message).__name__} came in place of an answer")
            self._map([slot for slot in message.slots if slot and slot.is_new], descriptors)
        finally:
            close_all(descriptors)
        inline = iter(buffers)
        large = [self._borrow(slot) if slot else next(inline) for slot in message.slots]
        size = len(message.value) + sum(buffer.size for buffer in large)
        return message.ticket, Answer(
            codec.decode(message.value, large), message.seconds, size, message.spans
        )

    def _map(self, slots: list[Slot], descriptors: list[int]) -> None:
        if len(slots) != len(descriptors):
            raise WorkersError(
                "The trainer has run out of file descriptors, so it cannot receive shared memory. "
                "Raise the limit with `ulimit -n`."
            )
        for slot, descriptor in zip(slots, descriptors, strict=True):
            self._shared[slot.number] = map_file(descriptor, shared=True)

    def _borrow(self, slot: Slot) -> Bytes:
        returns, forks = self._returns, _forks

        def returned() -> None:
            # A child that was forked meanwhile, say to save the batch, may be reading it still.
            returns.append((slot.number, forks == _forks))

        return lend(self._shared[slot.number], slot.size, returned)

    def _allocate(self, size: int) -> Bytes:
        borrowed = self._pool.borrow(size)
        return borrowed[1] if borrowed else np.empty(size, np.uint8)
