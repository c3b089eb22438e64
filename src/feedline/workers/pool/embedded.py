"""A loader's own worker processes, each on a socket pair, and replaced when they die."""

import contextlib
import functools

from feedline.code.packages import large_imports
from feedline.core.buffers import anonymous_file
from feedline.core.machine import rank_cores
from feedline.workers.pool.link import FailedStartError
from feedline.workers.pool.pool import Pool
from feedline.workers.pool.waiting import retry_delay
from feedline.workers.process.spawn import CoreLock, Spawner


def begin_imports(needs: object) -> None:
    """Have the large packages that `needs` refers to imported while the trainer does other work."""
    if modules := large_imports(needs):
        Spawner(modules).begin()


def start_workers(pool: Pool, count: int | None, spawner: Spawner) -> None:
    """With no count: a process for each of this rank's cores, shared with its other loaders."""
    pool.expected, pool.outage = count or rank_cores(), None
    for number in range(pool.expected):
        core_lock = None if count else (_lock_file(), number)
        pool.start_thread(functools.partial(_keep_worker, pool, spawner, core_lock), awaited=True)


@functools.cache
def _lock_file() -> int:
    return anonymous_file(0)


def _keep_worker(pool: Pool, spawner: Spawner, core_lock: CoreLock | None) -> None:
    failed_starts = 0
    while not pool.closing.is_set():
        try:
            with contextlib.closing(spawner.child(core_lock, unless=pool.closing)) as child:
                pool.serve(child.channel, f"process {child.pid}", ending=child.ending)
            failed_starts = 0
        except FailedStartError:
            failed_starts += 1
            if pool.should_give_up(failed_starts):
                raise
            pool.closing.wait(retry_delay(failed_starts))
