"""The variables that launchers set. `{n}` is a process's number of two, and `{m}` the other's."""

import json

# How the name of each variable begins that the tests must not inherit.
PREFIXES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TF_CONFIG"),
    *("TORCHELASTIC_", "SLURM_", "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL", "MV2_", "PALS_", "JSM_"),
    *("HOROVOD_", "SM_HOSTS", "PJRT_", "TPU_", "JAX_COORDINATOR_", "AWS_BATCH_"),
)

SBATCH = "SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8 SLURM_PROCID=0 SLURM_LOCALID=0"
SALLOC = SBATCH + " SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"
SRUN = "SLURM_JOB_ID=1 SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={n}"


def variables(text, n=0):
    return dict(word.split("=") for word in text.format(n=n, m=1 - n).split())


def tf_config(cluster, job, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}
