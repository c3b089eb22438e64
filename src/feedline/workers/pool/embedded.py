"""A loader's own worker processes, each on a socket pair, and replaced when they die."""

import functools

from feedline.core.buffers import anonymous_file
from feedline.core.machine import rank_cores
from feedline.workers.pool.link import FailedStartError
from feedline.workers.pool.pool import Pool
from feedline.workers.pool.waiting import retry_delay
from feedline.workers.process.spawn import Seat, Spawner


def start_workers(pool: Pool, count: int | None) -> None:
    """With no count: a process for each of this rank's cores, shared with its other loaders."""
    spawner = Spawner()
    pool.expected = count or rank_cores()
    for number in range(pool.expected):
        seat = None if count else (_seats(), number)
        pool.start_thread(functools.partial(_keep_worker, pool, spawner, seat), awaited=True)


@functools.cache
def _seats() -> int:
    return anonymous_file(0)


def _keep_worker(pool: Pool, spawner: Spawner, seat: Seat | None) -> None:
    failed_starts = 0
    while not pool.closing.is_set():
        try:
            with spawner.child(seat) as child:
                pool.serve(child.channel, f"process {child.process.pid}", ending=child.ending)
            failed_starts = 0
        except FailedStartError:
            failed_starts += 1
            if pool.is_hopeless(failed_starts):
                raise
            pool.closing.wait(retry_delay(failed_starts))
