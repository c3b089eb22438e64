"""What launchers say, in the environment, of the processes that they have started."""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.core.callers import lightning_strategy

# Wherever launchers are listed, one that can run inside another comes before it.
_RANKS = [
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
]
_LOCAL_SIZES = [
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",  # DeepSpeed
    "PJRT_LOCAL_PROCESS_COUNT",  # torch_xla
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "PMI_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "JSM_NAMESPACE_LOCAL_SIZE",
]
# Values that show other processes, but not whether they train together, or not which one this is.
_SIGNS = {
    **dict.fromkeys(["LOCAL_RANK", "PMIX_RANK", "PALS_RANKID"], r"[1-9]\d*"),
    **dict.fromkeys(
        ["PJRT_LOCAL_PROCESS_COUNT", "JSM_NAMESPACE_SIZE", "AWS_BATCH_JOB_NUM_NODES"],
        r"[2-9]|[1-9]\d+",
    ),
    **dict.fromkeys(["SM_HOSTS", "TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"], ".+,.+"),
    "JAX_COORDINATOR_ADDRESS": ".+",
}
_SLURMS_OWN_STEPS = 0xFFFFFFF0  # The batch script and salloc's shell have ids from here on.
SLURM_TASKS = "SLURM_STEP_TASKS_PER_NODE"


class Launch(NamedTuple):
    origin: str  # The variables, as a message shows them.
    ranks: tuple[int, int] | None  # None if they leave a doubt.


class _Cluster(NamedTuple):
    ranks: tuple[int, int] | None
    on_this_host: int


def launch() -> Launch | None:
    """How this process was started, or None if it is alone."""
    ours, others = _pair("RANK", "WORLD_SIZE"), filter(None, _other_launches())
    if ours is None or ours.ranks is None:
        return ours or next(others, None)
    rank, size = ours.ranks
    if (_number("LOCAL_RANK") or 0) > rank:  # Lightning's processes inherit their parent's RANK.
        return Launch(_shown("RANK", "LOCAL_RANK"), None)
    # Only torchrun is sure to have set them for this process. Others may be left from a script.
    outer = None if "TORCHELASTIC_RUN_ID" in os.environ else next(others, None)
    theirs = outer and (outer.ranks or _slurm_task())
    if outer and theirs and theirs[1] >= size and theirs != ours.ranks:
        return Launch(f"{ours.origin}, but {outer.origin}", None)
    return ours


def local_ranks() -> tuple[int, str]:
    """How many of the job's processes share this host, and the variable that says so, if any."""
    for name in _LOCAL_SIZES:
        if (count := _number(name) or 0) > 1:
            return count, name
    if (count := _slurm_local_tasks()) > 1:
        return count, SLURM_TASKS
    if cluster := _tensorflow_cluster():
        return cluster.on_this_host, ""
    return max(1, _framework_local_ranks()), ""


