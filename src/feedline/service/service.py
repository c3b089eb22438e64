"""`Service`: a dispatcher in this process, with workers on this machine or on Ray."""

import atexit
import contextlib
import importlib.util
import ipaddress
import logging
import os
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any, Self

from feedline.core.errors import FeedlineError, UsageError, whole_number
from feedline.core.machine import usable_cores
from feedline.core.shortage import start_thread
from feedline.service.dispatcher import Dispatcher
from feedline.service.net.listener import LOOPBACK, Address
from feedline.service.remote import CONNECT_SECONDS
from feedline.service.worker import Worker

log = logging.getLogger("feedline")


class Service:
    """Runs a dispatcher and a worker on this machine's loopback interface.

    Use it as in `Loader(data, service=service.address)`. It ends with `close`, with its `with`
    block, or with this process. For several machines, use `on_ray`, or the commands
    `feedline dispatcher` and `feedline worker`.

    Args:
        workers: The number of processes that each job gets. The default is one for each core.
        port: The dispatcher's port. With 0, a free one is chosen.

    Attributes:
        address: The `"host:port"` to pass to a loader as `service`.
    """

    def __init__(self, workers: int | None = None, *, port: int = 0) -> None:
        processes = usable_cores() if workers is None else whole_number("workers", workers, 1)
        port = whole_number("port", port, 0, 65535)
        # Neither does any real work, so threads will do, and cannot outlive their owner.
        with contextlib.ExitStack() as parts:
            dispatcher = Dispatcher(Address(LOOPBACK, port))
            parts.callback(dispatcher.close)
            self._worker, ended = Worker(dispatcher.address, processes), Future[None]()
            parts.callback(start_thread("worker", _run, self._worker, ended).join)
            parts.callback(self._worker.stop)
            while not self._worker.is_registered:
                if wait([ended], 0.002).done:
                    ended.result()
            self._own(dispatcher.address, parts.pop_all())

    @classmethod
    def on_ray(
        cls,
        min_workers: int,
        max_workers: int,
        *,
        processes: int = 1,
        ray_options: Mapping[str, Any] | None = None,
        host: str | None = None,
        port: int = 0,
    ) -> Self:
        """Start a service whose workers are Ray actors, and return it.

        Workers are added while trainers wait, and released when they are no longer needed. The
        dispatcher runs in this process. Every node needs `pip install 'feedline[ray]'`.

        Args:
            min_workers: The fewest workers. With 0, the first one starts when a trainer waits.
            max_workers: The most workers.
            processes: The number of processes that each worker offers a job, which is also the
                number of Ray's CPUs that it reserves.
            ray_options: Further options for each worker's actor, such as `resources`.
            host: The address that the dispatcher listens on. The default is the one by which Ray
                knows this node.
            port: The dispatcher's port. With 0, a free one is chosen.
        """
        minimum = whole_number("min_workers", min_workers, 0)
        maximum = whole_number("max_workers", max_workers, max(1, minimum))
        processes = whole_number("processes", processes, 1)
        port = whole_number("port", port, 0, 65535)
        if host is not None and not (isinstance(host, str) and host):
            raise UsageError(f"host={host!r} is not allowed. Pass an address of this machine.")
        if importlib.util.find_spec("ray") is None:
            raise FeedlineError("on_ray needs Ray. Run `pip install 'feedline[ray]'`.")
        from feedline.service.ray.fleet import Fleet, actor_class, node_address
        from feedline.service.ray.scaling import Scaler

        actors, node = actor_class(processes, ray_options), node_address()
        with contextlib.ExitStack() as parts:
            dispatcher = Dispatcher(Address(host or node, port))
            parts.callback(dispatcher.close)
            address = dispatcher.address
            if ipaddress.ip_address(address.host).is_unspecified:
                address = Address(node, address.port)
            scaler = Scaler(minimum, maximum, processes)
            fleet = Fleet(dispatcher, address, actors, processes, scaler)
            parts.callback(fleet.close)
            fleet.start()
            service = cls.__new__(cls)
            service._own(address, parts.pop_all())
        return service

    def _own(self, address: Address, parts: contextlib.ExitStack) -> None:
        self.address, self._parts, self._owner = str(address), parts, os.getpid()
        # This keeps it alive, so `Service().address` stays good. Not `weakref.finalize`, whose
        # turn may come only after Ray has shut down.
        atexit.register(self.close)

    def close(self) -> None:
        """End the dispatcher and the workers."""
        if os.getpid() == self._owner:  # A forked child must not end its parent's service.
            atexit.unregister(self.close)
            self._parts.close()

    def __enter__(self) -> Self:
        """Return the service, which is closed at the end of the `with` block."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _run(worker: Worker, ended: Future[None]) -> None:
    try:
        worker.run(CONNECT_SECONDS)
    except Exception as error:
        log.error("The service's worker has stopped: %s", error)  # Only its start is waited for.
        ended.set_exception(error)
