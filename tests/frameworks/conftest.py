"""Frameworks are slow to import and change the process, so they run as programs of their own."""

import os
from pathlib import Path

import pytest

from support import free_port

TESTS = Path(__file__).resolve().parents[1]
PROGRAMS = TESTS / "frameworks" / "programs"


@pytest.fixture
def launch(start_with, tmp_path):
    """Starts one of `programs/` in an empty folder."""

    def start_program(framework, name, *arguments, before=(), **env):
        command = *before, PROGRAMS / f"{name}.py", *arguments
        paths = os.pathsep.join(
            filter(None, [str(PROGRAMS), str(TESTS), os.environ.get("PYTHONPATH")])
        )
        return start_with(framework, *command, env={"PYTHONPATH": paths, **env}, cwd=tmp_path)

    return start_program


@pytest.fixture
def passes(launch):
    """Runs a program of checks on some ranks, each of which must get to the end."""

    def run_program(framework, name, ranks=1, **env):
        port = str(free_port())
        job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        places = [{**job, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
        processes = [launch(framework, name, **env, **(p if ranks > 1 else {})) for p in places]
        outputs = [process.communicate()[0] for process in processes]
        assert not any(process.returncode for process in processes), "\n".join(outputs)

    return run_program
