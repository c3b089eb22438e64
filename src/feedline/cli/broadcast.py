"""The commands that send and watch a broadcast. Short options are those of tensorcom's programs."""

from typing import Annotated

import typer

from feedline.cli.options import Seed

_SENDER, _RECEIVER = "zpub://127.0.0.1:7880", "zsub://127.0.0.1:7880"

Report = Annotated[
    int,
    typer.Option("--report", "-r", min=0, metavar="N", help="Batches between reports; 0 for none."),
]


def serve(
    url: Annotated[
        str,
        typer.Option(
            "--url", "-u", metavar="SHARDS", help="Tar shards: a path, glob, brace pattern or URL."
        ),
    ],
    addresses: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ADDRESS",
            help=f"zpub, zrpub, zpush or zrpush. Several divide the batches. Default: {_SENDER}.",
        ),
    ] = None,
    batch_size: Annotated[
        int, typer.Option("--batch-size", "-b", min=1, metavar="N", help="Samples in a batch.")
    ] = 32,
    report: Report = 10,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", "-B", help="Resend one batch, to measure the network.")
    ] = False,
    parallel: Annotated[
        int,
        typer.Option(
            "--parallel", "-p", min=0, metavar="N", help="Servers that divide the batches."
        ),
    ] = 0,
    shuffle: Annotated[
        bool, typer.Option("--shuffle", "-S", help="Shuffle the samples, anew in each epoch.")
    ] = False,
    num_workers: Annotated[
        int | None,
        typer.Option(
            "--num-workers",
            "-N",
            min=0,
            metavar="N",
            help="Processes for each server. Default: one for each core, or with -p one.",
        ),
    ] = None,
    augment: Annotated[
        bool, typer.Option("--augment", help="Crop at random to --size, or else 224, and flip.")
    ] = False,
    size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Resize and crop to a square. Default: as stored."),
    ] = None,
    seed: Seed = 0,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after so many. Default: never.")
    ] = None,
) -> None:
    """Broadcast batches of images and labels, in tensorcom's protocol.

    Images are uint8 (batch, height, width, 3), and labels int32. There is no authentication.
    """
    from feedline.tools.serve import run_serve, shard_batches

    run_serve(
        addresses or [_SENDER],
        shard_batches(url, batch_size, shuffle, augment, size),
        report=report,
        benchmark=benchmark,
        parallel=parallel,
        workers=num_workers,
        seed=seed,
        epochs=epochs,
    )


def monitor(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ADDRESS", help=f"zsub, zrsub, zpull or zrpull. Default: {_RECEIVER}."
        ),
    ] = None,
    report: Report = 10,
    count: Annotated[
        int | None,
        typer.Option(
            "--count", "-c", min=1, metavar="N", help="Stop after so many batches. Default: never."
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Fail after so long a silence. Default: never."),
    ] = None,
) -> None:
    """Show a broadcast's rate, shapes, types and ranges of values.

    At a zpull or zrpull address, the batches that it takes reach no other receiver.
    """
    from feedline.tools.monitor import run_monitor

    run_monitor(addresses or [_RECEIVER], report, count, timeout)
