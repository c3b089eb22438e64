"""Answers, from a worker's memory to the trainer's.

On one host a large array is made in a slot of shared memory and only the slot's number is sent.
The worker keeps the slot on loan until the trainer reports that its last view is gone. When all
slots are out, or over TCP, arrays go through the socket into the trainer's own pool. So a trainer
that keeps every batch is slower, but is never blocked and never sees one change.
"""

import logging
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from feedline.core.buffers import (
    POOLED_BYTES,
    Array,
    Bytes,
    Loans,
    SlotPool,
    anonymous_file,
    byte_size,
    free_pages,
    map_file,
)
from feedline.core.errors import FeedlineError, WorkersError
from feedline.core.limits import FRAME
from feedline.core.timing import Span
from feedline.pipeline.request import Answer
from feedline.workers.wire import codec
from feedline.workers.wire.channel import (
    Channel,
    LargeFrameError,
    close_all,
    hang_up,
    is_too_large,
    malformed,
)
from feedline.workers.wire.messages import NIL, Done, Heartbeat, Note, Ready, Refusal, Slot

log = logging.getLogger("feedline")

_FRAMING_BYTES = 64  # At the most, for a reply, and for each large array and span.

_forks = 0


class Reply(NamedTuple):
    """An answer, as the trainer has it."""

    ticket: int
    outcome: Answer | FeedlineError


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def _private_memory(slot: int, capacity: int) -> Bytes:
    return np.empty(capacity, np.uint8)


def _is_long(array: Array) -> bool:
    """The trainer makes its own copy of such bytes, so a slot would only double the worker's."""
    return array.nbytes >= codec.LONG_BYTES and isinstance(cast(object, array.base), bytes)


