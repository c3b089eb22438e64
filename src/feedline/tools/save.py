"""Writes a pipeline's samples as Parquet shards."""

from feedline.core.text import counted
from feedline.loader.saving import save
from feedline.tools.pipelines import load_pipeline
from feedline.tools.terminal import say


def run_save(
    pipeline: str, folder: str, shard_size: int, seed: int, workers: int | None, service: str | None
) -> None:
    _, saved = save(
        load_pipeline(pipeline), folder, shard_size, seed, workers=workers, service=service
    )
    amounts = f"{counted(saved.samples, 'sample')} in {counted(saved.shards, 'shard')}"
    say(f"Saved {amounts}. To read them:", "", f"    fl.parquet({folder!r})")
