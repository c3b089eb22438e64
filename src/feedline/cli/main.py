"""Arguments in, exit codes out: 0 done, 1 failed, 2 misused."""

import logging
import signal
import sys
import threading
from typing import Annotated

import typer

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.machine import usable_cores
from feedline.core.settings import VERSION
from feedline.service.dispatcher import Dispatcher
from feedline.service.network import DEFAULT_PORT, LOOPBACK, Address
from feedline.service.remote import VACANCY_SECONDS
from feedline.service.worker import Worker
from feedline.tools.terminal import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Files = Annotated[
    list[str],
    typer.Argument(metavar="FILES", help="Paths, folders, globs, brace patterns or URLs."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"feedline {VERSION}")
        raise typer.Exit


@app.callback()
def feedline(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Feed machine-learning trainers the same bytes through any fault."""


@app.command()
def demo(
    data: Annotated[
        str | None,
        typer.Argument(help="A folder of class folders, or tar shards. Default: generated photos."),
    ] = None,
) -> None:
    """Run the whole system: local workers, a service, a killed worker and a resume."""
    from feedline.tools.demo import run_demo

    run_demo(data)


@app.command()
def index(
    files: Files,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH_OR_URL",
            help="Also write one file that any host can pass as index=.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="webdataset, webdataset-last-dot, tfrecord, jsonl or text. Default: by content.",
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Processes that scan. Default: one for each core.")
    ] = None,
) -> None:
    """Scan files ahead, so that loaders start at once."""
    from feedline.tools.index import run_index

    run_index(files, output, format, workers)


@app.command()
def inspect(files: Files) -> None:
    """Say what files hold, and print a pipeline that reads them."""
    from feedline.tools.inspect import run_inspect

    run_inspect(files)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove all that is not in use.")] = False,
) -> None:
    """Show or clear this host's disk cache."""
    from feedline.tools.cache import clear_cache, show_cache

    (clear_cache if clear else show_cache)()


@app.command()
def dispatcher(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="Use 0.0.0.0 to admit other machines.")] = LOOPBACK,
) -> None:
    """Keep the list of a service's workers, for trainers to find them."""
    _behave_as_server()
    server = Dispatcher(Address(host, port))
    try:
        print(f"Dispatcher listening on {server.address}", flush=True)
        threading.Event().wait()
    finally:
        server.close()


@app.command()
def worker(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The dispatcher.")],
    processes: Annotated[
        int | None, typer.Option(min=1, help="Processes for each job. Default: one for each core.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(help="Where to listen. Default: the interface that reaches the dispatcher."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for the dispatcher at the start.")
    ] = VACANCY_SECONDS,
) -> None:
    """Prepare batches on this machine for a service's trainers."""
    _behave_as_server()
    Worker(Address.parse(address), processes or usable_cores(), host, port).run(timeout)


def _behave_as_server() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%F %T", level=logging.INFO)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))


def main() -> None:
    try:
        app(prog_name="feedline")
    except FeedlineError as error:
        print(printable(f"feedline: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
