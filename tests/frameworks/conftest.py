"""Frameworks are slow to import and change the process, so they run as programs of their own."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from support import free_port, python

TESTS = Path(__file__).resolve().parents[1]
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(TESTS),
}


@pytest.fixture
def launch(tmp_path):
    """Starts one of `programs/` in an empty folder."""
    started = []

    def start_program(name, *arguments, before=(), **env):
        program = TESTS / "frameworks" / "programs" / f"{name}.py"
        options = {"env": {**SETTINGS, **env}, "cwd": tmp_path, "start_new_session": True}
        started.append(python(*before, program, *arguments, **options))
        return started[-1]

    yield start_program
    for process in started:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks.
        process.wait()
        process.stdout.close()


@pytest.fixture
def passes(launch):
    """Runs a program of checks on some ranks, each of which must get to the end."""

    def run_program(name, *arguments, ranks=1, **env):
        port = str(free_port())
        job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        places = [{**job, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
        processes = [launch(name, *arguments, **env, **(p if ranks > 1 else {})) for p in places]
        outputs = [process.communicate()[0] for process in processes]
        assert not any(process.returncode for process in processes), "\n".join(outputs)

    return run_program
