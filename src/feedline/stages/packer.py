"""`pack` within one lane, with no measuring pass.

The lane takes pieces of documents from its parts. If a mix counts the packed tokens, a document
that is cut at a row's end waits for its part's next turn, so that even a book keeps to the shares.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.code import seeding
from feedline.core.buffers import Array
from feedline.core.checksum import checksum
from feedline.core.errors import BatchError, FeedlineError, SampleError
from feedline.core.values import plain
from feedline.order import packing
from feedline.order.keys import derive
from feedline.stages import origins
from feedline.stages.bad_samples import Policy, StandIn, fault_of
from feedline.stages.flow import Flow, Idle, Open, PassId, Saved, unpacked
from feedline.stages.mix import Progress, Turns, amount_of
from feedline.stages.packed_rows import LABELS, Census, Pack, only, packed_row
from feedline.stages.stage import Keyed

_MAX_EMPTY = 10_000


class Packing(NamedTuple):
    """All that a lane's packer is given."""

    pack: Pack
    parts: Sequence[Open]
    turns: Callable[[Any], Turns]
    by: str | None  # The field that the turns count, or None for documents.
    stages: Sequence[Keyed]  # For each row.
    policy: Policy
    is_endless: bool
    is_plain: bool  # Whether its rows must be fit to travel.
    is_brief: bool  # Whether they go straight to `batch`, which then completes them.


class _Document(NamedTuple):
    """One that a lane has drawn, and not yet used up."""

    fields: dict[Any, Array]
    size: int  # Of what is to be packed.
    number: int  # Among those that its part has drawn.
    before: Saved  # The part's place before it.
    origins: origins.Origins | None
    pass_number: int = 0  # With `whole`: the pass over its part that it belongs to.


class _Piece(NamedTuple):
    """A stretch of a document, from the part with that number."""

    part: int
    document: _Document
    start: int
    stop: int


class _Part:
    """A lane's documents from one part.

    It saves its place before the oldest that is still needed, from which those are drawn again.
    """

    def __init__(self, opener: Open, pass_id: PassId, saved: Saved | None) -> None:
        counters, rest = unpacked(saved, 6)
        oldest, self.drawn, self.taken, self.samples, self.tokens, self.too_long = counters
        self.behind = self.drawn - oldest  # The documents that `flow` has yet to give again.
        self.flow = opener(pass_id, rest[0] if rest else None)
        self.current: _Document | None = None  # The latest, if `taken` of it are used.

    def save(self, waiting: _Document | None) -> Saved:
        first = waiting or self.current
        oldest = first.number if first else self.drawn - self.behind
        counters = (oldest, self.drawn, self.taken, self.samples, self.tokens, self.too_long)
        return (*counters, first.before if first else self.flow.save())


