"""The commands that run, watch and check a service."""

import logging
from typing import Annotated

import typer

from feedline.cli.options import Pipeline
from feedline.core.machine import usable_cores
from feedline.service.net.listener import DEFAULT_PORT, LOOPBACK, Address
from feedline.service.remote import OUTAGE_SECONDS
from feedline.service.worker import MAX_JOBS

DispatcherAddress = Annotated[str, typer.Argument(metavar="HOST:PORT", help="The dispatcher.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")]
MetricsPort = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=65535,
        metavar="N",
        help="Serve /metrics, /healthz and /readyz, on --host if that is given, or else loopback.",
    ),
]


def dispatcher(
    port: Port = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="Use 0.0.0.0 to admit other machines.")
    ] = LOOPBACK,
    metrics_port: MetricsPort = None,
) -> None:
    """Keep the list of a service's workers, for trainers to find them."""
    from feedline.tools.servers import run_dispatcher

    _log_as_server()
    run_dispatcher(Address(host, port), metrics_port)


def worker(
    address: DispatcherAddress,
    processes: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Processes for each job. Default: one for each core."
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            "--host",
            metavar="HOST",
            help="Where to listen. Default: the interface that reaches the dispatcher.",
        ),
    ] = None,
    port: Port = 0,
    max_jobs: Annotated[
        int, typer.Option(min=1, metavar="N", help="Jobs that it serves at once.")
    ] = MAX_JOBS,
    timeout: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="Seconds to wait for the dispatcher at the start."
        ),
    ] = OUTAGE_SECONDS,
    metrics_port: MetricsPort = None,
) -> None:
    """Prepare batches on this machine for a service's trainers.

    On SIGTERM it finishes the requests that it has. A second one, or Ctrl-C, stops it at once.
    """
    from feedline.tools.servers import run_worker

    _log_as_server()
    processes = processes or usable_cores()
    run_worker(Address.parse(address), processes, host, port, max_jobs, timeout, metrics_port)


def status(
    address: DispatcherAddress,
    as_json: Annotated[bool, typer.Option("--json", help="Print it once, as JSON.")] = False,
) -> None:
    """Show a service's workers and jobs: live on a terminal, or else once."""
    from feedline.tools.status import show_status

    show_status(address, as_json)


def verify(
    pipeline: Pipeline,
    service: Annotated[str, typer.Option(metavar="HOST:PORT", help="The dispatcher.")],
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Compare at most so many.")] = 100,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Seconds to wait for the service. Default: as a loader does."
        ),
    ] = None,
) -> None:
    """Check that a service gives the same bytes as workers on this machine."""
    from feedline.tools.verify import run_verify

    run_verify(pipeline, service, steps, timeout)


def _log_as_server() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%F %T", level=logging.INFO)
