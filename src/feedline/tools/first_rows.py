"""The first samples of some data, at little cost."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.core.errors import FeedlineError
from feedline.dataset.dataset import Dataset
from feedline.formats.csv_text import QuotesError
from feedline.formats.csv_types import AmbiguousError
from feedline.loader.loader import Loader
from feedline.sources.contents import open_in_order
from feedline.sources.csv_files import csv
from feedline.storage.files import for_files, shown, stat
from feedline.tools.recognise import compression, head_of

WHOLE_CSV_BYTES = 20_000_000  # Up to this, CSV files are scanned.

SAMPLES = 64
_SAMPLE_BYTES = 64 << 20
_CSV_START_BYTES = 1 << 20

Sample = dict[str, Any]


def of(dataset: Dataset) -> list[Sample]:
    samples, size = [], 0
    with Loader(dataset, workers=0, rank=0, world_size=1) as loader:
        for sample in itertools.islice(loader, SAMPLES):
            samples.append(sample)
            size += sum(len(value) for value in sample.values() if isinstance(value, bytes))
            if size > _SAMPLE_BYTES:
                break
    return samples


def of_csv(paths: Sequence[str]) -> tuple[list[Sample], dict[str, Any]]:
    """With the options that `csv` needed. Those chosen keep the cells' text as it is."""
    is_large = sum(file.size for file in for_files(stat, paths, paths)) > WHOLE_CSV_BYTES
    options: dict[str, Any] = {}
    with _start_of(paths[0]) if is_large else contextlib.nullcontext(paths) as files:
        while True:
            try:
                return of(csv(files, **options)), options
            except AmbiguousError as error:
                options.setdefault("types", {})[error.column] = str
            except QuotesError:
                # Between commas, an open quote more likely means that the file was cut.
                if b"\t" not in head_of(paths[0]).partition(b"\n")[0] or "quotes" in options:
                    raise
                options["quotes"] = False


@contextlib.contextmanager
def _start_of(path: str) -> Iterator[list[str]]:
    """A temporary file that ends where a row does."""
    with open_in_order(path, compression) as file:
        lines = file.read(_CSV_START_BYTES).splitlines(keepends=True)
    quotes = itertools.accumulate(line.count(b'"') for line in lines[:-1])
    whole = max((n + 1 for n, count in enumerate(quotes) if count % 2 == 0), default=0)
    with tempfile.NamedTemporaryFile(suffix=".csv") as copy:
        copy.writelines(lines[:whole])
        copy.flush()
        try:
            yield [copy.name]
        except FeedlineError as error:
            raise FeedlineError(str(error).replace(copy.name, shown(path))) from None