class Packer(Flow):
    """A lane's rows. Its first document decides which fields are packed.

    It saves one text, which is cheap to send with every row: those fields, the rows so far, the
    turns, each part, and with `whole` the pieces that wait for a row.
    """

    def __init__(self, packing: Packing, pass_id: PassId, saved: Saved | None) -> None:
        self._packing, self._pack, self._pass_id = packing, packing.pack, pass_id
        fields, rows, turns, parts, waiting = _decoded(saved)
        self._fields = None if fields is None else tuple(fields)
        if self._fields is not None and self._pack.field not in frozenset(self._fields):
            raise ValueError("these are not the packed fields")
        (self._rows,), self._turns = unpacked([rows], 1)[0], packing.turns(turns)
        places = itertools.chain(parts, itertools.repeat(None))
        self._parts = [_Part(opener, pass_id, next(places)) for opener in packing.parts]
        self._used = [n for n, opener in enumerate(packing.parts) if opener is not Idle]
        self._saved = [part.save(None) for part in self._parts]
        self._changed: set[int] = set()
        self._waiting: list[_Piece] = []
        self._unread = [tuple(unpacked(piece, 4)[0]) for piece in waiting]  # As they were saved.
        self._census, self._is_by_tokens = Census(), packing.by == self._pack.field
        # The parts whose documents go on before any other's: several, if a remix brought some back.
        self._cut = [n for n in self._used if self._parts[n].taken and not self._is_by_tokens]

    def draw(self, count: int) -> list[Any]:
        if self._unread:
            self._read_again()
        rows: list[Any] = []
        bad = 0
        while len(rows) < count and (pieces := self._whole() if self._pack.whole else self._next()):
            try:
                rows.append(self._row(pieces))
            except (SampleError, BatchError) as error:
                can_skip = isinstance(error, SampleError) and self._packing.policy.tolerant
                if not can_skip or (bad := bad + 1) > _MAX_EMPTY:
                    raise FeedlineError(f"In packed row {self._rows}: {error}") from error.__cause__
                mark = checksum(pieces[0].document.fields)  # Other lanes have rows of that number.
                name = f"packed row {self._rows} with the checksum {mark:08x}"
                self._packing.policy.leave_out(fault_of(None, error, name))
            self._rows += 1
        return rows

    def save(self) -> Saved:
        oldest = {piece.part: piece.document for piece in reversed(self._waiting)}
        while self._changed:
            number = self._changed.pop()
            self._saved[number] = self._parts[number].save(oldest.get(number))
        own = (self._fields, self._rows, self._turns.save(), self._saved, self._pending())
        return (msgspec.json.encode(own).decode(),)

    def renew(self, pass_id: PassId) -> None:
        for part in self._parts:
            part.flow.renew(pass_id)
            part.drawn = part.taken = part.samples = part.tokens = part.too_long = 0
            part.current, part.behind = None, 0
        self._pass_id, self._rows, self._turns = pass_id, 0, self._packing.turns(None)
        self._waiting, self._unread, self._cut = [], [], []
        self._changed.update(range(len(self._parts)))

    def progress(self) -> list[Progress]:
        counts = [[part.samples, part.tokens] for part in self._parts]
        for number, _, start, stop in self._pending():  # They are drawn, but in no row yet.
            counts[number][0] -= not start
            counts[number][1] -= stop - start
        pairs = zip(counts, self._parts, strict=True)
        return [Progress(n, tokens, p.flow.passes()) for (n, tokens), p in pairs]

    def too_long(self) -> int:
        return sum(part.too_long for part in self._parts)

    def _pending(self) -> list[tuple[int, ...]]:
        """Each waiting piece's part, its document's number, its start and its stop."""
        waiting = [(n, document.number, start, stop) for n, document, start, stop in self._waiting]
        return [*self._unread, *waiting]

    def _next(self) -> list[_Piece]:
        """The pieces of a row that is cut."""
        pieces, room = [], self._pack.length
        while room and (piece := self._piece(room)):
            pieces.append(piece)
            room -= piece.stop - piece.start
        return pieces

    def _whole(self) -> list[_Piece]:
        """The pieces of a row that is filled from those that wait."""
        waiting, length = self._waiting, self._pack.length
        while len(waiting) < packing.POOL and (piece := self._piece(length)):
            waiting.append(piece)
        sizes = [stop - start for _, _, start, stop in waiting]
        first_passes = {part: document.pass_number for part, document, _, _ in reversed(waiting)}
        early = [document.pass_number - first_passes[part] for part, document, _, _ in waiting]
        chosen = packing.next_row(sizes, early, length) if sizes else []
        pieces = [waiting.pop(n) for n in reversed(chosen)]
        self._changed.update(piece.part for piece in pieces)
        return pieces[::-1]

    def _piece(self, room: int) -> _Piece | None:
        part = self._parts[number := self._cut.pop(0) if self._cut else self._turns.next()]
        self._changed.add(number)
        if part.behind:
            self._redrawn(part, set())
        if (document := part.current or self._next_document(part)) is None:
            return None
        start, stop = part.taken, min(document.size, part.taken + room)
        part.current, part.taken = (document, stop) if stop < document.size else (None, 0)
        part.tokens += stop - start
        if self._is_by_tokens:
            self._turns.give(stop - start)
        elif part.current:
            self._cut.insert(0, number)
        return _Piece(number, document, start, stop)

    def _next_document(self, part: _Part) -> _Document | None:
        pack, policy = self._pack, self._packing.policy
        for _ in range(_MAX_EMPTY) if self._packing.is_endless else itertools.count():
            before = part.flow.save()
            if not (drawn := part.flow.draw(1)):
                self._census.refuse_losses(pack.field, self._fields or ())
                return None
            part.drawn += 1
            try:
                document = self._document(drawn[0], part, part.drawn - 1, before)
            except SampleError as error:
                policy.leave_out(fault_of(drawn[0], error, part.flow.name_of_last()))
                continue
            part.too_long += pack.whole and len(document.fields.get(pack.field, ())) > pack.length
            if document.size:
                part.samples += 1
                if not self._is_by_tokens:
                    self._turns.give(amount_of(drawn[0], self._packing.by))
                return document
        raise FeedlineError(
            f"pack has met {_MAX_EMPTY:,} documents in a row with no tokens to pack in "
            f"{pack.field!r}, on data without end. Check what makes that field."
        )

    def _document(self, sample: Any, part: _Part, number: int, before: Saved) -> _Document:
        if type(sample) is StandIn:
            self._packing.policy.leave_out(sample.fault)
            return _Document({}, 0, number, before, None)
        pack, fields = self._pack, self._packable(sample)
        if (size := len(fields[pack.field])) > pack.length and pack.whole:
            pack.check_fits(size)
            size = pack.shortened(size)
        pass_number = int(part.flow.passes()) if pack.whole else 0
        return _Document(fields, size, number, before, sample.get(origins.FIELD), pass_number)

    def _packable(self, sample: Any) -> dict[Any, Array]:
        field = self._pack.field
        if _is_ready_made(sample, field, self._fields):
            return sample  # type: ignore[no-any-return]
        fields, census = self._pack.inspect(sample)
        if not census:
            return fields
        self._fields = self._fields or tuple(fields)
        fields = only(fields, field, self._fields)
        self._census.add(census)
        doubtful = census.keys() - {LABELS} if self._census[field].present == 1 else ()
        self._census.refuse_losses(field, [*self._fields, *doubtful])  # One document says little.
        return fields

    def _read_again(self) -> None:
        """Draw the documents of the pieces that waited when the place was saved."""
        pieces = [piece for piece in self._unread if piece[0] in self._used]
        found = {
            n: self._redrawn(self._parts[n], {number for part, number, *_ in pieces if part == n})
            for n in sorted({piece[0] for piece in pieces})
        }
        for n, number, start, stop in pieces:
            document = found[n][number]
            # A function may have changed since, and still no document is to be cut.
            end = stop if self._pack.too_long == "split" else max(1, document.size)
            _check_holds(document, end)
            self._waiting.append(_Piece(n, document, start, end))
        self._unread = [piece for piece in self._unread if piece[0] not in self._used]

    def _redrawn(self, part: _Part, wanted: set[int]) -> dict[int, _Document]:
        found, last = {}, part.drawn - 1
        for number in range(part.drawn - part.behind, part.drawn):
            before, drawn = part.flow.save(), part.flow.draw(1)
            if number in wanted or (number == last and part.taken):
                found[number] = _Document({}, 0, number, before, None)
                with contextlib.suppress(SampleError):  # Then it has no tokens, and that is told.
                    if drawn:
                        found[number] = self._document(drawn[0], part, number, before)
        if part.taken:
            _check_holds(found[last], part.taken + 1)
            part.current = found[last]
        part.behind = 0
        return found

    def _row(self, pieces: list[_Piece]) -> Any:
        def transformed() -> Any:
            block: Any = [row]
            for stage, key in self._packing.stages:
                keys = derive(key, self._pass_id.pass_number, self._rows).tolist()
                block = stage.apply(block, keys, np.empty)
            return plain(block[0], np.empty) if self._packing.is_plain else block[0]

        cuts = [(document.fields, start, stop) for _, document, start, stop in pieces]
        row = packed_row(cuts, self._pack, self._packing.is_brief)
        result = seeding.as_on_a_worker(transformed) if self._packing.stages else row
        if pieces[0].document.origins is None:
            return result
        each = (piece.document.origins for piece in pieces)
        return origins.tagged(result, origins.Origins(sum((o.records for o in each if o), ())))


def _check_holds(document: _Document, stop: int) -> None:
    if stop > document.size:
        raise FeedlineError(
            f"This state is {stop - 1} tokens into a document, which now has {document.size}. "
            "Keep the functions before pack as they were when it was saved."
        )


def _is_ready_made(sample: Any, field: str, names: Sequence[Any] | None) -> bool:
    """Whether it holds arrays of the packed fields and nothing else, as token files give."""
    if type(sample) is not dict or tuple(sample) != names:
        return False
    if type(tokens := sample[field]) is not np.ndarray or not tokens.ndim:
        return False
    return len(sample) == 1 or all(
        type(a) is np.ndarray and a.shape == tokens.shape for a in sample.values()
    )


def _decoded(saved: Saved | None) -> Any:
    if saved is None:
        return None, 0, None, (), ()
    if isinstance(saved[0], str):
        try:
            return msgspec.json.decode(saved[0])
        except msgspec.DecodeError as error:
            raise ValueError(error) from None
    fields, rows, taken, *place = saved  # States up to version 2, with one part.
    return fields, rows, None, [(0, int(taken > 0), taken, 0, 0, 0, place)], ()
