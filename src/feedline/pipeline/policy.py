"""What a loader does about bad samples, slow workers and other jobs."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from feedline.core.errors import FeedlineError
from feedline.pipeline.request import Fault

OnError = Literal["raise", "replace", "mask"]

log = logging.getLogger("feedline")


@dataclass
class Policy:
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
            f"More than max_errors={self.max_errors} samples are bad. Mend the data, or raise "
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
