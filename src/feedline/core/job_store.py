"""torch.distributed's store, in which ranks leave values for each other without a collective."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class JobStore(NamedTuple):
    values: Any  # A `torch.distributed.Store`.
    rank: int  # Of this process, among `size`.
    size: int

    def key(self, name: str) -> str:
        """The store outlives a restart of the ranks, and what they left before must not count."""
        return f"feedline {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {name}"


def job_store() -> JobStore | None:
    torch = sys.modules.get("torch.distributed")
    if not (torch and torch.is_available() and torch.is_initialized()):
        return None
    values = torch.distributed_c10d._get_default_store()
    return JobStore(values, torch.get_rank(), torch.get_world_size())


def wait_for(
    store: JobStore, keys: Sequence[str], seconds: float, pulse: Callable[[], object] = int
) -> dict[str, bytes]:
    """The values that have come, once all have, or `pulse` has stayed the same for so long."""
    pause, beat, deadline = 0.002, pulse(), time.monotonic() + seconds
    while not store.values.check(list(keys)):
        if beat != (beat := pulse()):
            deadline = time.monotonic() + seconds
        elif time.monotonic() > deadline:
            keys = [key for key in keys if store.values.check([key])]
            break
        time.sleep(pause := min(2 * pause, 0.25))
    return {key: store.values.get(key) for key in keys}
