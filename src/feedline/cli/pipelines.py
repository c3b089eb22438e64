"""The commands that show what a pipeline gives, and where its time goes."""

from typing import Annotated

import typer

from feedline.cli.options import Pipeline, Seed, Service

Workers = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Local processes. Default: one for each core."),
]


def preview(
    pipeline: Pipeline,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where a picture goes.")
    ] = "preview.png",
    count: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Samples to show. Default: 32 pictures or 8 rows."),
    ] = None,
    step: Annotated[int, typer.Option(min=0, metavar="N", help="The step to show.")] = 0,
    epoch: Annotated[int, typer.Option(min=0, metavar="N", help="The epoch that it is in.")] = 0,
    seed: Seed = 0,
    service: Service = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Shows tokens as text. Default: the pipeline's own."),
    ] = None,
) -> None:
    """Draw a batch with its labels, or print its rows if it has no images."""
    from feedline.tools.preview import run_preview

    run_preview(pipeline, output, count, step, epoch, seed, service, tokenizer)


def save(
    pipeline: Pipeline,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new or unfinished folder.")],
    shard_size: Annotated[
        int, typer.Option(min=1, metavar="BYTES", help="Of a shard's samples, before compression.")
    ] = 128_000_000,
    seed: Seed = 0,
    workers: Workers = None,
    service: Service = None,
) -> None:
    """Write a pipeline's samples as Parquet shards. After a kill, run it again to go on."""
    from feedline.tools.save import run_save

    run_save(pipeline, folder, shard_size, seed, workers, service)


def profile(
    pipeline: Pipeline,
    step_seconds: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="What your trainer takes for a step, apart from data."
        ),
    ] = 0,
    seconds: Annotated[
        float, typer.Option("--seconds", min=0, metavar="SECONDS", help="How long to measure.")
    ] = 5,
    workers: Workers = None,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a trace that Perfetto opens.")
    ] = None,
    service: Service = None,
) -> None:
    """Say where a pipeline's time goes, and how many workers would be enough."""
    from feedline.tools.profile import run_profile

    run_profile(pipeline, step_seconds, seconds, workers, trace, service)
