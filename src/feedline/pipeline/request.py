"""The one message that planners make and the executor runs.

A request is complete: with the pipeline, it decides every byte of its answer. It carries the
entries of the manifest that it touches, so a worker keeps no state that another would lack.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec


class Part(msgspec.Struct, frozen=True, array_like=True):
    """What is scanned as a unit: a shard, a class folder, or a whole source in memory."""

    encoded_path: bytes  # Paths need not be valid Unicode.
    number: int
    first_record: int = 0
    count: int = 0
    digest: bytes = b""  # Of its contents, never of its location or dates.

    @property
    def path(self) -> str:
        return os.fsdecode(self.encoded_path)


class Step(msgspec.Struct, frozen=True, array_like=True):
    """Which batch the records make."""

    number: int
    pass_number: int
    rank: int
    valid: int  # Rows after these are padding.


class Request(msgspec.Struct, frozen=True, array_like=True):
    """List the source's parts, scan some, or read records: into a batch, if there is a step."""

    action: Literal["list", "scan", "read"]
    parts: tuple[Part, ...] = ()
    seed: int = 0
    records: bytes = b""  # As uint64, numbered through the whole source.
    passes: bytes = b""  # As uint64: for each record, which pass over the data this is.
    step: Step | None = None


class Answer(NamedTuple):
    value: Any
    seconds: float  # What it took to compute.
    size: int  # In bytes, as it travelled; 0 if it did not.


# Answers requests in order, here or on workers, and may read ahead in them.
Run = Callable[[Iterable[Request]], Iterator[Answer]]