def _other_launches() -> Iterator[Launch | None]:
    # srun can set PMI's variables for any tasks. MPICH's own launcher adds the local size.
    is_srun = "SLURM_STEP_ID" in os.environ and "MPI_LOCALNRANKS" not in os.environ
    for rank, size in _RANKS:
        found = None if is_srun and rank == "PMI_RANK" else _pair(rank, size)
        yield found if found and found.ranks != (0, 1) else None
    if cluster := _tensorflow_cluster():
        yield Launch(_shown("TF_CONFIG") or "tf.distribute's cluster", cluster.ranks)
    if _slurm_task() and not _is_slurm_shell():
        yield Launch(_shown("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), None)
    for name, pattern in _SIGNS.items():
        if re.fullmatch(pattern, _text(name)):
            yield Launch(_shown(name), None)


def _pair(rank_name: str, size_name: str) -> Launch | None:
    if not _text(rank_name) and _text(size_name) in ("", "1"):
        return None
    rank, size = _number(rank_name), _number(size_name)
    origin = f"{rank_name}={_text(rank_name)!r:.200} and {size_name}={_text(size_name)!r:.200}"
    return Launch(origin, (rank, size) if rank is not None and size and rank < size else None)


def _slurm_task() -> tuple[int, int] | None:
    """This task's number, and the count, if srun has started several.

    A batch script is task 0 of SLURM_NTASKS too, though it runs once.
    """
    task, step = _number("SLURM_PROCID"), _number("SLURM_STEP_ID")
    if task is None or (step or 0) >= _SLURMS_OWN_STEPS:
        return None
    allocated = _number("SLURM_NTASKS") if task or step is not None else None
    count = max(_number("SLURM_STEP_NUM_TASKS") or allocated or 1, task + 1)
    return (task, count) if count > 1 else None


def _is_slurm_shell() -> bool:
    """`srun --pty` gives its terminal to task 0, and the other tasks' shells end at once."""
    return "SLURM_PTY_PORT" in os.environ and _number("SLURM_PROCID") == 0


def _slurm_local_tasks() -> int:
    task = _slurm_task()
    if not task or (_is_slurm_shell() and _group()[0] != task[1]):
        return 1
    # As in "8(x2),6": eight tasks on each of two nodes, and six on the third.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _text(SLURM_TASKS) or _text("SLURM_TASKS_PER_NODE"))
    by_node = (int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1)))
    nodes = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or 1
    evenly = _number("SLURM_NTASKS_PER_NODE") or -(-task[1] // nodes)
    return min(task[1], next(itertools.islice(by_node, _number("SLURM_NODEID") or 0, None), evenly))


def _tensorflow_cluster() -> _Cluster | None:
    """None for a task that reads alone, as an evaluator does."""
    try:
        config = _running_tf_config() or json.loads(_text("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        hosts = {
            (job, int(index)): _host(address)
            for job in ("chief", "master", "worker")
            for tasks in [cluster.get(job, [])]
            for index, address in (tasks.items() if isinstance(tasks, dict) else enumerate(tasks))
        }
        if len(hosts) < 2 or task.get("type") in ("evaluator", "ps"):
            return None
        own = (task["type"], int(task.get("index", 0)))
        # With parameter servers, one coordinator may feed all the workers, or none of them.
        ranks = None if cluster.get("ps") else (sorted(hosts).index(own), len(hosts))
        return _Cluster(ranks, list(hosts.values()).count(hosts[own]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return _Cluster(None, 1)


def _running_tf_config() -> dict[str, Any] | None:
    """A strategy may have its cluster from a resolver, such as Slurm's, and not from TF_CONFIG."""
    module = sys.modules.get("tensorflow.python.eager.context")
    if not (
        server := getattr(module and module.context_safe(), "_collective_ops_server_def", None)
    ):
        return None
    cluster = {job.name: dict(job.tasks) for job in server.cluster.job}
    return {"cluster": cluster, "task": {"type": server.job_name, "index": server.task_index}}


def _framework_local_ranks() -> int:
    """Lightning's launcher, `torch.multiprocessing` and JAX set no variable for it."""
    if count := getattr(lightning_strategy(), "num_processes", 0):
        return int(count)
    size, address = _group()
    if address and _host(address) == "localhost":
        return size
    local_rank, torch = _number("LOCAL_RANK"), sys.modules.get("torch")
    if torch and size > 1 and (local_rank is not None or not address):
        devices = int(torch.accelerator.device_count()) or (1 if address else size)
        return min(size, max(devices, (local_rank or 0) + 1))
    return 1


def _group() -> tuple[int, str]:
    """How many processes there are, and where they meet."""
    jax, torch = sys.modules.get("jax._src.distributed"), sys.modules.get("torch.distributed")
    if jax and jax.is_initialized():
        return jax.global_state.num_processes, jax.global_state.coordinator_address
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_world_size(), _text("MASTER_ADDR")
    address = _text("MASTER_ADDR")
    return (address and _number("WORLD_SIZE")) or 1, address


def _host(address: str) -> str:
    is_loopback = re.match(r"(localhost|127[.\d]+|\[?::1\]?)(:\d+)?$", address)
    return "localhost" if is_loopback else address.rsplit(":", 1)[0]


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str) -> int | None:
    return int(text) if re.fullmatch(r"\d{1,10}", text := _text(name)) else None


def _shown(*names: str) -> str:
    return " and ".join(f"{name}={_text(name)!r:.200}" for name in names if _text(name))
