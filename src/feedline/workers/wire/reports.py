"""What goes to and from the dispatcher. Change `trust.PROTOCOL_VERSION` along with it."""

from typing import Annotated

import msgspec


class Tagged(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """The base of all messages."""


class Offer(msgspec.Struct, frozen=True):
    """A worker's entry in the directory."""

    identity: str  # New at each start, so that a restarted worker is given a new chance.
    host: str  # Empty if the worker is wherever the dispatcher is.
    port: Annotated[int, msgspec.Meta(gt=0, lt=2**16)]
    processes: Annotated[int, msgspec.Meta(gt=0, le=2**20)]  # For each job.


class Report(Tagged, frozen=True):
    """A worker's heartbeat. It is answered by `Ready`."""

    offer: Offer
    running: int  # Its processes now, for all jobs together.
    is_draining: bool  # If so, trainers are not sent to it.

    @property
    def state(self) -> str:
        return "draining" if self.is_draining else "serving" if self.running else "idle"


class Progress(Tagged, frozen=True):
    """A rank's heartbeat, with totals since its loader was made. It is answered by `Directory`."""

    identity: str
    name: str  # Its program, host and process.
    share: str | None
    rank: int
    world_size: int
    workers: int  # Processes that are ready for its requests.
    answers: int
    size: int  # Of those answers, in bytes.
    lost: int  # Processes that it has lost.
    seconds: float
    waited: float  # Of those seconds, how many the trainer has spent waiting for workers.
    computed: float  # Seconds that workers have spent on its answers.


class Directory(Tagged, frozen=True):
    """The workers that a trainer may use."""

    offers: list[Offer] | None  # None if they are as this connection was last told.


class Inquiry(Tagged, frozen=True):
    """Asks for an `Overview`."""


class Activity(msgspec.Struct, frozen=True):
    """A rank's totals now and some seconds ago, from which its rates follow."""

    earlier: Progress
    latest: Progress


class Overview(Tagged, frozen=True):
    """All workers and jobs, for `feedline status`."""

    workers: list[Report]
    ranks: list[Activity]  # In the order in which they came.


DispatcherMessage = Report | Progress | Directory | Inquiry | Overview
