"""Runs scripts, each in a process of its own, but imports what they share only once.

Importing torch takes longer than a measurement does.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path


class Forker(subprocess.Popen):
    def __init__(self, *modules: str) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        super().__init__([sys.executable, __file__, *modules], text=True, **pipes)

    def run(self, words: list[str], variables: dict[str, str], output: Path) -> int:
        """The script's exit status."""
        print(json.dumps([words, variables, str(output)]), file=self.stdin, flush=True)
        return int(self.stdout.readline())


def _run(words: list[str], variables: dict[str, str], output: str) -> None:
    with open(output, "w") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(variables)
    sys.path[1:1] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with contextlib.suppress(ImportError):  # The scripts will say so.
            importlib.import_module(name)
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=_run, args=json.loads(line))
        process.start()
        process.join()
        print(process.exitcode, flush=True)
