"""Arguments in, exit codes out: 0 done, 1 failed, 2 misused."""

import os
import sys
from typing import Annotated

import typer

from feedline.cli import broadcast, failures, pipelines, service
from feedline.core.settings import VERSION
from feedline.tools.terminal import say

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 100},
    # Boxes and colours are for a person. A pipe or a log gets the help as plain text.
    rich_markup_mode="rich" if os.isatty(1) and os.isatty(2) else None,
)

Files = Annotated[
    list[str],
    typer.Argument(metavar="FILES", help="Paths, folders, globs, brace patterns or URLs."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"feedline {VERSION}")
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
        typer.Argument(
            metavar="DATA",
            help="A folder of class folders, or tar shards. Default: generated photos.",
        ),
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
        int | None,
        typer.Option(min=0, metavar="N", help="Processes that scan. Default: one for each core."),
    ] = None,
    seek_tables: Annotated[
        bool,
        typer.Option(
            "--seek-tables", help="Also read every JPEG, so that the first epoch crops faster."
        ),
    ] = False,
) -> None:
    """Scan files ahead, so that loaders start at once."""
    from feedline.tools.index import run_index

    run_index(files, output, format, workers, seek_tables)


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


for command in (
    pipelines.preview,
    pipelines.profile,
    pipelines.save,
    service.dispatcher,
    service.worker,
    service.status,
    service.verify,
    broadcast.serve,
    broadcast.monitor,
):
    app.command()(command)


def main() -> None:
    # Python makes a stream None if it was closed before the start, as by `>&-`.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="feedline", standalone_mode=False)
    except Exception as error:
        code = failures.report(error)
    sys.exit((code or 0) if sys.argv[1:] else 2)
