"""Each process of a launcher gets its own share or is refused, and a lone one gets everything."""

import json
import sys
from types import SimpleNamespace

import pytest

import feedline as fl
from launchers import SALLOC, SBATCH, SRUN, tf_config, variables
from support import ids, numbers, run

PAIRS = {
    "torchrun": "RANK={n} WORLD_SIZE=2 LOCAL_RANK={n} TORCHELASTIC_RUN_ID=1",
    "DeepSpeed": "RANK={n} WORLD_SIZE=2 LOCAL_RANK={n} LOCAL_SIZE=2",
    "Open MPI": "OMPI_COMM_WORLD_RANK={n} OMPI_COMM_WORLD_SIZE=2 PMIX_RANK={n}",
    "MPICH": "PMI_RANK={n} PMI_SIZE=2 MPI_LOCALNRANKS=2",
    "MVAPICH": "MV2_COMM_WORLD_RANK={n} MV2_COMM_WORLD_SIZE=2",
    "Horovod": "HOROVOD_RANK={n} HOROVOD_SIZE=2",
    "PMI": "PMI_RANK={n} PMI_SIZE=2",
    "set from Slurm's": SRUN + " RANK={n} WORLD_SIZE=2",
    "torchrun in another order than Slurm's": SRUN + " RANK={m} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=1",
    "mpirun in a batch script": SBATCH + " OMPI_COMM_WORLD_RANK={n} OMPI_COMM_WORLD_SIZE=2",
    "mpiexec through srun": SRUN + " PMI_RANK={m} PMI_SIZE=2 MPI_LOCALNRANKS=1",
    "torchrun on SageMaker": 'SM_HOSTS=["a","b"] RANK={n} WORLD_SIZE=2',
}


@pytest.fixture
def samples_under(monkeypatch):
    def read(settings, **options):
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(name, value)
            return ids(run(numbers(6), **options))

    return read


@pytest.mark.parametrize("text", PAIRS.values(), ids=PAIRS)
def test_processes_of_one_job_get_their_own_shares(samples_under, text):
    shares = [samples_under(variables(text, n)) for n in (0, 1)]
    assert sorted(shares) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    "tasks",
    [
        [("worker", 0), ("worker", 1), ("worker", 2)],
        [("chief", 0), ("worker", 0), ("worker", 1)],
    ],
)
def test_tensorflows_chief_and_workers_share_and_its_evaluator_does_not(samples_under, tasks):
    jobs = [job for job, _ in tasks]
    cluster = {job: ["host:1"] * jobs.count(job) for job in jobs} | {"evaluator": ["host:1"]}
    assert [samples_under(tf_config(cluster, *task)) for task in tasks] == [[0, 3], [1, 4], [2, 5]]
    assert samples_under(tf_config(cluster, "evaluator", 0)) == list(range(6))


@pytest.mark.parametrize(
    "settings",
    [
        *(variables(SRUN, n) for n in (0, 1)),
        *(variables(SRUN + " PMI_RANK={n} PMI_SIZE=2", n) for n in (0, 1)),
        variables(SRUN + " SLURM_PTY_PORT=1", 1),  # srun, from an interactive shell.
        variables(SRUN + " RANK=0 WORLD_SIZE=2", 1),  # Exported by the batch script.
        variables("RANK=0 WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2"),
        variables("SLURM_PROCID=1 SLURM_NTASKS=2"),
        *(variables("WORLD_SIZE=2 NODE_RANK=0 LOCAL_RANK={n}", n) for n in (0, 1)),  # Lightning
        variables("WORLD_SIZE=2 RANK=0 LOCAL_RANK=1"),
        variables("LOCAL_RANK=1"),
        variables("RANK=2 WORLD_SIZE=2"),
        variables("OMPI_COMM_WORLD_SIZE=2"),
        variables("PMIX_RANK=1"),
        variables('SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-1'),
        variables("PJRT_LOCAL_PROCESS_RANK=0 PJRT_LOCAL_PROCESS_COUNT=4"),
        variables("TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=0"),
        variables("JAX_COORDINATOR_ADDRESS=127.0.0.1:1"),
        variables("TF_CONFIG=worker"),
        tf_config({"worker": ["a:1", "b:1"]}, "worker", 2),
        tf_config({"chief": ["a:1"], "worker": ["b:1"], "ps": ["c:1"]}, "chief", 0),
    ],
    ids=json.dumps,
)
def test_a_doubt_is_refused_until_the_ranks_are_given(samples_under, settings):
    with pytest.raises(fl.FeedlineError, match=r"environment has \w+=.*rank= and world_size="):
        samples_under(settings)
    assert samples_under(settings, rank=0, world_size=1) == list(range(6))
    assert samples_under(settings, rank=1, world_size=2) == [1, 3, 5]


@pytest.mark.parametrize(
    "settings",
    [
        variables(SBATCH),
        variables(SALLOC),
        variables(SBATCH + " SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=1"),
        variables(SBATCH + " SLURM_ARRAY_TASK_ID=3 SLURM_ARRAY_TASK_COUNT=4"),
        variables(SRUN + " SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=2"),
        variables(SRUN + " RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=1", 1),
        variables("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0"),
        variables('SM_HOSTS=["algo-1"] TPU_WORKER_HOSTNAMES=localhost TF_CONFIG={{}}'),
        variables("WORLD_SIZE=1 LOCAL_RANK=-1"),
        tf_config({"worker": ["a:1"]}, "worker", 0),
    ],
    ids=json.dumps,
)
def test_a_lone_process_gets_everything(samples_under, settings):
    assert samples_under(settings) == list(range(6))


def test_the_hosts_of_a_tpu_pod_are_refused(samples_under, monkeypatch):
    """Against a stand-in for torch_xla."""
    running = SimpleNamespace(_xla_runtime_is_initialized=lambda: True)
    xla = SimpleNamespace(_XLAC=running, runtime=SimpleNamespace(process_count=lambda: 2))
    monkeypatch.setitem(sys.modules, "torch_xla", xla)
    with pytest.raises(fl.FeedlineError, match=r"torch_xla.*rank= and world_size="):
        samples_under({})
