"""What lets jobs pay once for a request: where it goes, and the answers that a process keeps."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any

import msgspec

from feedline.core.machine import rank_memory, usable_cores
from feedline.pipeline.request import Chunk, Measure, Pull, Request
from feedline.workers.wire import codec

_MAX_KEPT_BYTES = 1 << 30
_ENTRY_BYTES = 500  # What Python spends on keeping one, however small.


def number_of(value: Any) -> int:
    return int.from_bytes(_digest(value)[:8], "little")


def share_key_for(name: str, digest: str, slot: int, imports_for_itself: bool) -> bytes:
    """Which of a worker's processes a sharing job asks for."""
    return f"{number_of(ascii(name)):x} {digest} {slot} {imports_for_itself:d}".encode()


def are_in_conflict(share_key: bytes, other: bytes) -> bool:
    """Whether two jobs have one name, but not one pipeline."""
    ours, theirs = share_key.split(), other.split()
    return ours[:1] == theirs[:1] and ours[1:2] != theirs[1:2]


def routing_key(request: Request) -> int:
    """All the blocks of a stream's file go one way, since each follows from the last."""
    if isinstance(request, Pull):
        return number_of((request.part, request.pass_number, request.phase))
    return number_of(request)


class Answers:
    """The latest answers, ready to send, within a bound on their bytes."""

    def __init__(self) -> None:
        self._room = min(_MAX_KEPT_BYTES, rank_memory() // (4 * usable_cores()))
        self._kept: OrderedDict[bytes, codec.Encoded] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, request: Request) -> codec.Encoded | None:
        with self._lock:
            return self._kept.get(_name(request))

    def keep(self, request: Request, answer: codec.Encoded) -> None:
        # Not listings and scans, for a later job must see the files as they are then.
        if not isinstance(request, Chunk | Measure | Pull):
            return
        with self._lock:
            self._kept[_name(request)] = answer
            self._room -= _size(answer)
            while self._room < 0:
                self._room += _size(self._kept.popitem(last=False)[1])


def _name(request: Request) -> bytes:
    if isinstance(request, Pull):
        request = msgspec.structs.replace(request, open_limit=0, at_once=1)
    return _digest(request)


def _size(answer: codec.Encoded) -> int:
    return _ENTRY_BYTES + answer.size


def _digest(value: Any) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()
