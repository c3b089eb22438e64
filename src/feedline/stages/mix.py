"""`mix`, on indexed data and on streams."""

import copy
import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from feedline.core import nested
from feedline.core.errors import FeedlineError, SampleError, UsageError
from feedline.order.keys import Words
from feedline.order.mixing import Mixing, Phases, mixing
from feedline.order.shares import Shares
from feedline.stages.bad_samples import StandIn
from feedline.stages.flow import Flow, Idle, Onward, Open, PassId, Saved, unpacked
from feedline.stages.parts import Parts
from feedline.stages.reorder import Located, Order, Reorder
from feedline.stages.repeat import Repeat
from feedline.stages.take import Cut

_NO_KEY = np.zeros(1, np.uint64)  # For stages that draw nothing.


@dataclass(frozen=True)
class Weights:
    """The options of `mix`. If they count samples, they are the whole numbers of one period."""

    schedule: tuple[tuple[int, tuple[Any, ...]], ...]
    names: tuple[str, ...] = ()  # Empty for a plain mix: a list, by samples, with fixed weights.
    by: str | None = None  # None if it was not said.

    @property
    def first(self) -> tuple[Any, ...]:
        return self.schedule[0][1]

    @property
    def field(self) -> str | None:
        """The one whose lengths are counted."""
        return None if self.by == "samples" else self.by

    def label(self, part: int) -> str:
        """As a saved state has it."""
        weights = "/".join(f"{w[part]}{f'@{start}' * bool(start)}" for start, w in self.schedule)
        return f"{self.names[part]!r}={weights}" if self.names else weights


class Progress(NamedTuple):
    """What one part has given."""

    samples: float
    tokens: float | None
    passes: float


def summed(some: Sequence[Progress], lanes: int) -> Progress:
    """That of all lanes, going by some."""
    samples, tokens, passes = (sum(filter(None, each)) for each in zip(*some, strict=True))
    scale, has_tokens = lanes / len(some), some[0].tokens is not None
    amounts = (samples * scale, tokens * scale if has_tokens else None)
    return Progress(*amounts, passes / len(some))


class Mixture(Order):
    """Unless it `is_fixed`, each part goes on in the next pass from where it stopped."""

    def __init__(self, parts: Sequence[Order], weights: Weights, is_fixed: bool) -> None:
        self._parts, self._orders = parts, Parts(parts)
        self.phases, self._is_scheduled = Phases(weights.schedule), len(weights.schedule) > 1
        self.length = mixing(weights.first).length([part.length for part in parts])
        self._in_pass = [0] * len(parts)
        if self._is_scheduled:  # A part may run out that has no weight at first.
            self.length = self.length or next((p.length for p in parts if p.length), None)
        elif self.length is not None and not is_fixed:
            self._in_pass = self.phases.given(self.length)
            shares = zip(parts, self._in_pass, strict=True)
            self._orders = Parts([part.then(Cut(share), _NO_KEY) for part, share in shares])
        weighed = (f"{weights.label(n)} of {part.length}:{part}" for n, part in enumerate(parts))
        self._text = f"mix({', '.join(weighed)})"

    def locate(self, positions: Words, passes: Words) -> Located:
        if self._is_scheduled and self.length is not None:
            raise UsageError(
                "A schedule of weights counts through a whole run, so its mix must have no end. "
                "Write fl.mix(...).shuffle().repeat(), and make epochs with take."
            )
        if self.phases.start and len(positions) and positions.min() < self.phases.start:
            raise before_remix()
        return self._orders.locate(*self.phases.locate(positions), passes)

    def then(self, stage: Reorder, key: Words) -> Order:
        if stage != Repeat(None):
            return super().then(stage, key)
        # If the pattern began anew with each pass, a rare part's turn might never come.
        endless = copy.copy(self)
        endless._orders = Parts(
            [p if p.length is None else p.then(stage, key) for p in self._parts]
        )
        endless.length, endless._text = None, f"{self}.{stage}"
        endless._in_pass = [0] * len(self._parts)
        return endless

    def given(self, position: int, pass_number: int) -> list[int]:
        """How many samples each part has given before that place."""
        pairs = zip(self._in_pass, self.phases.given(position), strict=True)
        return [pass_number * whole + since for whole, since in pairs]

    def progress(self, position: int, pass_number: int) -> list[Progress]:
        pairs = zip(self.given(position, pass_number), self._parts, strict=True)
        return [Progress(n, None, n / (p.length or p.pass_length or math.inf)) for n, p in pairs]

    def __str__(self) -> str:
        return self._text


