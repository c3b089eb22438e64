"""What many tests share. Workers import it along with the tests' functions, so it stays light."""

import contextlib
import hashlib
import io
import os
import socket
import subprocess
import sys
import tarfile
import textwrap
import time

import numpy as np

import feedline as fl


def numbers(count):
    return fl.arrays({"id": np.arange(count)})


def run(data, epochs=1, **options):
    """Every batch of some epochs, by default made in this process."""
    if "service" not in options:
        options.setdefault("workers", 0)
    with fl.Loader(data, **options) as loader:
        return [batch for _ in range(epochs) for batch in loader]


def ids(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]


def frozen(value):
    """A comparable form that tells apart types, dtypes, shapes and bytes."""
    if isinstance(value, np.ndarray | np.generic):
        digest = hashlib.sha256(value.tobytes()).hexdigest()
        return (type(value).__name__, value.dtype.str, value.shape, digest)
    if isinstance(value, dict):
        return ("dict", [(name, frozen(item)) for name, item in value.items()])
    if isinstance(value, list | tuple):
        return (type(value).__name__, [frozen(item) for item in value])
    return (type(value).__name__, value)


def pasted(said):
    """The first batch of the pipeline that `inspect` printed."""
    program = said[said.index("\nimport ") :].replace("Loader(data)", "Loader(data, workers=0)")
    exec(program, names := {})
    return names["batch"]


def write_tar(path, files, **options):
    with tarfile.open(path, "w", **options) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def is_alive(process):
    import psutil

    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_forker_or_worker(process):
    return "feedline.workers.process.forker" in " ".join(process.cmdline())


def worker_processes(pid=None):
    """Without the processes that they are forked from, which have the same command line."""
    import psutil

    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_forker_or_worker(child) and is_forker_or_worker(psutil.Process(child.ppid())):
                found.append(child)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def python(*arguments, env=(), prefix=(), **options):
    """Start Python, with its output as text in a pipe."""
    return subprocess.Popen(
        [*prefix, sys.executable, *map(str, arguments)],
        env={**os.environ, **dict(env)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def capped(code, seconds=20, memory=2 << 30, env=()):
    """The output of Python code that must succeed within caps on CPU time and address space."""
    caps = (
        "import resource; "
        f"resource.setrlimit(resource.RLIMIT_CPU, ({seconds}, {seconds})); "
        f"resource.setrlimit(resource.RLIMIT_AS, ({memory}, {memory}))\n"
    )
    # Each thread reserves address space, so the cap would otherwise depend on the machine's cores.
    lean = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    # The code may cap the size of files too, and Python would then keep bytecode that is cut short.
    with python("-B", "-c", caps + textwrap.dedent(code), env={**lean, **dict(env)}) as process:
        try:
            output = process.communicate()[0]
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output


def read_numbers(file):
    for line in file:
        yield {"id": int(line)}


def number_files(folder, sizes):
    """Text files of these many lines, which count up from 0 through all of them."""
    paths, start = [], 0
    for number, size in enumerate(sizes):
        paths.append(folder / f"{number:03}.txt")
        paths[-1].write_text("".join(f"{n}\n" for n in range(start, start + size)))
        start += size
    return paths


def number_stream(paths, **settings):
    return fl.files(paths, read_numbers, stream=fl.Streaming(**{"block_size": 4, **settings}))


def counter(path):
    """A function that notes each sample it gets, in any process, and one that reads the notes."""

    def noting(sample):
        with open(path, "a") as file:
            file.write(f"{int(sample['id'])}\n")
        return sample

    return noting, lambda: sorted(map(int, path.read_text().split())) if path.exists() else []
