"""The answers of measuring passes, kept for a host's other ranks and for later runs."""

import logging
from collections.abc import Callable

from feedline.execution.caches import Key, NamedCache
from feedline.pipeline.request import Block
from feedline.storage.cache.space import Space

log = logging.getLogger("feedline")


class KeptMeasures(NamedCache):
    """One for all of a process's passes, since a function may remember a file from an earlier one.

    Its keys must hold the digest of the code, which other caches have in their names.
    """

    def answer(self, name: bytes, measure: Callable[[], Block]) -> Block:
        """Of the processes that lack it, one measures and the rest wait."""
        if (block := self._kept(name)) is not None:
            return block
        with Space.current().turn("records", name.hex()):
            if (block := self._kept(name)) is None:
                with self.making():
                    block = measure()
                if not block.faults:  # They may have been this run's own, as a crash is.
                    self.remember([Key(name)], [(block.columns, block.size)])
        return block

    def distrust(self, reason: str) -> None:
        """From now on, answers are kept for this run only."""
        self._inputs.unknown = self._inputs.unknown or reason

    def _kept(self, name: bytes) -> Block | None:
        (kept,) = self.recall([Key(name)])
        return None if kept is None else Block(kept[0], kept[1], [])

    def _warn(self) -> None:
        if not self._has_warned:  # Nobody asked for it to be kept, so it is no warning.
            self._has_warned = True
            log.info("What is measured is not kept for later runs, since %s.", self._inputs.unknown)
