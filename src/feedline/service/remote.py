"""A loader's connections to a service's workers, which it finds through the dispatcher."""

import bisect
import functools
import itertools
import logging
import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from feedline.code import packages
from feedline.core.errors import WorkersError
from feedline.core.shortage import is_shortage, with_fix
from feedline.service.dispatcher import CHECK_DISPATCHER, SILENCE_SECONDS
from feedline.service.net.listener import Address
from feedline.service.net.network import connect
from feedline.workers.pool.link import BusyError, FailedStartError
from feedline.workers.pool.pool import Pool
from feedline.workers.pool.waiting import retry_delay
from feedline.workers.sharing import number_of, share_key_for
from feedline.workers.wire.reports import Directory, Offer, Progress
from feedline.workers.wire.trust import RefusedError, Role, load_token

CONNECT_SECONDS = 10.0  # A dispatcher that has never answered is most likely a wrong address.
OUTAGE_SECONDS = 120.0

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 2.0
_SETTLE_SECONDS = 3.0  # Long enough for all workers to report to a dispatcher that has restarted.

log = logging.getLogger("feedline")


class Share(NamedTuple):
    """What jobs must have in common to share processes."""

    name: str
    digest: str  # Of the pipeline before `batch`, and the seed.


@dataclass
class _Slot:
    """One of the processes that a worker offers."""

    address: Address
    number: int  # Within its worker.
    name: int  # By which every job knows it.
    taken: bool = False
    retry_at: float = 0.0  # Infinite once it has refused the job.
    failed_starts: int = 0
    problem: str = ""


class _Ring:
    """All slots, as every rank counts them: each worker's first, then each one's second, and on.

    They are never listed, since a rank uses few and the trainer's GIL would pay for all.
    """

    def __init__(self, offers: list[Offer]) -> None:
        self.workers, self.made_at = set(offers), time.monotonic()
        offers = sorted(offers, key=lambda offer: offer.identity)
        self._rounds: list[list[Offer]] = []
        for count in sorted({offer.processes for offer in offers}):
            able = [offer for offer in offers if offer.processes >= count]
            self._rounds += [able] * (count - len(self._rounds))
        self._starts = [0, *itertools.accumulate(map(len, self._rounds))]
        self.size = self._starts[-1]

    def around(self, first: int) -> Iterator[tuple[Offer, int]]:
        for index in itertools.chain(range(first, self.size), range(first)):
            number = bisect.bisect(self._starts, index) - 1
            yield self._rounds[number][index - self._starts[number]], number


