"""The manual's recipes for Slurm and Kubernetes do what it says of them."""

import os
import re
import subprocess
import sys

from manual import blocks

STAND_INS = {
    "hostname": "echo 127.0.0.1",
    "feedline": f'exec {sys.executable} -m feedline "$@"',
    "sbatch": 'bash -c "${@: -1}" >/dev/null 2>&1 </dev/null & echo $!',
    "scancel": 'kill "$1"',
    "python": f'exec {sys.executable} "$@"',
}
TRAINER = """
import os, sys, feedline as fl
with fl.Loader(fl.source([7]), service=sys.argv[2]) as loader:
    print(*loader, sys.argv[2], os.environ["FEEDLINE_TOKEN"], flush=True)
sys.stdin.read()
"""


def test_two_slurm_jobs_on_one_node_have_a_service_each(tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train.py").write_text(TRAINER)
    (script,) = blocks("deployment.md", "bash")
    command = ["bash", "-c", script.text.replace("0.0.0.0", "127.0.0.1")]
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "1"}
    options = {"cwd": tmp_path, "env": env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **options) as one, subprocess.Popen(command, **options) as two:
        samples, addresses, tokens = zip(
            *(job.stdout.readline().split() for job in (one, two)), strict=True
        )
    assert samples == (b"7", b"7") and len({*addresses, *tokens}) == 4
    assert one.returncode == two.returncode == 0


def test_a_pods_cache_evicts_before_kubernetes_does():
    (manifests,) = blocks("deployment.md", "yaml")
    cache, volume, pod = (
        int(re.search(rf"{setting}: (\d+)G", manifests.text)[1])
        for setting in ("FEEDLINE_CACHE_SIZE, value", "sizeLimit", "ephemeral-storage")
    )
    assert cache < volume < pod
