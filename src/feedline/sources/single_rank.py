"""Lets the user's code see a job of one rank, so that it keeps no share of its own.

Lanes divide an iterable. One that also divided itself would lose samples, and other ones in each
place: a trainer has a process group, its workers only its variables, and a service neither.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "HOROVOD_RANK")
_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "HOROVOD_SIZE")
VARIABLES = {
    **dict.fromkeys([*_RANKS, "OMPI_COMM_WORLD_RANK", "PMI_RANK"], "0"),
    **dict.fromkeys([*_SIZES, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"], "1"),
}

_one_thread = threading.RLock()  # Or two could put back each other's replacements.


@contextlib.contextmanager
def as_the_only_rank() -> Iterator[None]:
    """For this thread alone, since a trainer's others may be in the middle of a collective."""
    with contextlib.ExitStack() as stack:
        for owner, name, change in list(_replacements()):
            stack.enter_context(_one_thread)
            stack.callback(setattr, owner, name, real := vars(owner)[name])
            setattr(owner, name, _changed_here(real, change))
        yield


def _replacements() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each function's owner and name, and what to make of its result and its arguments."""
    if any(os.environ.get(name, value) != value for name, value in VARIABLES.items()):
        yield type(os.environ), "__getitem__", lambda real, _, name: VARIABLES.get(name, real)
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        # All of torch's functions ask here, under whichever names they were imported.
        yield type(torch.distributed_c10d._world), "default_pg", lambda *_: None
    if jax := sys.modules.get("jax"):
        yield jax, "process_index", lambda *_: 0
        yield jax, "process_count", lambda *_: 1


def _changed_here(real: Any, change: Callable[..., Any]) -> Any:
    if isinstance(real, property):
        return real.getter(_changed_here(real.fget, change))
    thread = threading.get_ident()

    def changed(*arguments: Any, **options: Any) -> Any:
        result = real(*arguments, **options)
        return change(result, *arguments) if threading.get_ident() == thread else result

    return changed
