"""What a trainer and a worker process say. Change `trust.PROTOCOL_VERSION` along with it."""

from typing import Annotated

import msgspec

from feedline.core.timing import Span
from feedline.pipeline.request import Request
from feedline.workers.wire.reports import DispatcherMessage, Tagged

Count = Annotated[int, msgspec.Meta(ge=0)]


class Load(Tagged, frozen=True):
    """A packed job follows: as a buffer, or on one host as a descriptor."""

    versions: dict[str, str]
    limits: dict[str, int]
    sections: list[tuple[int, int]]


class Ready(Tagged, frozen=True):
    """The job is loaded, or a report is noted."""

    note: str = ""  # For the trainer's log.


class Busy(Tagged, frozen=True):
    """A worker has no process for this trainer now."""

    why: str


class Leaving(Tagged, frozen=True):
    """The heartbeat of a process that wants no more requests, and its worker's word to it."""


class Attach(Tagged, frozen=True):
    """From a worker to its process, with the descriptor of a trainer's connection."""

    seals: bytes
    is_shared: bool
    note: str

    def __repr__(self) -> str:
        return f"Attach(..., is_shared={self.is_shared}, note={self.note!r})"


class Alive(Tagged, frozen=True):
    """A heartbeat, which tells a slow process from a frozen one."""


class Work(Tagged, frozen=True):
    """One request."""

    ticket: int
    request: Request
    returns: list[tuple[int, bool]]  # Slots that the trainer is done with, and if each is reusable.
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None  # For each call on a sample.
    is_suspect: bool = False  # It has crashed workers, so it is to be run in spare processes.


class Slot(msgspec.Struct, frozen=True, array_like=True):
    """The shared memory in which a large array lies."""

    number: int
    size: Count
    is_new: bool  # If so, its descriptor comes with the message.


class Result(msgspec.Struct, frozen=True, array_like=True):
    """A request's value, and what it cost."""

    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)]
    spans: list[Span]
    value: msgspec.Raw  # If it is large, this is nil, and it comes as one more large array.


class Done(Tagged, frozen=True):
    """The one reply to a `Work`."""

    ticket: int
    result: Result | str  # Or an error's text.
    slots: list[Slot | None]  # For each large array. None means the frame's next buffer.


class Note(Tagged, frozen=True):
    """A warning about the data, which its user would not see in a remote worker's log."""

    text: str


class Failed(Tagged, frozen=True):
    """The job is refused."""

    message: str


Message = (
    Load | Ready | Busy | Leaving | Attach | Alive | Work | Done | Note | Failed | DispatcherMessage
)
