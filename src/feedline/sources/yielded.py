"""What `files` and `iterable` share: their records are what the user's code yields."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, TypeGuard

from feedline.code import causes
from feedline.core import nested
from feedline.core.errors import FeedlineError, SampleError
from feedline.execution.block_bytes import Meter
from feedline.pipeline.request import Part
from feedline.pipeline.source import Source
from feedline.storage.files import shown

Samples = Generator[Any, None, None]


class Yielded(Source):
    """A stream whose records are samples already."""

    may_vary = True

    def parse(self, records: list[Any]) -> list[Any]:
        return [nested.detached(record) for record in records]

    def describe(self, part: Part, index: int, record: Any) -> str:
        return f"sample {index} of {shown(part.path)}"

    def copies(self, part: Part, start: Callable[[], object], label: str, fix: str) -> Samples:
        """Of the samples that `start` gives. Any error of the user's code stops the stream."""
        count = 0
        try:
            samples = start()
            if not holds_samples(samples):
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
                f"In {shown(part.path)}, after {count} samples, {label} raised "
                f"{causes.summary(error)}\n{fix} To pass over a bad sample, catch its error there."
            ) from causes.redacted(error)

    def in_blocks(
        self,
        part: Part,
        samples: Samples,
        around: Callable[[int], contextlib.AbstractContextManager[None]],
    ) -> Samples:
        """Each block is made within `around(number)`, so that no other part disturbs its draws."""
        size, meter = self.stream_settings.block_size, Meter(self.stream_settings)
        with contextlib.closing(samples):
            for number in itertools.count():
                with around(number):
                    block = list(meter.block(lambda n: [*itertools.islice(samples, n)], size, part))
                is_last = len(block) < size
                block.reverse()
                while block:  # An open file must not keep the samples that it has given.
                    yield block.pop()
                if is_last:
                    return


def holds_samples(value: object) -> TypeGuard[Iterable[Any]]:
    return isinstance(value, Iterable) and not isinstance(value, Mapping | str | bytes)
