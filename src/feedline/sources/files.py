"""Files of any kind, through the user's own reader."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from feedline.code import causes, inputs, seeding
from feedline.code.generators import OwnGenerators
from feedline.core import nested
from feedline.core.errors import FeedlineError, SampleError, UsageError
from feedline.core.timing import Kind
from feedline.dataset.dataset import Dataset
from feedline.order.keys import derive
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Streaming
from feedline.sources.names import Files, Names, from_files
from feedline.sources.versions import FileSource, open_part
from feedline.storage.files import is_pipe, shown

Reader = Callable[[BinaryIO], Iterable[Any]]


def files(files: Files, reader: Reader, *, stream: bool | Streaming = True) -> Dataset:
    """A stream of whatever `reader(file)` yields for each file, which is open for binary reading.

    After a fault or a resume a file is read again, and must then give the same samples.
    """
    if not callable(reader):
        raise UsageError(f"files needs a function as its reader, not {reader!r}.")
    if stream is False:
        raise UsageError("files is always a stream, since only its reader knows the samples.")
    return from_files(files, stream, lambda names, streaming: _Files(names, reader, streaming))


@dataclass(eq=False)
class _Files(FileSource):
    names: Names
    reader: Reader
    streaming: Streaming | None
    generators: OwnGenerators = field(default_factory=OwnGenerators)

    def list_parts(self) -> list[Listed]:
        return self.listed(self.names.resolve(()))

    def records(self, part: Part, key: int) -> Generator[Any, None, None]:
        assert self.streaming is not None
        size, own = self.streaming.block_size, self.generators
        if not own.are_known:
            own.find(self.reader, is_final=True)
        with open_part(part) as file, contextlib.closing(self._samples(file, part)) as samples:
            for number in itertools.count():
                # A block at a time, so that the reader's draws are not disturbed by other files'.
                with seeding.globals_restored(), own.restored(), inputs.watched(only_files=True):
                    seeding.seed_globals(seed := derive(np.array([key], np.uint64), number).item())
                    own.seed(seed)
                    block = list(itertools.islice(samples, size))
                yield from block
                if len(block) < size:
                    return

    def parse(self, records: list[Any]) -> list[Any]:
        return [nested.detached(record) for record in records]

    def purpose(self) -> tuple[Kind, str]:
        return "function", f"the reader {seeding.function_name(self.reader)}, with its reads"

    def describe(self, part: Part, index: int, record: Any) -> str:
        return f"sample {index} of {shown(part.path)}"

    def _samples(self, file: BinaryIO, part: Part) -> Generator[Any, None, None]:
        count = 0
        try:
            samples: object = self.reader(file)
            if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
                raise TypeError(f"it returned {type(samples).__name__}, not a list or a generator")
            for sample in samples:
                yield nested.detached(sample)  # It may yield one object again, with changes.
                count += 1
        except SampleError as error:
            raise FeedlineError(f"In {self.describe(part, count, None)}: {error}") from None
        except FeedlineError:
            raise
        except Exception as error:
            raise FeedlineError(
                f"In {shown(part.path)}, after {count} samples, the reader "
                f"{seeding.function_name(self.reader)} raised {causes.summary(error)}\n"
                "Mend the reader or the file. To pass over a bad sample, catch its error there."
            ) from causes.redacted(error)
        if is_pipe(part.path) and not file.closed:
            file.read(1)  # A command that failed says so at its end, which a reader may not reach.
