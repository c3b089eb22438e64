"""Which of how many trainers this process is."""

import logging
import sys
from typing import NamedTuple

from feedline.core import launchers
from feedline.core.callers import lightning_strategy
from feedline.core.errors import UsageError, whole_number
from feedline.loader.frameworks import model_parallel

log = logging.getLogger("feedline")


class Ranks(NamedTuple):
    rank: int
    world_size: int


class Found(NamedTuple):
    ranks: Ranks
    origin: str
    shares_model: bool = False  # Whether several processes are this one rank.


class RankFinder:
    """A loader's ranks. They are fixed at first use, which may come before a framework starts."""

    def __init__(self, rank: object, world_size: object) -> None:
        self.given = _given_ranks(rank, world_size)
        self._first: Found | None = None

    def ranks(self) -> Ranks:
        if self.given:
            return self.given
        if self._first is None:
            self._first = _found()
            log.info("This loader is rank %d of %d, from %s.", *self._first.ranks, self._first[1])
        return self._first.ranks

    def check(self) -> None:
        """Refuse ranks that a framework has since contradicted."""
        if self.given:
            if found := _from_layout():
                _check_replicas(self.given, found)
        elif first := self._first:
            # A job's group may be gone again, and a layout shows only while it is in use.
            is_settled = first.ranks.world_size > 1 or first.shares_model
            now = _from_frameworks() if is_settled else _found()
            if not now or now.ranks == first.ranks or (first.shares_model and not now.shares_model):
                return
            raise UsageError(
                f"This loader was first used as rank {first.ranks.rank} of "
                f"{first.ranks.world_size}, but {now.origin} now says {now.ranks.rank} of "
                f"{now.ranks.world_size}. Initialise the ranks before using the loader, even for "
                "its length, or pass rank= and world_size=."
            )


def detect_ranks() -> tuple[Ranks, str]:
    """The ranks, and where they were found."""
    return _found()[:2]


def _found() -> Found:
    if found := _from_frameworks():
        return found
    if launch := launchers.launch():
        if launch.ranks is None:
            raise _unclear(f"The environment has {launch.origin}")
        return Found(Ranks(*launch.ranks), launch.origin)
    xla = sys.modules.get("torch_xla")  # Under SPMD, its hosts may all want the same batch.
    if xla and xla._XLAC._xla_runtime_is_initialized() and xla.runtime.process_count() > 1:
        raise _unclear("torch_xla runs on several hosts")
    return Found(Ranks(0, 1), "the default")


def _check_replicas(ranks: Ranks, found: Found) -> None:
    """A loader of one rank gives every process the same rows, so that is always safe."""
    if found.shares_model and ranks.world_size > 1 and ranks != found.ranks:
        raise UsageError(
            f"This loader is rank {ranks.rank} of {ranks.world_size}, but in {found.origin} "
            "several processes hold parts of one model, and must get the same rows. Pass "
            f"rank={found.ranks.rank} and world_size={found.ranks.world_size} in this process."
        )


def _given_ranks(rank: object, world_size: object) -> Ranks | None:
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


def _from_frameworks() -> Found | None:
    if found := _from_layout():
        return found
    if (group := _from_group()) and group.origin == "torch.distributed":
        model_parallel.refuse_unknown_layout(sys.modules["torch.distributed"])
        if group.ranks.world_size > 1 and lightning_strategy():  # One with no layout.
            raise UsageError(
                "Lightning's trainer has one device, but torch.distributed has "
                f"{group.ranks.world_size} ranks, so this loader would give it only a share. For "
                "all the data, make a loader with rank=0 and world_size=1."
            )
    return group


def _from_layout() -> Found | None:
    if not (replica := model_parallel.framework_replica()):
        return None
    group = _from_group()
    shares_model = group is not None and replica.copies < group.ranks.world_size
    return Found(Ranks(replica.number, replica.copies), replica.origin, shares_model)


def _from_group() -> Found | None:
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    groups = []
    if torch and torch.is_available() and torch.is_initialized():
        groups.append(Found(Ranks(torch.get_rank(), torch.get_world_size()), "torch.distributed"))
    # Asking must not start JAX's backend. On TPUs, that finds the other hosts by itself.
    if jax and (
        jax.distributed.is_initialized()
        or (jax._src.xla_bridge.backends_are_initialized() and jax.process_count() > 1)
    ):
        groups.append(Found(Ranks(jax.process_index(), jax.process_count()), "jax.distributed"))
    return max(groups, key=lambda group: group.ranks.world_size > 1, default=None)


def _unclear(sign: str) -> UsageError:
    return UsageError(
        f"{sign}, so this may be one of several processes, but that does not settle which data is "
        "its own. If they train together, initialise torch.distributed or jax.distributed before "
        "using the loader, or pass it rank= and world_size=. If this one should read all the data, "
        "pass rank=0 and world_size=1."
    )


def refuse_torch_workers() -> None:
    """Even one worker repeats samples, since each epoch starts it with a fresh copy."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info and (info := get_worker_info()):
        raise UsageError(
            f"This loader is inside torch's DataLoader with num_workers={info.num_workers}. Each "
            "worker has its own copy, made anew for each epoch, so the same batches would come "
            "again. Loop over the loader directly: it has workers of its own."
        )
