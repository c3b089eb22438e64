"""Worker processes that start with torch imported, since that import takes most of their time.

They are forked from a copy of the program that is made when this module is imported, so import it
first: then they have none of the program's classes, settings or ranks, as fresh ones have none.
"""

import contextlib
import json
import marshal
import os
import pathlib
import socket
import threading
import types

from feedline.dataloader import source  # noqa: F401
from feedline.workers.process import process, spawn

_IDS = pathlib.Path("forked workers").absolute()
_IDS.touch()


def started():
    """The ids of the processes. A variable that changed would make loaders start theirs again."""
    return map(int, _IDS.read_text().split())


def _serve(channel):
    def report(pid, news):
        with contextlib.suppress(BrokenPipeError):
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os.close(news)

    while (message := socket.recv_fds(channel, 2**20, 8))[0]:
        request, (stdin, news, *passed), *_ = message
        if not (pid := os.fork()):
            _work(dict(zip(json.loads(request), passed, strict=True)), stdin)
        os.setpgid(pid, pid)
        for descriptor in (stdin, *passed):
            os.close(descriptor)
        os.write(news, b"%d\n" % pid)
        threading.Thread(target=report, args=(pid, news)).start()
    os._exit(0)


def _work(ours, stdin):
    """`ours` has this process's number for each of the trainer's descriptors."""
    with open(stdin, "rb") as file:
        descriptor, is_hosted, lock, table = marshal.load(file)[1]
    process.main(ours[descriptor], is_hosted, lock and (ours[lock[0]], lock[1]), ours.get(table))


def _run(spawner, *passed):
    """As much of a `Popen` as a worker's parent uses."""
    passed = [descriptor for descriptor in passed if descriptor is not None]
    (their_stdin, stdin), (news, their_news) = os.pipe(), os.pipe()
    socket.send_fds(_ours, [json.dumps(passed).encode()], [their_stdin, their_news, *passed])
    os.close(their_stdin)
    os.close(their_news)
    news, turn = os.fdopen(news), threading.Lock()

    def wait(timeout=None):
        with turn, news if child.returncode is None else contextlib.nullcontext():
            if child.returncode is None:
                child.returncode = int(news.readline())
        return child.returncode

    child = types.SimpleNamespace(stdin=os.fdopen(stdin, "wb"), returncode=None, wait=wait)
    child.pid = int(news.readline())
    with open(_IDS, "a") as file:
        print(child.pid, file=file)
    return child


@contextlib.contextmanager
def fresh():
    """Real interpreters again."""
    spawn.Spawner._run = _real
    try:
        yield
    finally:
        spawn.Spawner._run = _run


_real = spawn.Spawner._run
if not os.environ.get("FRESH_WORKERS"):
    _ours, _theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        _ours.close()
        _serve(_theirs)
    _theirs.close()
    spawn.Spawner._run = _run
else:
    _run = _real