class Outbox:
    """The worker's end."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pool = (
            SlotPool(self._shared_memory, free_pages)
            if channel.is_local
            else SlotPool(_private_memory)
        )
        self._lock = threading.Lock()
        self._with_trainer: dict[int, Bytes] = {}
        self._unsent_descriptors: dict[int, int] = {}

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if (size := byte_size(shape, dtype)) >= POOLED_BYTES:
            with self._lock:
                if borrowed := self._borrow(size):
                    return borrowed[1].view(dtype).reshape(shape)
        return np.empty(shape, dtype)

    def take_back(self, returns: list[tuple[int, bool]]) -> None:
        with self._lock:
            for slot, is_reusable in returns:
                if slot not in self._with_trainer:  # Who holds which slot is no longer known.
                    hang_up(self._channel.socket)
                    return
                if not is_reusable:
                    self._pool.retire(slot)
                del self._with_trainer[slot]

    def send(
        self,
        ticket: int,
        value: codec.Encoded | str,
        seconds: float = 0.0,
        spans: Sequence[Span] = (),
    ) -> None:
        """A string is an error's text."""
        if isinstance(value, str):
            self._channel.send(Done(ticket, value))
            return
        tree, large = msgspec.Raw(value.tree), value.arrays
        if is_too_large(size := value.size + _FRAMING_BYTES * (2 + len(large) + len(spans))):
            self.send(ticket, f"A batch has {FRAME.refusal(size)}")
            return
        if len(tree) >= POOLED_BYTES:  # A socket would hold this worker up.
            tree, large = NIL, [*large, np.frombuffer(value.tree, np.uint8)]
        flat = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in large]
        with self._lock:
            slots = [
                self._share(data) if self._channel.is_local and not _is_long(array) else None
                for array, data in zip(large, flat, strict=True)
            ]
            new = [self._unsent_descriptors.pop(s.number) for s in slots if s and s.is_new]
        try:
            buffers = [data for data, slot in zip(flat, slots, strict=True) if not slot]
            self._channel.send(Done(ticket, None, tree, slots, seconds, spans), buffers, new)
        finally:
            close_all(new)

    def _share(self, data: Bytes) -> Slot | None:
        """Put on loan the slot that `data` fills, or else one that it is copied into."""
        slot = self._pool.filled_by(data) if data.flags.writeable else None  # Or it is only lent.
        if slot is None or slot in self._with_trainer:
            if (borrowed := self._borrow(data.size)) is None:
                return None
            borrowed[1][:] = data
            slot, data = borrowed
        self._with_trainer[slot] = data
        return Slot(slot, data.size, slot in self._unsent_descriptors)

    def _borrow(self, size: int) -> tuple[int, Bytes] | None:
        try:
            return self._pool.borrow(size)
        except (OSError, MemoryError):  # Some limit forbids a slot, but the socket still works.
            return None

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
        self._loans = Loans[tuple[int, int]]()  # Each notes its slot, and the forks so far.

    def returns(self) -> list[tuple[int, bool]]:
        """Slots to give back, each told once."""
        # A child that was forked meanwhile, say to save the batch, may be reading it still.
        returns = [(slot, forks == _forks) for slot, forks in self._loans.ended()]
        for slot, is_reusable in returns:
            if not is_reusable:
                self._shared.pop(slot, None)
        return returns

    def close(self) -> None:
        """Let go of all memory but the batches that are still in use."""
        self._shared.clear()
        self._pool = SlotPool(_private_memory)

    def receive(self) -> Reply | Heartbeat | Ready | Refusal:
        """An `OSError` is the loss of the worker. After a `WorkersError` no other would do."""
        try:
            return self._receive()
        except LargeFrameError as error:
            raise WorkersError(f"The trainer cannot take a worker's answer: {error}") from None
        except MemoryError:
            raise WorkersError(
                "The trainer has no memory left to receive a batch in. Keep fewer batches, make "
                "them smaller, or give it more memory (see `ulimit -v`)."
            ) from None

    def _receive(self) -> Reply | Heartbeat | Ready | Refusal:
        message, buffers, descriptors = self._channel.receive(self._allocate)
        try:
            if isinstance(message, Heartbeat | Ready | Refusal):
                return message
            if isinstance(message, Note):
                log.warning("%s", message.text)
                return Heartbeat()
            if not isinstance(message, Done):
                raise ConnectionError(f"{type(message).__name__} came in place of an answer")
            self._map([slot for slot in message.slots if slot and slot.is_new], descriptors)
        finally:
            close_all(descriptors)
        try:
            return self._reply(message, buffers)
        except (ValueError, msgspec.DecodeError, LookupError, RecursionError) as error:
            raise malformed(error) from None

    def _reply(self, message: Done, buffers: list[Bytes]) -> Reply:
        buffers.reverse()
        large = [self._borrow(slot) if slot else buffers.pop() for slot in message.slots]
        if message.error is not None:
            return Reply(message.ticket, FeedlineError(message.error))
        # With no array to stand for it, that is the answer None.
        tree = large.pop().data if message.value == NIL and large else message.value
        size = len(tree) + sum(array.size for array in large)
        try:
            value = codec.decode(tree, large)
        except FeedlineError as error:
            return Reply(message.ticket, error)
        return Reply(message.ticket, Answer(value, message.seconds, size, message.spans))

    def _map(self, slots: list[Slot], descriptors: list[int]) -> None:
        if len(slots) != len(descriptors):
            raise WorkersError(
                "The trainer has run out of file descriptors, so it cannot receive shared memory. "
                "Raise the limit with `ulimit -n`."
            )
        for slot, descriptor in zip(slots, descriptors, strict=True):
            try:
                self._shared[slot.number] = map_file(descriptor, shared=True)
            except OSError as error:
                raise MemoryError from error

    def _borrow(self, slot: Slot) -> Bytes:
        return self._loans.lend(self._shared[slot.number], slot.size, (slot.number, _forks))

    def _allocate(self, size: int) -> Bytes:
        try:
            borrowed = self._pool.borrow(size)
        except MemoryError:  # A slot has room to grow, for which there may be no addresses.
            borrowed = None
        return borrowed[1] if borrowed else np.empty(size, np.uint8)
