"""This rank's share of the machine."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from feedline.core import linux
from feedline.core.launchers import SLURM_TASKS, local_ranks
from feedline.core.linux import allowed_cores


def usable_cores() -> int:
    """Cores that this process may use, given its affinity and its container's quota."""
    return math.ceil(min([allowed_cores(), *(quota for quota, _ in _core_quotas())]))


def rank_cores() -> int:
    """Usable cores, divided among the ranks on this host."""
    ranks, variable = local_ranks()
    # A launcher may have pinned each rank to a share already, so it is its cores that are divided.
    host = max(allowed_cores(), allowed_cores(_launcher(variable)))
    allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if variable == SLURM_TASKS and allocated.isdecimal():  # Slurm's daemon may have the whole node.
        host = min(host, int(allocated))
    quotas = (math.ceil(quota) // _sharers(group, ranks) for quota, group in _core_quotas())
    return max(1, min(allowed_cores(), host // ranks, *quotas))


def rank_memory() -> int:
    """Bytes of memory, within the container's limit, divided among the ranks on this host."""
    physical, (ranks, _) = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), local_ranks()
    limits = [*_cgroup_values("memory.max"), *_cgroup_values("memory.limit_in_bytes", "memory")]
    return min([physical // ranks, *(size // _sharers(group, ranks) for (size,), group in limits)])


def _launcher(variable: str) -> int:
    """The nearest ancestor that is not just a script around this rank, pinned along with it."""
    pid = os.getppid()
    while variable and (parent := linux.parent_if_set(pid, variable)) is not None:
        pid = parent
    return pid


def _sharers(group: Path, ranks: int) -> int:
    """How many of the host's ranks a control group may hold. A rank can have one to itself."""
    if ranks == 1 or re.fullmatch(r"task_\d+", group.name):  # Slurm's name for that.
        return 1
    return min(ranks, _processes_in(group) or ranks)


@functools.cache  # So that a second loader does not count the first one's workers.
def _processes_in(group: Path) -> int:
    try:
        return sum(len(path.read_text().split()) for path in group.rglob("cgroup.procs"))
    except OSError:
        return 0


def _core_quotas() -> Iterator[tuple[float, Path]]:
    for (quota, period), group in _cgroup_values("cpu.max"):
        yield quota / period, group
    for ((quota,), group), ((period,), _) in zip(
        _cgroup_values("cpu.cfs_quota_us", "cpu"),
        _cgroup_values("cpu.cfs_period_us", "cpu"),
        strict=False,
    ):
        if quota > 0:
            yield quota / period, group


def _cgroup_values(name: str, controller: str = "") -> Iterator[tuple[list[int], Path]]:
    """The numbers in a control file, and its folder, for this process's group and those above."""
    for group in linux.control_groups(controller):
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            yield [int(word) for word in (group / name).read_text().split()], group
