"""This rank's share of the machine."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Cores that this process may use, given its affinity and its container's quota."""
    return math.ceil(min([_allowed_cores(), *_core_quotas()]))


def rank_cores() -> int:
    """Usable cores, divided among the ranks on this host."""
    # A launcher may have pinned each rank to a share already, so it is its cores that are divided.
    host = min([max(_allowed_cores(), _allowed_cores(os.getppid())), *_core_quotas()])
    return max(1, min(usable_cores(), math.ceil(host) // _local_ranks()))


def rank_memory() -> int:
    """Bytes of memory, within the container's limit, divided among the ranks on this host."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [*_cgroup_values("memory.max"), *_cgroup_values("memory.limit_in_bytes", "memory")]
    return min([physical, *(limit[0] for limit in limits)]) // _local_ranks()


def _local_ranks() -> int:
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(count)) if count.isdigit() else 1


def _allowed_cores(pid: int = 0) -> int:
    try:
        return len(os.sched_getaffinity(pid))
    except (AttributeError, OSError):
        return os.cpu_count() or 1


def _core_quotas() -> Iterator[float]:
    for quota, period in _cgroup_values("cpu.max"):
        yield quota / period
    for (quota,), (period,) in zip(
        _cgroup_values("cpu.cfs_quota_us", "cpu"),
        _cgroup_values("cpu.cfs_period_us", "cpu"),
        strict=False,
    ):
        if quota > 0:
            yield quota / period


def _cgroup_values(name: str, controller: str = "") -> Iterator[list[int]]:
    """The numbers in a control file, for this process's group and each group above it.

    Version 1 of cgroups has a tree for each controller; version 2 has one, with no name.
    """
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                    text = (_CGROUPS / controller / level / name).read_text()
                    yield [int(word) for word in text.split()]
