"""Workers as Ray actors. Ray places and restarts them; this only says how many there should be.

The only module that imports Ray.
"""

import functools
import logging
import os
import secrets
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray

from feedline.core.errors import UsageError, WorkersError
from feedline.core.shortage import start_thread
from feedline.service.dispatcher import Dispatcher
from feedline.service.net.listener import Address
from feedline.service.ray.scaling import ROUND_SECONDS, Scaler
from feedline.service.remote import OUTAGE_SECONDS
from feedline.service.worker import Worker
from feedline.workers.wire.trust import load_token

_DRAIN_SECONDS = 60.0
_PLACEMENT_SECONDS = 30.0
_RETRY_SECONDS = 10.0
_EXIT_SECONDS = 3.0

# `serve` keeps one thread, and the other takes the short calls.
_FIXED_OPTIONS = {"max_restarts": -1, "max_task_retries": 0, "max_concurrency": 2}
_REFUSED_OPTIONS = {*_FIXED_OPTIONS, "lifetime", "name", "get_if_exists"}

log = logging.getLogger("feedline")


class FeedlineWorker:
    """The actor, by the name under which Ray's tools show it."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def serve(
        self, dispatcher: Address, processes: int, settings: dict[str, str], name: str
    ) -> None:
        # The token comes in a call, which goes straight from the driver to the actor. Ray would
        # store a constructor's arguments, and show a runtime environment in `ps` and its dashboard.
        os.environ.update(settings)
        self.stop()  # After a broken connection Ray calls again, while the first call still runs.
        self._worker = Worker(dispatcher, processes, name=name)
        self._worker.run(OUTAGE_SECONDS)

    def drain(self) -> None:
        if self._worker:
            self._worker.drain()

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()


@dataclass(eq=False)
class _Member:
    """One actor, and what is known of it."""

    actor: Any
    serving: Any  # Done once the worker has drained, or cannot run.
    name: str  # By which the dispatcher's directory shows whether it is up.
    drain_by: float | None = None


def node_address() -> str:
    """Connect, as Ray's own libraries do at first use. Returns where the cluster knows us."""
    if not ray.is_initialized():
        ray.init()
    return str(ray.util.get_node_ip_address())


def actor_class(processes: int, options: Mapping[str, Any] | None) -> Any:
    try:
        chosen = {"num_cpus": processes, **({} if options is None else options)}
        if refused := sorted(_REFUSED_OPTIONS.intersection(chosen)):
            raise ValueError(f"the service decides {refused[0]} itself")
        return ray.remote(**chosen, **_FIXED_OPTIONS)(FeedlineWorker)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"ray_options={options!r} is not allowed: {str(error).rstrip('.')}. Pass a dict of an "
            "actor's options, such as {'resources': {'preprocessing': 1}}."
        ) from None


class Fleet:
    """Actors belong to the process that made them, so Ray ends them when it ends."""

    def __init__(
        self, dispatcher: Dispatcher, address: Address, actors: Any, processes: int, scaler: Scaler
    ) -> None:
        self._dispatcher, self._actors, self._scaler = dispatcher, actors, scaler
        settings = {name: text for name, text in os.environ.items() if name.startswith("FEEDLINE_")}
        settings["FEEDLINE_TOKEN"] = os.fsdecode(load_token())
        self._arguments = (address, processes, settings)
        self._session = _session()
        self._members: list[_Member] = []
        self._retry_at, self._complete_at = 0.0, time.monotonic()
        self._warn = functools.lru_cache(1)(log.warning)  # Not the same twice in a row.
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Waits a while for the first workers, so that a faulty set-up shows as an error here."""
        self._resize(wanted := self._scaler.wanted)
        deadline = time.monotonic() + _PLACEMENT_SECONDS
        while len(self._up()) < wanted and time.monotonic() < deadline:
            for call in _done([member.serving for member in self._members]):
                raise WorkersError(self._failure(call))
            time.sleep(0.05)
        self._thread = start_thread("ray", self._run)

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        if _session() == self._session:  # Otherwise they are gone, and calls would fail.
            # Asked first, since Ray reports a killed call as a failure.
            for member in self._members:
                member.actor.stop.remote()
            _done([member.serving for member in self._members], _EXIT_SECONDS)
            for member in self._members.copy():
                self._remove(member)

    def _run(self) -> None:
        while not self._closing.wait(ROUND_SECONDS) and _session() == self._session:
            self._remove_ended()
            ready = len(self._up())
            ranks = [rank.latest for rank in self._dispatcher.overview().ranks]
            had = self._scaler.wanted
            if (wanted := self._scaler.step(ranks, ready)) != had:
                log.info("The service goes from %d workers to %d.", had, wanted)
            self._resize(wanted)
            self._note_shortage(ready, had)

    def _remove_ended(self) -> None:
        ended, now = _done([member.serving for member in self._members]), time.monotonic()
        for member in self._members.copy():
            if member.drain_by is None and member.serving in ended:
                self._retry_at = now + _RETRY_SECONDS
                self._warn("%s\nAnother will be tried.", self._failure(member.serving))
            if member.serving in ended or (member.drain_by and now > member.drain_by):
                self._remove(member)

    def _up(self) -> list[_Member]:
        reports = self._dispatcher.overview().workers
        names = {report.offer.identity.partition("/")[0] for report in reports}
        return [member for member in self._active() if member.name in names]

    def _resize(self, wanted: int) -> None:
        members, up, now = self._active(), set(self._up()), time.monotonic()
        for _ in range(wanted - len(members) if now >= self._retry_at else 0):
            actor, name = self._actors.remote(), secrets.token_hex(8)
            # Ray repeats this call each time that it restarts the actor.
            serving = actor.serve.options(max_task_retries=-1).remote(*self._arguments, name)
            self._members.append(_Member(actor, serving, name))
        # Those that are not up go first, and then the newest, whose caches are coldest.
        for member in sorted(members, key=lambda member: member not in up)[wanted:]:
            if member in up:
                member.actor.drain.remote()
                member.drain_by = now + _DRAIN_SECONDS
            else:
                self._remove(member)

    def _active(self) -> list[_Member]:
        return [member for member in self._members if member.drain_by is None]

    def _remove(self, member: _Member) -> None:
        ray.kill(member.actor)
        self._members.remove(member)

    def _failure(self, serving: Any) -> str:
        cause: object = "it stopped by itself."
        try:
            ray.get(serving)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
        return (
            "A worker cannot run on Ray. Each node needs Feedline installed, and must reach "
            f"{self._arguments[0]}. The cause: {cause}"
        )

    def _note_shortage(self, ready: int, wanted: int) -> None:
        now = time.monotonic()
        if ready >= wanted or now < self._retry_at + _RETRY_SECONDS:
            self._complete_at = now
        elif now - self._complete_at > _PLACEMENT_SECONDS:
            self._warn(
                f"Only {ready} of {wanted} workers are up on Ray. `ray status` says whether the "
                "others wait for resources: add nodes, or ask for less."
            )


def _session() -> tuple[str, str] | None:
    """It changes with `ray.shutdown`. Most calls after that would start Ray anew."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _done(calls: list[Any], timeout: float = 0) -> set[Any]:
    return set(ray.wait(calls, num_returns=len(calls), timeout=timeout)[0]) if calls else set()
