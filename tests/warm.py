"""Programs that start with their framework imported, since importing takes most of their time.

One server imports the framework and Feedline, runs neither, and forks for each program. So a
program still has a process of its own, which it may change or kill, and which ends as Python does.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys

TORCHRUN = os.path.join(os.path.dirname(__file__), "loopback_torchrun.py")
IMPORTS = {
    "numpy": [],
    "feedline": ["feedline.cli.main", "feedline.tools.servers", "feedline.tools.status"],
    "jax": ["jax.numpy", "keras"],
    "tensorflow": ["tensorflow", "keras"],
    "torch": [
        *("torchvision", "torch.distributed.run", "keras", "lightning", "transformers.trainer"),
        "transformers.models.bert.modeling_bert",
    ],
}
# Some are read on import, so all programs have the same.
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    # Most of torch's first compilation goes to trying vector instructions and to its headers.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
}


class Server:
    def __init__(self, framework, home):
        self._settings = {**SETTINGS, "HF_HOME": str(home), "KERAS_HOME": str(home)}
        self._settings["KERAS_BACKEND"] = framework
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno()), *IMPORTS[framework]]
            options = {"env": {**os.environ, **self._settings}, "pass_fds": [theirs.fileno()]}
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)

    def start(self, *arguments, env=(), cwd="."):
        """`arguments` are a script, and then its own."""
        env = {**os.environ, **self._settings, **dict(env)}
        request = json.dumps([list(map(str, arguments)), env, os.path.abspath(cwd)])
        ours, theirs = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self._channel, [request.encode()], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        return Program(*map(os.fdopen, ours))

    def close(self):
        self._channel.close()
        self._process.wait()


class Program:
    """As much of a `Popen` as the tests use."""

    def __init__(self, stdout, news):
        self.stdout, self._news = stdout, news
        self.pid, self.returncode = int(news.readline()), None

    def communicate(self):
        output = self.stdout.read()
        self.wait()
        return output, None

    def wait(self):
        if self.returncode is None:
            self.returncode = int(self._news.readline())
        return self.returncode

    def kill(self, number=signal.SIGKILL):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def close(self):
        self.kill(signal.SIGTERM)  # torchrun passes this on to its ranks.
        with self.stdout, self._news:
            self.wait()


def _serve(channel):
    """Returns only in a program's process. Its parent is there to report how it ends."""
    parents = []
    while (message := socket.recv_fds(channel, 2**20, 2))[0]:
        request, (output, news), *_ = message
        if parent := os.fork():
            parents.append(parent)
            os.close(output)
            os.close(news)
            continue
        channel.close()
        if not (pid := os.fork()):
            for standard in (1, 2):
                os.dup2(output, standard)
            os.close(output)
            os.close(news)
            return json.loads(request)
        os.close(output)
        os.write(news, b"%d\n" % pid)
        os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for parent in parents:
        os.waitpid(parent, 0)
    os._exit(0)


def _run(arguments, env, cwd):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    # Or two runs could agree only because they began with the same generators.
    for name in {"numpy.random", "torch"} & set(sys.modules):
        sys.modules[name].seed()
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(arguments[0]))
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for module in [*sys.argv[2:], "feedline.dataset.dataset", "feedline.loader.loader"]:
        importlib.import_module(module)
    gc.freeze()  # Collecting would make each program copy the framework's pages.
    gc.enable()
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
