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
    """Read UTF-8 text files, and give `{"text": str}` for each line.

    Line endings are removed, and blank lines are kept. The files may be compressed.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.txt`, a list of
            those, or a `file_list`.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
        index: The path or URL of a file that `feedline index` wrote, which saves the scan.
    """
    return record_files(files, TextLines(), stream=stream, index=index)


def jsonl(
    files: Files, *, stream: bool | Streaming = False, index: PathLike | None = None
) -> Dataset:
    """Read JSON Lines files, and give the object on each line as a dict.

    Blank lines are skipped. A file that holds one JSON array of objects is read too. The files may
    be compressed.

    Args:
        files: A path, URL, folder, glob or brace pattern such as `train-{000..127}.jsonl`, a list
            of those, or a `file_list`.
        stream: If true or a `Streaming`, the files are read as they come, with no scan first. The
            dataset then has no length, and is shuffled only among its open files.
        index: The path or URL of a file that `feedline index` wrote, which saves the scan.
    """
    return record_files(files, JsonLines(), stream=stream, index=index)
