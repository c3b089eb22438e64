"""Bad samples, and what a loader does about them."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from feedline.code.causes import without_signatures
from feedline.core.checksum import checksum
from feedline.core.errors import FeedlineError

OnError = Literal["raise", "replace", "mask"]
log = logging.getLogger("feedline")


class Fault(NamedTuple):
    """A bad sample."""

    row: int  # Its record's place in the request.
    gap: int | None  # How many of the block's samples come before it. None if a filter follows.
    name: str
    message: str
    trace: str = ""  # Of the error in the user's function.
    lacks: str | int | None = None  # The field whose absence is the cause, if that is it.


class StandIn(NamedTuple):
    """A stream's good sample, in the place of a bad one."""

    sample: Any
    fault: Fault


@dataclass
class Policy:
    """A loader's options for bad samples and for order, and the bad samples that it has met."""

    on_error: OnError = "raise"
    max_errors: int | None = None
    ordered: bool = True
    is_shared: bool = False
    _seen: set[str] = field(default_factory=set)

    @property
    def tolerant(self) -> bool:
        return self.on_error != "raise"

    @property
    def masks(self) -> bool:
        return self.on_error == "mask"

    def is_past_limit(self, count: int) -> bool:
        return self.max_errors is not None and count > self.max_errors

    def limit_error(self, last: Fault) -> FeedlineError:
        return FeedlineError(
            f"More than max_errors={self.max_errors} samples are bad. Fix the data, or raise "
            f"max_errors. The last is {last.name}: {last.message}"
        )

    def report(self, faults: Iterable[Fault], outcome: str = "") -> None:
        """Count and log each bad sample once, however many epochs meet it."""
        outcome = outcome or ("Masked" if self.masks else "Replaced")
        for fault in faults:
            if fault.name in self._seen:
                continue
            if self.is_past_limit(len(self._seen) + 1):
                raise self.limit_error(fault)
            self._seen.add(fault.name)
            log.warning("%s %s: %s", outcome, fault.name, fault.message)

    def leave_out(self, fault: Fault) -> None:
        """Where the next sample takes a bad one's place, so that it needs no stand-in."""
        if not self.tolerant:
            raise fault_error(fault)
        self.report([fault], "Left out")


def fault_error(fault: Fault) -> FeedlineError:
    return FeedlineError(f"In {fault.name}: {fault.message}{fault.trace}")


def fault_of(sample: Any, error: Exception, name: str = "") -> Fault:
    """If its file is not known, it is named by what it holds."""
    fields = sample if isinstance(sample, Mapping) else {}
    shown = {n: v for n, v in fields.items() if isinstance(v, str | int) and len(str(v)) < 80}
    name = name or f"the stream's sample {shown or ''} with the checksum {checksum(sample):08x}"
    return Fault(0, None, without_signatures(name), str(error))
