"""Files with a sample on each line. They are UTF-8, and may be compressed."""

from feedline.dataset.dataset import Dataset
from feedline.formats.jsonl import JsonLines
from feedline.formats.lines import TextLines
from feedline.pipeline.source import Streaming
from feedline.sources.names import Files
from feedline.sources.records import record_files
from feedline.storage.listing.listing import PathLike


def text_lines(
    files: Files, *, stream: bool | Streaming = False, index: PathLike | None = None
) -> Dataset:
    """`{"text": str}` for each line, without its ending. Blank lines are kept."""
    return record_files(files, TextLines(), stream=stream, index=index)


def jsonl(
    files: Files, *, stream: bool | Streaming = False, index: PathLike | None = None
) -> Dataset:
    """The JSON object on each line that is not blank, or each of a file that is one array."""
    return record_files(files, JsonLines(), stream=stream, index=index)
