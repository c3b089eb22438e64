"""The store of torch.distributed or of JAX, in which ranks leave values without a collective."""

import contextlib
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


class _JaxValues:
    """JAX's coordinator, with the methods of torch's store."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.get, self.delete_key = client.key_value_try_get_bytes, client.key_value_delete

    def set(self, key: str, value: str | bytes, *, overwrite: bool = True) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._client.key_value_set_bytes(key, data, allow_overwrite=overwrite)

    def add(self, key: str, amount: int) -> int:
        return int(self._client.key_value_increment(key, amount))

    def compare_set(self, key: str, absent: str, value: str) -> Any:
        with contextlib.suppress(RuntimeError):  # It has one already.
            self.set(key, value, overwrite=False)
        return self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        try:
            return all(self.get(key) is not None for key in keys)
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
        return False


def job_store() -> JobStore | None:
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax._src.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        values = torch.distributed_c10d._get_default_store()
        return JobStore(values, torch.get_rank(), torch.get_world_size())
    if jax and hasattr((state := jax.global_state).client, "key_value_increment"):
        return JobStore(_JaxValues(state.client), state.process_id, state.num_processes)
    return None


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
