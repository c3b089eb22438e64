"""What several commands take, so that it reads the same in all."""

from typing import Annotated

import typer

Pipeline = Annotated[
    str, typer.Argument(metavar="PIPELINE", help="As in train.py:data or package.module:data.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="The seed of all that is random.")]
Service = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="A service's dispatcher. Default: work on this host."),
]
