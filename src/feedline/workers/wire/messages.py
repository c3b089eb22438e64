"""What a trainer and a worker process say. Change `trust.PROTOCOL_VERSION` along with it."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from feedline.core.timing import Span
from feedline.pipeline.request import Request
from feedline.workers.wire import tls
from feedline.workers.wire.reports import DispatcherMessage, Tagged

Count = Annotated[int, msgspec.Meta(ge=0)]

NIL = msgspec.Raw(msgspec.msgpack.encode(None))


class MacKey(msgspec.Struct, frozen=True):
    """Authenticates the frames that go one way."""

    key: bytes
    covers_buffers: bool

    def __repr__(self) -> str:
        return f"MacKey(..., covers_buffers={self.covers_buffers})"


class Session(msgspec.Struct, frozen=True):
    """What a handshake has settled for a connection."""

    outgoing: MacKey
    incoming: MacKey
    share_key: bytes = b""  # Clients with the same one get the same process of a worker.
    encryption: tls.Parameters | None = None
    packages: bytes = b""  # The large ones that a client's job imports, with spaces between.


class Load(Tagged, frozen=True):
    """A packed job follows: as a buffer, or on one host as a descriptor."""

    versions: dict[str, str]
    limits: dict[str, int]
    sections: list[tuple[int, int]]
    worker: int = 0  # See `Pipeline.worker`.


class Ready(Tagged, frozen=True):
    """The job is loaded, or a report is noted."""

    note: str = ""  # For the trainer's log.


class Refusal(Tagged, frozen=True):
    """A worker cannot run this job, or has no process for it now."""

    why: str
    is_final: bool = True
    is_early_import: bool = False  # A process that starts without the job's packages would do.


class Attach(Tagged, frozen=True):
    """From a worker to its process, with the descriptor of a trainer's connection."""

    session: Session
    note: str


class Heartbeat(Tagged, frozen=True):
    """Tells a slow process from a frozen one."""

    is_leaving: bool = False  # It wants no more requests. A worker that drains tells it so.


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


class Done(Tagged, frozen=True):
    """The one reply to a `Work`: its value and what that cost, or else an error's text."""

    ticket: int
    error: str | None
    value: msgspec.Raw = NIL  # If it is large, this is nil, and it comes as one more large array.
    slots: Sequence[Slot | None] = ()  # For each large array. None means the frame's next buffer.
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    spans: Sequence[Span] = ()


class Note(Tagged, frozen=True):
    """A warning about the data, which its user would not see in a remote worker's log."""

    text: str


Message = Load | Ready | Refusal | Attach | Heartbeat | Work | Done | Note | DispatcherMessage
