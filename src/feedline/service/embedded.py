"""A loader's own worker processes, each on a socket pair, and replaced when they die."""

import functools
import socket

from feedline.core.buffers import anonymous_file
from feedline.core.machine import rank_cores
from feedline.service.channel import Channel
from feedline.service.link import FailedStartError
from feedline.service.patience import retry_delay
from feedline.service.pool import Pool
from feedline.service.spawn import Seat, Spawner, how_it_ended


def start_workers(pool: Pool, count: int | None) -> None:
    """With no count: a process for each of this rank's cores, shared with its other loaders."""
    spawner = Spawner()
    pool.expected = count or rank_cores()
    for number in range(pool.expected):
        seat = None if count else Seat(_seats(), number)
        pool.start_thread(functools.partial(_keep_worker, pool, spawner, seat), awaited=True)


@functools.cache
def _seats() -> int:
    return anonymous_file(0)


def _keep_worker(pool: Pool, spawner: Spawner, seat: Seat | None) -> None:
    failed_starts = 0
    while not pool.closing.is_set():
        try:
            _run_worker(pool, spawner, seat)
            failed_starts = 0
        except FailedStartError:
            failed_starts += 1
            if pool.is_hopeless(failed_starts):
                raise
            pool.closing.wait(retry_delay(failed_starts))


def _run_worker(pool: Pool, spawner: Spawner, seat: Seat | None) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs, spawner.process(theirs, seat) as process:
        theirs.close()  # Now the worker's death closes the connection.
        ours.settimeout(None)  # Whatever default the trainer has set.
        pool.serve(Channel(ours, None), f"process {process.pid}", lambda _: how_it_ended(process))
