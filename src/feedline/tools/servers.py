"""A dispatcher or a worker as a program: its signals, and its port for metrics."""

import contextlib
import signal
import sys
import threading

from feedline.service.dispatcher import Dispatcher
from feedline.service.net.listener import LOOPBACK, Address
from feedline.service.net.metrics import dispatcher_metrics, worker_metrics
from feedline.service.net.monitoring import MetricsPort
from feedline.service.worker import Worker
from feedline.tools.terminal import say


def run_dispatcher(address: Address, metrics_port: int | None) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _exit)
    with contextlib.ExitStack() as parts:
        dispatcher = parts.enter_context(contextlib.closing(Dispatcher(address)))
        lines = [f"Dispatcher listening on {dispatcher.address}"]
        if metrics_port is not None:
            where = Address(address.host, metrics_port)
            port = MetricsPort(where, lambda: dispatcher_metrics(dispatcher.overview()))
            parts.callback(port.close)
            lines.append(_metrics_line(port.address))
        say(*lines)
        threading.Event().wait()


def run_worker(
    dispatcher: Address,
    processes: int,
    host: str | None,
    port: int,
    max_jobs: int,
    timeout: float,
    metrics_port: int | None,
) -> None:
    worker = Worker(dispatcher, processes, host, port, max_jobs)

    def drain(*_: object) -> None:
        signal.signal(signal.SIGTERM, _exit)
        worker.drain()

    def obstacle() -> str | None:
        if worker.is_draining:
            return "Draining."
        return None if worker.is_registered else f"No answer from the dispatcher at {dispatcher}."

    signal.signal(signal.SIGINT, _exit)
    signal.signal(signal.SIGTERM, drain)
    with contextlib.ExitStack() as parts:
        if metrics_port is not None:
            monitor = MetricsPort(
                Address(host or LOOPBACK, metrics_port),
                lambda: worker_metrics(
                    processes, len(worker.process_ids), worker.is_registered, worker.is_draining
                ),
                obstacle,
            )
            parts.callback(monitor.close)
            say(_metrics_line(monitor.address))
        worker.run(timeout)


def _metrics_line(address: Address) -> str:
    return f"Metrics at http://{address}/metrics"


def _exit(*_: object) -> None:
    sys.exit(0)
