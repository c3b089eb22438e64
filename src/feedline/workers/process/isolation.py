"""Finds the samples that crash workers, by trying each in a process that can be spared.

It runs on the worker, which sees how each process ends. So a lost host or connection, which a
trainer cannot tell from a crash, is never laid at a sample's door. Nor is a kill or a want of
memory, which another run might not meet: if those keep coming, the request fails.
"""

import contextlib
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.execution.explaining import describe
from feedline.pipeline.request import Call, Measure, Request, Trial
from feedline.workers.job import Packed
from feedline.workers.process.spawn import Spawner
from feedline.workers.wire.messages import Ready, Work
from feedline.workers.wire.transport import Inbox, Reply

_MAX_CRASHES = 2
_MAX_KILLS = 4
_MAX_FAILED_STARTS = 10

_SET_UP = " A function's first call must do its set-up within that time too."
_IN_NO_SAMPLE = (
    "No one sample is the cause. Look at the workers' output, the reader, collate and the stages "
    "after batch, or try smaller batches."
)
_IN_A_CALL = "The workers' output shows where. Fix that code, or the sample that it was reading."
_MEMORY = (
    "If memory ran out, give the workers more, use fewer of them or smaller batches, or remove "
    "what is too large. This depends on the machine, so on_error does not apply."
)


class _EndedError(Exception):
    """A spare process has ended before it answered."""

    def __init__(self, ending: str, is_crash: bool) -> None:
        self.ending, self.is_crash = ending, is_crash

    def advice(self, for_crash: str) -> str:
        return f"{self.ending}. {for_crash if self.is_crash else _MEMORY}"


def answer_safely(job: Packed, request: Request, timeout: float | None) -> Any:
    tolerant = getattr(request.chunk if isinstance(request, Measure) else request, "tolerant", True)
    doomed: dict[int, str] = {}
    with _Spare(job, request, timeout) as spare:
        for row in range(spare.require(Trial(request, -1))):
            with contextlib.suppress(_EndedError):  # This process may have been worn by others.
                spare.ask(Trial(request, row))
                continue
            try:
                spare.confirm(Trial(request, row))
            except _EndedError as last:
                doomed[row] = "each fresh process that was given it alone " + last.advice(
                    "Fix or remove the sample, or pass on_error='replace'. The workers' output "
                    "may say more." + _SET_UP * ("sample_timeout" in last.ending)
                )
                if not (tolerant and last.is_crash):
                    return spare.require(Trial(request, row, {row: doomed[row]}))
        return spare.require(Trial(request, None, doomed))


class _Spare(contextlib.ExitStack):
    """A worker process of this worker's own, started anew after each crash."""

    def __init__(self, job: Packed, request: Request, timeout: float | None) -> None:
        super().__init__()
        self._job, self._request, self._timeout = job, request, timeout
        self._spawner, self._is_running = Spawner(is_for_spares=True), False

    def require(self, trial: Trial) -> Any:
        try:
            return self.confirm(trial)
        except _EndedError as last:
            raise FeedlineError(
                f"Each fresh process that made {describe(self._request)} "
                + last.advice(_IN_A_CALL if isinstance(self._request, Call) else _IN_NO_SAMPLE)
            ) from None

    def confirm(self, trial: Trial) -> Any:
        """A trial's answer. If it keeps ending fresh processes, raises how the last one ended."""
        crashes = kills = 0
        while True:
            try:
                return self.ask(trial)
            except _EndedError as last:
                crashes, kills = crashes + last.is_crash, kills + (not last.is_crash)
                if crashes == _MAX_CRASHES or kills == _MAX_KILLS:
                    raise

    def ask(self, trial: Trial) -> Any:
        if not self._is_running:
            self._start()
        try:
            self._child.channel.send(Work(0, trial, [], self._timeout))
            while not isinstance(reply := self._inbox.receive(), Reply):
                pass
        except OSError:
            raise self._ended() from None
        if isinstance(outcome := reply.outcome, FeedlineError):
            raise outcome
        return outcome.value

    def _start(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            self._child, self._is_running = self._spawner.child(), True
            self.callback(self._child.close)
            self._inbox = Inbox(channel := self._child.channel)
            try:
                self._job.send(channel)
                while not isinstance(channel.receive().message, Ready):
                    pass
                # A stream's block is read first, so that a sample is not blamed for its reader.
                self.ask(Trial(self._request, -1))
                return
            except OSError:
                last = self._ended()
            except _EndedError as error:
                last = error
        raise FeedlineError(
            f"Each fresh process that read {describe(self._request)} "
            + last.advice("Look at the workers' output, and at the file and its reader.")
        )

    def _ended(self) -> _EndedError:
        error = _EndedError(self._child.ending(), self._child.has_crashed())
        self._is_running = False
        self.close()
        return error
