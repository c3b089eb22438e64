"""The messages that planners make and the executor runs.

A request is complete: with the pipeline, it decides every byte of its answer. It carries the
entries of the manifest that it touches, so a worker keeps no state that another would lack.
"""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.core.timing import Span
from feedline.stages.bad_samples import Fault
from feedline.stages.stage import Route

# What a chunk is meant to take: enough to be worth a round trip, yet neither slow nor large.
CHUNK_SECONDS = 0.02
CHUNK_BYTES = 2 << 20


class Part(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What is scanned as a unit: a shard, a class folder, or a whole source in memory."""

    encoded_path: bytes  # Paths need not be valid Unicode.
    number: int  # Within its source.
    first_record: int = 0
    count: int = 0
    digest: bytes = b""  # Of its contents, never of its location or dates.
    note: bytes = b""  # Whatever its source wants to be told again.
    source: Route = ()
    key_offset: int = 0  # Added to its records' numbers where they decide random draws.

    @property
    def path(self) -> str:
        return os.fsdecode(self.encoded_path)


class Step(msgspec.Struct, frozen=True, array_like=True):
    """Which batch some samples make."""

    number: int
    pass_number: int
    rank: int
    size: int  # How many samples it has.
    valid: int  # Those after these are padding.
    masked: tuple[int, ...] | None = None  # Rows that stand in for bad samples, if they are marked.


class _Request(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Listing(_Request, frozen=True):
    """Answered by a source's `Listed` parts."""

    source: Route


class Revision(_Request, frozen=True):
    """Answered by the commit at which a branch on the hub stands now."""

    branch: str


class Scan(_Request, frozen=True):
    """Answered by what `Source.scan` says of some parts of one source."""

    parts: tuple[Part, ...]
    costly: bool
    with_indexes: bool = False  # If so, the answer is a pair, with the `given` of an `Indexes`.


class Indexes(_Request, frozen=True):
    """Puts tables into the worker's cache. It is answered by whether any `wanted` is absent."""

    wanted: tuple[tuple[bytes, bool], ...]  # Each one's name, and whether its file is small.
    given: tuple[tuple[bytes, bool, bytes], ...] = ()  # The same, and its bytes.


class Chunk(_Request, frozen=True):
    """Some records, to be made into a batch for each of `steps`, or with no steps into samples.

    It is answered by a `Block`, which may hold only the first of the steps.
    """

    parts: tuple[Part, ...]
    seed: int
    records: bytes  # As uint64, numbered through the whole pipeline.
    passes: bytes  # As uint64: for each record, which pass over the data this is.
    tolerant: bool  # Whether bad samples are reported as faults, or fail the request.
    windowed: tuple[Route, ...] = ()  # Pipelines that are shuffled in windows of files.
    steps: tuple[Step, ...] = ()
    packings: tuple["Packing", ...] = ()
    together_bytes: int = 0  # If not 0, its steps are read at once, unless far more than this.


class Packing(msgspec.Struct, frozen=True, array_like=True):
    """What makes the packed rows that a `Chunk` wants of one pipeline."""

    pipeline: Route
    fields: tuple[str | int, ...]
    documents: Chunk
    lengths: bytes  # As int64: each document's, as it was measured.
    pieces: bytes  # As int64, three for each: its document, and where in that it starts and stops.
    bounds: bytes  # As int64: each row's first piece, and then the number of pieces.

    def rows(self) -> list[list[list[int]]]:
        """The pieces of each."""
        pieces = np.frombuffer(self.pieces, np.int64).reshape(-1, 3).tolist()
        bounds = np.frombuffer(self.bounds, np.int64).tolist()
        return [pieces[first:stop] for first, stop in itertools.pairwise(bounds)]


class Collate(_Request, frozen=True):
    """Answered by a `Block` with one batch, made from samples that a stream has put in order."""

    samples: bytes  # A pickled list.
    seed: int
    step: Step


class Measure(_Request, frozen=True):
    """Answered by a `Block` with the rows that filters keep, their lengths and a `Census`.

    The rows are bytes of uint64 and the lengths of float64, so that ranks can exchange them.
    """

    chunk: Chunk
    pipeline: Route
    stage: int  # The `Keep`'s place in that pipeline's order.
    field: str | int | None = None  # The one that `bucket` measures, if stages may be left out.


class Pull(_Request, frozen=True):
    """Answered by a `Block` of a stream's file, of which it reads every `stride`th record.

    Bad samples are always reported as faults, since `take` or `skip` may yet leave them out.
    """

    part: Part
    seed: int
    pass_number: int
    stride: int
    phase: int
    blocks: int  # The cursor: how many blocks come before this one, and their running checksum.
    checksum: int
    open_limit: int  # How many files a worker may have to keep open.
    is_divided: bool = False  # Whether other lanes or ranks read the file too, and keep the rest.
    mark: tuple[int, ...] = ()  # The `Bookmark`'s for the last record before this block.
    at_once: int = 1  # How many of its lane's blocks can be in the making together.
    most_blocks: int = 1  # The answer goes on with later blocks, up to so many in all,
    most_bytes: int = 0  # for as long as their records take about this much.


class Call(_Request, frozen=True):
    """Answered by `Source.answer`, for a source that makes whole batches by itself."""

    arguments: bytes  # Pickled.
    subject: str  # What a message calls it.


class Advance(_Request, frozen=True):
    """Answered by the next packed rows of some lanes, each with its lane's place after it.

    A worker that lacks the `setting` answers None. One that has the lanes where they are wanted
    goes on with the documents that it has read ahead, and any other reads those again.
    """

    pipeline: Route
    lanes: tuple[tuple[int, int, str], ...]  # Each one's number, pass and place.
    rows: int  # For each, at the most.
    setting_digest: bytes
    setting: bytes = b""  # Pickled: the orders and the manifest, which are too large to repeat.


class Trial(_Request, frozen=True):
    """A request that has crashed workers: one row of it, or all but the rows that crash alone.

    With a row, it is answered by the number of rows. The row -1 only reads the records.
    A row that is doomed fails the request, even a tolerant one.
    """

    request: "Request"
    row: int | None
    doomed: dict[int, str] = msgspec.field(default_factory=dict)  # What to say of each such row.


Request = (
    Listing | Revision | Scan | Indexes | Chunk | Collate | Measure | Pull | Call | Advance | Trial
)


class Block(NamedTuple):
    """Samples as columns, or a list of batches with None for each that has a bad sample."""

    columns: Any
    size: int
    faults: list[Fault]
    checksum: int = 0  # For a stream: of the file's records so far.
    is_last: bool = True
    mark: tuple[int, ...] = ()
    origins: bytes = b""  # As int32, for samples: each one's record's row in the request.
    # If it holds several of a stream's blocks, where each but the last ends: the records so far,
    # their checksum and the mark.
    cuts: Sequence[tuple[int, int, tuple[int, ...]]] = ()


class Answer(NamedTuple):
    """A request's value, and what it cost."""

    value: Any
    seconds: float  # What it took to compute.
    size: int  # In bytes, as it travelled; 0 if it did not.
    spans: Sequence[Span] = ()
