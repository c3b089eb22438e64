"""What all file sources do with their `files` and `stream` arguments."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.nested import describe
from feedline.dataset.dataset import Dataset
from feedline.pipeline.kinds import pipeline_of
from feedline.pipeline.pipeline import Pipeline, without_last
from feedline.pipeline.source import Source, Streaming
from feedline.planning.planning import first_epoch
from feedline.stages.repeat import Repeat
from feedline.stages.shuffle import Shuffle
from feedline.storage.identity import fixed_commits
from feedline.storage.listing import listing
from feedline.storage.listing.listing import FileNames
from feedline.storage.listing.selection import Selection

Files = listing.Files | FileNames | Dataset


def file_list(path: listing.PathLike) -> FileNames:
    """Name files by a text file that lists them. Pass the result to a source as its `files`.

    Args:
        path: The path or URL of the list. Each line is a name, which may follow its size in bytes.
            Names are relative to the list's folder, or else to the working directory.
    """
    return FileNames.listed_in(path)


@dataclass(frozen=True)
class _NamesInData:
    pipeline: Pipeline
    working_directory: str

    def resolve(self, suffixes: tuple[str, ...]) -> list[str]:
        return listing.checked_paths(self.select(suffixes))

    def select(self, suffixes: tuple[str, ...]) -> list[Selection]:
        pipeline = replace(self.pipeline, commits=tuple(fixed_commits().items()))
        if not (names := [_name(sample) for sample in first_epoch(pipeline)]):
            raise FeedlineError("The dataset of files' names is empty. Check what makes it.")
        return FileNames.literal(names, self.working_directory).select(suffixes)


Names = FileNames | _NamesInData


def from_files(
    files: Files, stream: bool | Streaming, make_source: Callable[[Names, Streaming | None], Source]
) -> Dataset:
    streaming = streaming_of(stream)
    if not isinstance(files, Dataset):
        names = FileNames.of(files)
        return Dataset(pipeline_of(make_source(names, streaming or streaming_of(names.has_pipe))))
    # The names are listed once, so shuffling and repeating them is done to their files.
    fixed, later = without_last(files._pipeline, Shuffle, Repeat)
    if fixed.batch or fixed.endless or fixed.varies:
        raise UsageError(
            "A dataset of files' names is read once, so it must be unbatched, have an end, and "
            "be the same in every pass. Call shuffle and repeat last, and batch on the source."
        )
    source = make_source(_NamesInData(fixed, os.getcwd()), streaming)
    return Dataset(pipeline_of(source).reordered(*later))


def streamed(dataset: Dataset, stream: bool | Streaming) -> Dataset:
    """An indexed dataset, as a stream if `stream` asks for one."""
    streaming = streaming_of(stream)
    return Dataset(dataset._pipeline.as_stream(streaming)) if streaming else dataset


def streaming_of(stream: object) -> Streaming | None:
    if isinstance(stream, Streaming):
        return stream
    if not isinstance(stream, bool):
        raise UsageError(f"stream={stream!r} is not allowed. Pass True, or fl.Streaming(...).")
    return Streaming() if stream else None


def _name(sample: Any) -> str:
    values = [*sample.values()] if isinstance(sample, Mapping) else sample
    name = values[0] if isinstance(values, list | tuple) and len(values) == 1 else sample
    if not isinstance(name, str | bytes):
        raise FeedlineError(
            f"A sample in the dataset of files' names is {describe(sample)}. Map each sample to "
            "one str."
        )
    return os.fsdecode(name)
