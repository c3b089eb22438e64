"""Opens a ZeroMQ socket at an address, or says why it cannot."""

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Iterator, Mapping, Sequence

from feedline.broadcast.addresses import Address
from feedline.core.errors import FeedlineError

try:
    import zmq as zmq
except ImportError:
    raise FeedlineError(
        "Broadcasting needs pyzmq. Run `pip install 'feedline[broadcast]'`."
    ) from None

Context = zmq.Context[zmq.Socket[bytes]]
Socket = zmq.Socket[bytes]

# ZeroMQ counts messages, 1,000 unless told, and changing that on a live connection can hang it.
# Two keep a connection busy, and small messages queue in the system's buffers beyond them.
FEW_MESSAGES = 2
_DESCRIPTORS = 16

_FIXES = {
    errno.EADDRINUSE: "End the program that listens there, or choose another address.",
    errno.EADDRNOTAVAIL: "This scheme listens, so name this machine, or * for all its interfaces.",
    errno.ENODEV: "This scheme listens, so name this machine, or * for all its interfaces.",
    errno.EMFILE: "Raise `ulimit -n`, or name fewer addresses.",
    errno.EEXIST: "Choose a path that is free.",
}


def new_context(addresses: Sequence[Address], threads: int = 1) -> Context:
    with explained(addresses[0]):
        # ZeroMQ aborts the process if a thread of its own, or of pyzmq's, lacks a descriptor.
        with contextlib.ExitStack() as spare:
            for _ in range(_DESCRIPTORS + 2 * threads):
                spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        return zmq.Context(io_threads=threads)


def attach(opened: Socket, address: Address, options: Mapping[int, int | bytes]) -> None:
    with explained(address):
        for option, value in {zmq.LINGER: 0, zmq.IPV6: "[" in address.place, **options}.items():
            opened.set(option, value)
        if address.scheme.binds:
            opened.bind(_endpoint(address, _own_place(address)))
        else:
            opened.connect(_endpoint(address, address.place))


@contextlib.contextmanager
def explained(address: Address) -> Iterator[None]:
    try:
        yield
    except (zmq.ZMQError, OSError) as error:
        doing = "listen at" if address.scheme.binds else "connect to"
        cause = os.strerror(error.errno) if error.errno else str(error)
        fix = _FIXES.get(error.errno or 0, "Check the address.")
        raise FeedlineError(f"Cannot {doing} {address.url}: {cause}. {fix}") from None


def _endpoint(address: Address, place: str) -> str:
    return f"ipc://{place}" if address.port is None else f"tcp://{place}:{address.port}"


def _own_place(address: Address) -> str:
    if address.port is None:
        _refuse_if_taken(address.place)
    elif address.place[0] not in "*[":
        # To listen, ZeroMQ takes numbers and names of interfaces, but not those of hosts.
        with contextlib.suppress(OSError, UnicodeError):
            return socket.gethostbyname(address.place)
    return address.place


def _refuse_if_taken(path: str) -> None:
    """ZeroMQ would delete whatever is there, be it a file or another program's socket."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError(errno.EEXIST, path)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, path)
