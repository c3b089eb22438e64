"""Each program holds several checks of one framework."""

import pytest

from support import free_port
from warm import TORCHRUN

FORKED = "--run-path --start-method=fork"


def test_jax_on_four_devices(passes):
    passes("jax", "jax_devices", XLA_FLAGS="--xla_force_host_platform_device_count=4")


def test_jax_in_two_processes(launch):
    port, flags = free_port(), "--xla_force_host_platform_device_count=2"
    processes = [launch("jax", "jax_processes", port, rank, XLA_FLAGS=flags) for rank in (0, 1)]
    outputs = [process.communicate()[0] for process in processes]
    assert not any(process.returncode for process in processes), "\n".join(outputs)


def test_tensorflow(passes):
    passes("tensorflow", "tensorflow_devices")


@pytest.mark.parametrize(
    "backend", ["tensorflow", pytest.param("jax", marks=pytest.mark.slow), "torch"]
)
def test_keras(passes, backend):
    passes(backend, "keras_fit")


def test_keras_on_two_torch_ranks(passes):
    passes("torch", "keras_ranks", ranks=2)


def test_inside_torchs_own_loader(passes):
    passes("torch", "torch_wrapped")


def test_lightning(passes):
    passes("torch", "lightning_fit")


def test_lightning_and_distributed_checkpoints_on_two_ranks(passes):
    passes("torch", "torch_ranks", ranks=2)


def test_accelerate_on_two_ranks(passes):
    passes("torch", "accelerate_ranks", ranks=2)


def test_transformers_on_two_ranks(passes):
    passes("torch", "transformers_trainer", ranks=2)


@pytest.mark.slow
def test_checkpoints_and_evaluation_on_two_ranks_and_then_three(passes):
    for ranks in (2, 3):
        passes("torch", "more_ranks", ranks=ranks)


def torchrun(launch, program, ranks, name, how=""):
    before = [TORCHRUN, f"--nproc-per-node={ranks}", *how.split()]
    job = launch("torch", program, name, before=before)
    return job.communicate()[0]


@pytest.mark.slow
def test_a_torchrun_job_killed_and_resumed_ends_with_the_same_weights(launch):
    # Only the second run's ranks need be fresh interpreters, to share nothing with the first's.
    first = torchrun(launch, "torchrun_job", 2, "first", FORKED)
    assert "Killed at step 10" in first and "ChildFailedError" in first, first
    second = torchrun(launch, "torchrun_job", 2, "second")
    assert "Resumed at step 8: the same weights" in second, second


def test_a_packed_mix_loses_a_worker_and_goes_on_with_more_ranks_and_other_weights(launch):
    for ranks in (2, 3, 4):
        output = torchrun(launch, "torchrun_mix", ranks, ranks, FORKED)
        assert output.count("is right") == ranks, output


@pytest.mark.slow
def test_iterable_datasets_on_two_ranks(passes):
    passes("torch", "iterables", ranks=2)


def test_dataloader(passes):
    passes("torch", "dataloader")


@pytest.mark.slow
def test_dataloader_on_two_ranks(passes):
    passes("torch", "dataloader_ranks", ranks=2)
