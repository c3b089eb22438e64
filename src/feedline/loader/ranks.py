"""Which of how many trainers this process is."""

import os
import sys
from typing import Any, NamedTuple

from feedline.core.errors import UsageError, whole_number


class Ranks(NamedTuple):
    rank: int
    world_size: int


def given_ranks(rank: object, world_size: object) -> Ranks | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise UsageError(
            f"Got rank={rank} and world_size={world_size}. Pass both, or neither to have them "
            "taken from torch, JAX or the environment."
        )
    ranks = Ranks(whole_number("rank", rank, 0), whole_number("world_size", world_size, 1))
    if ranks.rank >= ranks.world_size:
        raise UsageError(
            f"rank={rank} does not exist with world_size={world_size}. Ranks count from 0."
        )
    return ranks


def detect_ranks() -> tuple[Ranks, str]:
    """The ranks, and where they were found.

    Slurm's variables are not read: they are set for independent tasks too, which would each get
    a slice of the data without asking for one.
    """
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return Ranks(torch.get_rank(), torch.get_world_size()), "torch.distributed"
    jax = sys.modules.get("jax")
    if jax and _has_joined(jax):
        return Ranks(jax.process_index(), jax.process_count()), "jax.distributed"
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not rank and world_size in ("", "1"):
        return Ranks(0, 1), "the default"
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise UsageError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}. Set both, with "
            "RANK below WORLD_SIZE, or pass rank= and world_size= to the loader."
        )
    return Ranks(int(rank), int(world_size)), "RANK and WORLD_SIZE"


def _has_joined(jax: Any) -> bool:
    if hasattr(jax.distributed, "is_initialized"):
        return bool(jax.distributed.is_initialized())
    # Another library may have imported an older JAX, which has no public way to ask.
    return sys.modules["jax._src.distributed"].global_state.client is not None


def refuse_torch_workers() -> None:
    """Even one worker repeats samples, since each epoch starts it with a fresh copy."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info and (info := get_worker_info()):
        raise UsageError(
            f"This loader is inside torch's DataLoader with num_workers={info.num_workers}. Each "
            "worker has its own copy, made anew for each epoch, so the same batches would come "
            "again. Loop over the loader directly: it has workers of its own."
        )
