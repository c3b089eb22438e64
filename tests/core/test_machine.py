import os
import subprocess
import sys

import pytest

from feedline.core import linux, machine
from launchers import SALLOC, SBATCH, SRUN, tf_config, variables


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A 64-core host, with control groups laid out in a folder."""

    def lay_out(membership="0::/", files=(), pinned_to=64, settings=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(linux, "_CGROUPS", tmp_path)
        monkeypatch.setattr(
            linux, "_proc", lambda name: {"self/cgroup": membership.encode()}.get(name, b"")
        )
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64 if pid else pinned_to))
        for name, value in dict(settings).items():
            monkeypatch.setenv(name, value)

    return lay_out


def test_the_tightest_quota_above_a_process_applies(host):
    files = {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/memory.max": "4096"}
    host("0::/a/b", files)
    assert (machine.usable_cores(), machine.rank_memory()) == (3, 4096)


@pytest.mark.parametrize(("quota", "cores"), [("400000", 4), ("-1", 64)])
def test_version_1_quotas(host, quota, cores):
    host("4:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"})
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(("pinned_to", "share"), [(64, 8), (32, 8), (8, 8), (2, 2)])
def test_cores_are_divided_once_among_local_ranks(host, monkeypatch, pinned_to, share):
    host(pinned_to=pinned_to)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert machine.rank_cores() == share


STEP = "SLURM_STEP_ID=0 SLURM_PROCID=17 SLURM_STEP_NUM_TASKS=20 SLURM_STEP_TASKS_PER_NODE=8(x2),4"


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        (variables("LOCAL_SIZE=4"), 4),
        (variables("OMPI_COMM_WORLD_LOCAL_SIZE=4"), 4),
        (variables("MPI_LOCALNRANKS=4"), 4),
        (variables("MV2_COMM_WORLD_LOCAL_SIZE=4"), 4),
        (variables("HOROVOD_LOCAL_SIZE=4"), 4),
        (variables("PJRT_LOCAL_PROCESS_COUNT=4"), 4),
        (variables(STEP + " SLURM_NODEID=1"), 8),
        (variables(STEP + " SLURM_NODEID=2"), 4),
        (variables(SRUN), 2),
        (variables(SRUN + " SLURM_STEP_TASKS_PER_NODE=1(x2) LOCAL_WORLD_SIZE=4"), 4),
        (variables(SBATCH), 1),
        (variables(SALLOC), 1),
        (variables(SRUN + " SLURM_PTY_PORT=1"), 1),
        (variables(SBATCH + " MASTER_ADDR=127.0.0.1 WORLD_SIZE=4 LOCAL_RANK=0"), 4),  # Lightning
        (variables("MASTER_ADDR=pod-0 WORLD_SIZE=4 RANK=1"), 1),
        (tf_config({"chief": ["a:1"], "worker": ["b:1", "a:2"]}, "worker", 1), 2),
        (tf_config({"chief": ["a:1"], "worker": ["b:1", "a:2"]}, "worker", 0), 1),
    ],
    ids=str,
)
def test_each_launcher_divides_the_host(host, settings, ranks):
    host(files={"memory.max": "4096"}, settings=settings)
    assert (machine.rank_cores(), machine.rank_memory()) == (64 // ranks, 4096 // ranks)


@pytest.mark.parametrize(("pinned_to", "share"), [(64, 8), (16, 8), (8, 8)])
def test_slurm_divides_its_allocation_and_not_the_node(host, pinned_to, share):
    host(pinned_to=pinned_to, settings=variables(SRUN + " SLURM_CPUS_ON_NODE=16"))
    assert machine.rank_cores() == share


@pytest.mark.parametrize(
    ("group", "processes", "ranks"), [("task_1", "1 2 3", 1), ("pod", "1", 1), ("pod", "1 2 3", 2)]
)
def test_a_ranks_own_control_group_is_not_divided_again(host, group, processes, ranks):
    files = {"cpu.max": "400000 100000", "memory.max": "4096", "cgroup.procs": processes}
    files = {f"job/{group}/{name}": text for name, text in files.items()}
    host(f"0::/job/{group}", files, settings=variables(SRUN))
    assert (machine.rank_cores(), machine.rank_memory()) == (4 // ranks, 4096 // ranks)


def test_a_script_around_a_pinned_rank_is_not_taken_for_its_launcher():
    code = f"""
import os
from feedline.core import machine
os.sched_getaffinity = lambda pid: range(64 if pid == {os.getpid()} else 8)
print(machine.rank_cores())
"""
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, code]
    assert subprocess.check_output(command, env={**os.environ, "MPI_LOCALNRANKS": "8"}) == b"8\n"
