"""A loader's connections to a service's workers, which it finds through the dispatcher."""

import functools
import logging
import math
import os
import secrets
import socket
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

from feedline.core.errors import WorkersError
from feedline.service.dispatcher import SILENCE_SECONDS
from feedline.service.link import BusyError, FailedStartError
from feedline.service.network import Address, connect, reason
from feedline.service.patience import Vacancy, retry_delay
from feedline.service.pool import Pool
from feedline.service.reports import Directory, Lookup, Offer, Progress
from feedline.service.sharing import number_of, wish_for
from feedline.service.trust import RefusedError, Role, load_token

CONTACT_SECONDS = 10.0  # A dispatcher that has never answered is most likely a wrong address.
VACANCY_SECONDS = 120.0

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 2.0

log = logging.getLogger("feedline")


class Share(NamedTuple):
    name: str
    likeness: str  # Of the pipeline before `batch`, and the seed.


@dataclass
class _Place:
    """One of the processes that a worker offers."""

    address: Address
    identity: str
    number: int
    taken: bool = False
    retry_at: float = 0.0  # Infinite once it has refused the job.
    failed_starts: int = 0
    problem: str = ""


class Recruiter:
    """Keeps a rank connected to its share of the service. The dispatcher may come and go."""

    def __init__(
        self,
        pool: Pool,
        dispatcher: Address,
        rank: int,
        world_size: int,
        timeout: float | None,
        share: Share | None,
    ) -> None:
        self._pool, self._dispatcher, self._timeout = pool, dispatcher, timeout
        self._rank, self._world_size = rank, world_size
        self._share = share
        self._token = load_token()
        self._places: dict[tuple[Offer, int], _Place] = {}
        self._has_answered = False
        self._last_refusal = ""
        self._recruited_at = 0.0
        self._identity = secrets.token_hex(8)
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        name = f"{program or 'python'} on {socket.gethostname()}, process {os.getpid()}"
        self._name = name.encode(errors="replace").decode()

    def start(self) -> None:
        self._explain_unreachable("no answer yet")
        self._pool.start_thread(self._follow_dispatcher, awaited=False)

    def _follow_dispatcher(self) -> None:
        while not self._pool.closing.is_set():
            try:
                self._poll()
            except (OSError, RefusedError) as error:
                if isinstance(error, RefusedError) and not self._has_answered:
                    raise
                self._explain_unreachable(reason(error))
            self._recruit()
            self._pool.closing.wait(_POLL_SECONDS)

    def _poll(self) -> None:
        with (
            connect(self._dispatcher, Role.DISPATCHER, self._token) as channel,
            self._pool.holding(channel.socket),
        ):
            channel.socket.settimeout(SILENCE_SECONDS)
            edition, offers = "", list[Offer]()
            while not self._pool.closing.is_set():
                channel.send(Lookup(edition, self._progress()))
                directory = channel.expect(Directory)
                edition = directory.edition
                offers = offers if directory.offers is None else directory.offers
                self._learn(offers)
                self._recruit()
                self._pool.closing.wait(_POLL_SECONDS)

    def _progress(self) -> Progress:
        share = self._share and self._share.name
        who = (self._identity, self._name, share, self._rank, self._world_size)
        return Progress(*who, workers=self._pool.workers, **self._pool.tally.totals())

    def _learn(self, workers: list[Offer]) -> None:
        self._has_answered = True
        # A dispatcher that has just restarted knows fewer workers than there are.
        places = {key: place for key, place in self._places.items() if place.taken}
        for worker in workers:
            address = Address(worker.host or self._dispatcher.host, worker.port)
            for number in range(worker.processes):
                places[worker, number] = self._places.get((worker, number)) or _Place(
                    address, worker.identity, number
                )
        self._places = places
        problem = next((place.problem for place in places.values() if place.problem), None)
        if places and all(place.retry_at == math.inf for place in places.values()):
            raise WorkersError(problem)
        self._explain(
            problem
            or f"The service at {self._dispatcher} has no workers. Start some with "
            f"`feedline worker {self._dispatcher}`."
        )

    def _recruit(self) -> None:
        """Each rank starts at its own share of the places, so a core gets about one process."""
        keys = sorted(self._places, key=lambda key: (key[1], key[0].identity))
        places = [self._places[key] for key in keys]
        # A shared block may lie with any process, and all ranks use the same ones anyway.
        share = len(places) if self._share else math.ceil(len(places) / self._world_size)
        self._pool.expected = share
        first = self._rank * len(places) // self._world_size
        wanted = share - sum(place.taken for place in places)
        now = time.monotonic()
        if self._pool.all_are_silent() and now > self._recruited_at + _RETRY_SECONDS:
            wanted = max(wanted, 1)  # Better another rank's place than to wait on a frozen one.
        for place in places[first:] + places[:first]:
            if wanted > 0 and not place.taken and place.retry_at <= now:
                place.taken, wanted, self._recruited_at = True, wanted - 1, now
                self._pool.start_thread(functools.partial(self._use, place), awaited=False)

    def _use(self, place: _Place) -> None:
        try:
            wish = wish_for(*self._share, place.number) if self._share else b""
            name, number = f"at {place.address}", number_of((place.identity, place.number))
            with connect(place.address, Role.WORKER, self._token, wish) as channel:
                place.problem = ""
                self._pool.serve(channel, name, lambda e: f"was lost ({reason(e)})", number)
            place.failed_starts = 0
        except BusyError as error:
            place.problem, place.retry_at = str(error), time.monotonic() + _RETRY_SECONDS
        except OSError as error:
            place.retry_at = time.monotonic() + _RETRY_SECONDS
            place.problem = (
                f"Cannot reach the worker at {place.address}: {reason(error)}. Start it with a "
                "--host and --port that trainers can reach."
            )
        except (FailedStartError, RefusedError) as error:
            place.failed_starts += 1
            place.retry_at = time.monotonic() + retry_delay(place.failed_starts)
            if isinstance(error, RefusedError) or self._pool.is_hopeless(place.failed_starts):
                place.problem, place.retry_at = str(error), math.inf
                if place.problem != self._last_refusal:
                    self._last_refusal = place.problem
                    log.warning("%s", place.problem.partition("\n")[0])
        finally:
            place.taken = False

    def _explain_unreachable(self, why: str) -> None:
        self._explain(
            f"Cannot reach the service at {self._dispatcher}: {why}. Check the address, and that "
            "`feedline dispatcher` runs there, with --host if this is another machine."
        )

    def _explain(self, explanation: str) -> None:
        default = VACANCY_SECONDS if self._has_answered else CONTACT_SECONDS
        self._pool.vacancy = Vacancy(explanation, self._timeout or default)
