"""`Service`: a dispatcher and a worker on this machine."""

import os
import threading
import weakref
from typing import Self

from feedline.core.errors import whole_number
from feedline.core.machine import usable_cores
from feedline.service.dispatcher import Dispatcher
from feedline.service.network import LOOPBACK, Address
from feedline.service.remote import VACANCY_SECONDS
from feedline.service.worker import Worker


class Service:
    """A service on this machine's loopback, for `Loader(data, service=service.address)`.

    Each loader gets `workers` processes, by default one for each core. The service ends with
    `close`, its `with` block, or this process.
    """

    def __init__(self, workers: int | None = None, *, port: int = 0) -> None:
        processes = usable_cores() if workers is None else whole_number("workers", workers, 1)
        # Neither does any real work, so threads will do, and cannot outlive their owner.
        dispatcher = Dispatcher(Address(LOOPBACK, whole_number("port", port, 0)))
        self._worker = Worker(dispatcher.address, processes)
        thread = threading.Thread(
            target=self._worker.run, args=(VACANCY_SECONDS,), name="feedline-worker", daemon=True
        )
        thread.start()
        self.address = str(dispatcher.address)
        # Not tied to this object's life: `Service().address` must stay good.
        self._close = weakref.finalize(thread, _stop, os.getpid(), self._worker, thread, dispatcher)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stop(owner: int, worker: Worker, thread: threading.Thread, dispatcher: Dispatcher) -> None:
    if os.getpid() == owner:  # A forked child must not end its parent's service.
        worker.stop()
        thread.join()
        dispatcher.close()
