"""Everything that crosses a connection. Change `trust.PROTOCOL_VERSION` along with it."""

import msgspec

from feedline.pipeline.request import Request


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


# Between a trainer and a worker process.


class Load(_Message, frozen=True):
    """A packed job follows: as a buffer, or on one host as a descriptor."""

    versions: dict[str, str]
    sections: list[tuple[int, int]]


class Ready(_Message, frozen=True):
    pass


class Alive(_Message, frozen=True):
    """A heartbeat, which tells a slow process from a frozen one."""


class Work(_Message, frozen=True):
    ticket: int
    request: Request
    returns: list[tuple[int, bool]]  # Slots that the trainer is done with, and if each is reusable.


class Slot(msgspec.Struct, frozen=True, array_like=True):
    number: int
    size: int
    is_new: bool  # If so, its descriptor comes with the message.


class Done(_Message, frozen=True):
    ticket: int
    seconds: float
    value: msgspec.Raw
    slots: list[Slot | None]  # For each large array. None means the frame's next buffer.


class Failed(_Message, frozen=True):
    ticket: int | None  # None if the job itself is refused.
    message: str


# To and from the dispatcher.


class Report(_Message, frozen=True):
    """A worker's entry in the directory, sent again and again as its heartbeat."""

    identity: str  # New at each start, so that a restarted worker is given a new chance.
    host: str  # Empty if the worker is wherever the dispatcher is.
    port: int
    processes: int


class Lookup(_Message, frozen=True):
    pass


class Directory(_Message, frozen=True):
    workers: list[Report]


Message = Load | Ready | Alive | Work | Done | Failed | Report | Lookup | Directory
