"""Files of any kind, through the user's own reader."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from feedline.code import inputs, seeding
from feedline.code.generators import OwnGenerators
from feedline.core.errors import UsageError
from feedline.core.timing import Kind
from feedline.dataset.dataset import Dataset
from feedline.order.keys import derive
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Streaming
from feedline.sources.names import Files, Names, from_files
from feedline.sources.versions import FileSource, open_part
from feedline.sources.yielded import Samples, Yielded
from feedline.storage.archives import paths as archives
from feedline.storage.names import is_pipe, public_name

Reader = Callable[[BinaryIO], Iterable[Any]]


def files(files: Files, reader: Reader, *, stream: bool | Streaming = True) -> Dataset:
    """Make a stream of whatever your function yields for each file.

    Args:
        files: A path, URL, folder, glob or brace pattern, a list of those, or a `Dataset` of names.
            A zip archive stands for the files in it, unless it is named in a list or by a pattern.
        reader: A function that takes an open binary file and yields samples. After a fault or a
            resume it reads the file again, and must then yield the same samples.
        stream: A `Streaming`, to set how the files are read. The result is always a stream.
    """
    if not callable(reader):
        raise UsageError(f"files needs a function as its reader, not {reader!r}.")
    if stream is False:
        raise UsageError("files is always a stream, since only its reader knows the samples.")
    if isinstance(files, str | os.PathLike) and _is_one_archive(name := os.fspath(files)):
        files = f"{archives.joined(name)}/"
    return from_files(files, stream, lambda names, streaming: _Files(names, reader, streaming))


def _is_one_archive(name: str) -> bool:
    """Those in a list or a pattern are shards, which the reader opens itself."""
    is_pattern = re.search(r"[*?[{]|::", public_name(name)) and not os.path.exists(name)
    return archives.is_named_as_one(name) and not is_pattern


@dataclass(eq=False)
class _Files(Yielded, FileSource):
    names: Names
    reader: Reader
    streaming: Streaming | None
    generators: OwnGenerators = field(default_factory=OwnGenerators)

    def list_parts(self) -> list[Listed]:
        return self.listed(self.names.resolve(()))

    def records(self, part: Part, key: int) -> Samples:
        if not self.generators.are_known:
            self.generators.find(self.reader, is_final=True)
        with open_part(part) as file:
            yield from self.in_blocks(
                part, self._samples(file, part), functools.partial(self._seeded, key)
            )

    def purpose(self) -> tuple[Kind, str]:
        return "function", f"{self._label}, with its reads"

    @property
    def _label(self) -> str:
        return f"the reader {seeding.function_name(self.reader)}"

    @contextlib.contextmanager
    def _seeded(self, key: int, block: int) -> Iterator[None]:
        with (
            seeding.globals_restored(),
            self.generators.restored(),
            inputs.watched(only_files=True),
        ):
            seeding.seed_globals(seed := derive(np.array([key], np.uint64), block).item())
            self.generators.seed(seed)
            yield

    def _samples(self, file: BinaryIO, part: Part) -> Samples:
        fix = "Fix the reader or the file."
        yield from self.copies(part, lambda: self.reader(file), self._label, fix)
        if is_pipe(part.path) and not file.closed:
            file.read(1)  # A command that failed says so at its end, which a reader may not reach.