def before_remix() -> FeedlineError:
    return FeedlineError(
        "That step cannot be found again, since the run has been remixed. Load a state from just "
        "before the step, into a loader with the mix of that time."
    )


class Pattern:
    """The turns of a plain mix, which are the same in every lane."""

    def __init__(self, pattern: Mixing, saved: Any) -> None:
        self._pattern, (self._count,) = pattern, unpacked(None if saved is None else [saved], 1)[0]

    def next(self) -> int:
        return int(self._pattern.owners[self._count % self._pattern.period])

    def give(self, amount: float) -> None:
        self._count += 1

    def save(self) -> Any:
        return self._count


Turns = Pattern | Shares  # They say which part of a mix comes next.


def amount_of(sample: Any, field: str | None) -> float:
    """What a sample counts for: a number that its field holds, or that field's length."""
    if field is None:
        return 1
    try:
        value = nested.field_of(sample, field)
        if isinstance(value, Real) and 0 <= float(value) < math.inf:
            return int(value) if isinstance(value, int | np.integer) else float(value)
        if isinstance(value, Sized) and getattr(value, "ndim", None) != 0:
            return len(value)
        raise SampleError(f"field {field!r} holds {value!r:.40}, which is not a length.")
    except SampleError as error:
        raise FeedlineError(
            f"mix has by={field!r}, but {error} The field must hold a sequence or a number in "
            "every part, also after the stages that follow the mix."
        ) from None


class Mixed(Flow):
    """Unless it `is_fixed`, the turns of the parts go on from one pass to the next.

    Named parts are counted, and the counts are saved with the turns.
    """

    def __init__(
        self,
        parts: Sequence[Open],
        turns: Callable[[Any], Turns],
        weights: Weights,
        is_fixed: bool,
        pass_id: PassId,
        saved: Saved | None,
    ) -> None:
        self._new_turns, self._weights, self._is_fixed = turns, weights, is_fixed
        own, *places = saved or (None, *[None] * len(parts))
        own, counts = own if weights.names and own else (own, ())
        self._turns, self._counts = turns(own), [*counts, *[(0, 0)] * (len(parts) - len(counts))]
        places += [None] * (len(parts) - len(places)) * bool(weights.names)  # After a remix.
        self._parts = [
            part(pass_id, at) if is_fixed or part is Idle else Onward(part, 1, pass_id, at)
            for part, at in zip(parts, places, strict=True)
        ]

    def draw(self, count: int) -> list[Any]:
        items: list[Any] = []
        # In turn, since what was drawn beyond the end would be lost to the next pass.
        for _ in range(count):
            if not (drawn := self._parts[owner := self._turns.next()].draw(1)):
                break  # It has run out, and so has the mix.
            items += drawn
            sample = drawn[0].sample if type(drawn[0]) is StandIn else drawn[0]
            amount = 1 if sample is None else amount_of(sample, self._weights.field)
            self._turns.give(amount)
            self._counts[owner] = (self._counts[owner][0] + 1, self._counts[owner][1] + amount)
        return items

    def save(self) -> Saved:
        own = self._turns.save()
        own = (own, tuple(self._counts)) if self._weights.names else own
        return (own, *(part.save() for part in self._parts))

    def renew(self, pass_id: PassId) -> None:
        if self._is_fixed:
            self._turns, self._counts = self._new_turns(None), [(0, 0)] * len(self._parts)
        for part in self._parts:
            part.renew(pass_id)

    def progress(self) -> list[Progress]:
        return [
            Progress(samples, amount if self._weights.field else None, part.passes())
            for (samples, amount), part in zip(self._counts, self._parts, strict=True)
        ]