class ServiceClient:
    """Keeps a rank connected to its share of the service. The dispatcher may come and go."""

    def __init__(
        self,
        pool: Pool,
        dispatcher: Address,
        rank: int,
        world_size: int,
        timeout: float | None,
        share: Share | None,
        modules: Sequence[str] = (),
    ) -> None:
        self._pool, self._dispatcher, self._timeout = pool, dispatcher, timeout
        self._rank, self._world_size = rank, world_size
        self._share, self._packages = share, packages.as_text(modules)
        self._imports_for_itself = False  # Once a shared import has proved too early for the job.
        self._token = load_token()
        self._ring = _Ring([])
        self._slots: dict[tuple[Offer, int], _Slot] = {}  # Those that this rank has tried.
        self._has_answered = False
        self._connected_at = 0.0
        self._identity = secrets.token_hex(8)
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        name = f"{program or 'python'} on {socket.gethostname()}, process {os.getpid()}"
        self._name = name.encode(errors="replace").decode()

    def start(self) -> None:
        self._explain_unreachable(TimeoutError("no answer yet"))
        self._pool.start_thread(self._follow_dispatcher, awaited=False)

    def follow(self, directory: Directory) -> None:
        if directory.offers is not None:
            self._has_answered, self._ring = True, _Ring(directory.offers)
        self._review()
        self._connect()

    def _follow_dispatcher(self) -> None:
        while not self._pool.closing.is_set():
            try:
                self._poll()
            except (OSError, RefusedError) as error:
                if isinstance(error, RefusedError) and not self._has_answered:
                    raise
                self._explain_unreachable(error)
            self._connect()
            self._pool.closing.wait(_POLL_SECONDS)

    def _poll(self) -> None:
        with (
            connect(self._dispatcher, Role.DISPATCHER, self._token) as channel,
            self._pool.holding(channel.socket),
        ):
            channel.socket.settimeout(SILENCE_SECONDS)
            while not self._pool.closing.is_set():
                channel.send(self._progress())
                self.follow(channel.expect(Directory))
                self._pool.closing.wait(_POLL_SECONDS)

    def _progress(self) -> Progress:
        share = self._share and self._share.name
        who = (self._identity, self._name, share, self._rank, self._world_size)
        return Progress(*who, workers=self._pool.workers, **self._pool.tally.totals())

    def _review(self) -> None:
        # One in use is kept, for a dispatcher that has just restarted knows too few workers.
        self._slots = slots = {
            key: slot
            for key, slot in self._slots.items()
            if slot.taken or key[0] in self._ring.workers
        }
        problem = next((slot.problem for slot in slots.values() if slot.problem), None)
        refusals = sum(slot.retry_at == math.inf for slot in slots.values())
        if 0 < refusals == len(slots) >= self._ring.size:
            raise WorkersError(problem)
        self._explain(
            problem
            or f"The service at {self._dispatcher} has no workers. Start some with "
            f"`feedline worker {self._dispatcher}`."
        )

    def _connect(self) -> None:
        """Each rank starts at its own share of the slots, so a core gets about one process.

        When workers come or go the shares move, and a rank follows once they have settled.
        """
        ring, now = self._ring, time.monotonic()
        taken = {key: slot for key, slot in self._slots.items() if slot.taken}
        if self._pool.closing.is_set():  # Which is why slots may have come free.
            return
        total = ring.size + sum(worker not in ring.workers for worker, _ in taken)
        # A shared block may lie with any process, and all ranks use the same ones anyway.
        self._pool.expected = share = total if self._share else math.ceil(total / self._world_size)
        wanted = share - len(taken)
        if self._pool.all_are_silent() and now > self._connected_at + _RETRY_SECONDS:
            wanted = max(wanted, 1)  # Better another rank's slot than to wait on a frozen one.
        first = self._rank * ring.size // self._world_size
        has_settled = now > ring.made_at + _SETTLE_SECONDS
        for step, key in enumerate(ring.around(first)):
            if wanted <= 0 and not (has_settled and step < share):
                break
            if key not in taken and (slot := self._slot(*key)).retry_at <= now:
                slot.taken, wanted, self._connected_at = True, wanted - 1, now
                self._pool.start_thread(functools.partial(self._use, slot), awaited=False)
        if has_settled and len(taken) > share:
            borrowed = taken.keys() - itertools.islice(ring.around(first), share)
            self._pool.trim(share, {taken[key].name for key in borrowed})

    def _slot(self, worker: Offer, number: int) -> _Slot:
        if (worker, number) not in self._slots:
            address = Address(worker.host or self._dispatcher.host, worker.port)
            self._slots[worker, number] = _Slot(
                address, number, number_of((worker.identity, number))
            )
        return self._slots[worker, number]

    def _use(self, slot: _Slot) -> None:
        began, is_fresh = time.monotonic(), self._imports_for_itself
        share_key = share_key_for(*self._share, slot.number, is_fresh) if self._share else b""
        imports = b"" if is_fresh else self._packages
        try:
            with connect(slot.address, Role.WORKER, self._token, share_key, imports) as channel:
                slot.problem = ""
                self._pool.serve(channel, f"at {slot.address}", slot.name)
            slot.failed_starts = 0
        except packages.EarlyImportError as error:
            self._imports_for_itself = True
            log.info("%s, so the service's processes import its packages for themselves.", error)
        except BusyError as error:
            slot.problem, slot.retry_at = str(error), began + _RETRY_SECONDS
        except OSError as error:
            slot.retry_at = time.monotonic() + _RETRY_SECONDS
            fix = "Start it with a --host and --port that trainers can reach."
            slot.problem = f"Cannot reach the worker at {slot.address}: {with_fix(error, fix)}"
            if is_shortage(error):  # Or the job would only be slower, for no reason that shows.
                self._pool.warn_once(f"Cannot connect to all the workers: {with_fix(error)}")
        except (FailedStartError, RefusedError) as error:
            slot.failed_starts += 1
            slot.retry_at = time.monotonic() + retry_delay(slot.failed_starts)
            if isinstance(error, RefusedError) or self._pool.should_give_up(slot.failed_starts):
                slot.problem, slot.retry_at = str(error), math.inf
                self._pool.warn_once(slot.problem.partition("\n")[0])
        finally:
            slot.taken = False

    def _explain_unreachable(self, error: Exception) -> None:
        why = with_fix(error, CHECK_DISPATCHER)
        self._explain(f"Cannot reach the service at {self._dispatcher}: {why}")

    def _explain(self, explanation: str) -> None:
        default = OUTAGE_SECONDS if self._has_answered else CONNECT_SECONDS
        self._pool.outage, self._pool.timeout = explanation, self._timeout or default
