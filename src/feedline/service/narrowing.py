"""Finds the samples that crash workers, by trying each in a process that can be spared.

It runs on the worker, which sees how each process ends. So a lost host or connection, which a
trainer cannot tell from a crash, is never laid at a sample's door.
"""

import contextlib
import signal
import socket
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.pipeline.execution.explaining import describe
from feedline.pipeline.request import Measure, Request, Trial
from feedline.service.channel import Channel
from feedline.service.job import Packed
from feedline.service.messages import Ready, Work
from feedline.service.scheduler import Reply
from feedline.service.spawn import Spawner, how_it_ended
from feedline.service.transport import Inbox

_SET_UP = " A function's first call must do its set-up within that time too."

_STRIKES = 2
# These come from outside too, so they must strike more often before they are believed.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MAX_FAILED_STARTS = 10


class _CrashError(Exception):
    def __init__(self, ending: str, weight: float) -> None:
        self.ending, self.weight = ending, weight


def answer_safely(job: Packed, request: Request, timeout: float | None) -> Any:
    tolerant = getattr(request.read if isinstance(request, Measure) else request, "tolerant", True)
    doomed: dict[int, str] = {}
    with contextlib.closing(_Spare(job, request, timeout)) as spare:
        for row in range(spare.count_rows()):
            try:
                spare.ask(Trial(request, row))
            except _CrashError:
                if ending := spare.confirm(Trial(request, row))[1]:
                    doomed[row] = (
                        f"each fresh process that was given it alone {ending}. Mend or remove "
                        "the sample, or pass on_error='replace'. The workers' output may say more."
                    ) + _SET_UP * ("sample_timeout" in ending)
                    if not tolerant:
                        break
        return spare.insist(Trial(request, None, doomed))


class _Spare:
    """A worker process of this worker's own, started anew after each crash."""

    def __init__(self, job: Packed, request: Request, timeout: float | None) -> None:
        self._job, self._request, self._timeout, self._spawner = job, request, timeout, Spawner()
        self._running: contextlib.ExitStack | None = None

    def count_rows(self) -> int:
        count: int = self.insist(Trial(self._request, -1))
        return count

    def insist(self, trial: Trial) -> Any:
        value, ending = self.confirm(trial)
        if ending:
            raise FeedlineError(
                f"Each fresh process that made {describe(self._request)} {ending}, and no "
                "one sample is the cause. Look at the workers' output, the reader, collate and "
                "the stages after batch, or try smaller batches."
            )
        return value

    def confirm(self, trial: Trial) -> tuple[Any, str | None]:
        """A trial's answer; or if it keeps crashing, how the last process ended."""
        strikes = 0.0
        while True:
            try:
                return self.ask(trial), None
            except _CrashError as crash:
                if (strikes := strikes + crash.weight) >= _STRIKES:
                    return None, crash.ending

    def ask(self, trial: Trial) -> Any:
        if self._running is None:
            self._start()
        return self._exchange(trial)

    def close(self) -> None:
        if running := self._running:
            self._running = None
            running.close()

    def _start(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            self._running = stack = contextlib.ExitStack()
            ours, theirs = socket.socketpair()
            stack.enter_context(ours).settimeout(None)
            with theirs:
                self._process = stack.enter_context(self._spawner.process(theirs))
            self._channel = Channel(ours, None)
            self._inbox = Inbox(self._channel)
            try:
                self._job.send(self._channel)
                while not isinstance(self._channel.receive().message, Ready):
                    pass
                # A stream's block is read first, so that a sample is not blamed for its reader.
                self._exchange(Trial(self._request, -1))
                return
            except OSError:
                ending = how_it_ended(self._process)
                self.close()
            except _CrashError as crash:
                ending = crash.ending
        raise FeedlineError(
            f"Each fresh process that read {describe(self._request)} {ending}. Look at the "
            "workers' output, and at the file and its reader."
        )

    def _exchange(self, request: Request) -> Any:
        try:
            self._channel.send(Work(0, [request], [], self._timeout))
            while not isinstance(reply := self._inbox.receive(), Reply):
                pass
        except OSError:
            ending = how_it_ended(self._process)
            is_outside = -(self._process.returncode or 0) in _OUTSIDE_SIGNALS
            self.close()
            raise _CrashError(ending, 0.5 if is_outside else 1) from None
        if isinstance(outcome := reply.outcomes[0], FeedlineError):
            raise outcome
        return outcome.value
