"""Files behind a URL."""

from collections.abc import Sequence
from typing import BinaryIO

from feedline.core.errors import FeedlineError
from feedline.storage.names import File, shown


def _refusal(url: str) -> FeedlineError:
    return FeedlineError(f"Cannot read {shown(url)}: URLs are not supported. Pass a path.")


def stat(url: str) -> File:
    raise _refusal(url)


def is_folder(url: str) -> bool:
    raise _refusal(url)


def list_folder(url: str, *, deep: bool) -> tuple[list[File], list[str]]:
    raise _refusal(url)


def read_spans(spans: Sequence[tuple[File, int, int]]) -> list[bytes]:
    raise _refusal(spans[0][0].path)


def read_files(urls: Sequence[str]) -> list[bytes]:
    raise _refusal(urls[0])


def open_file(url: str, buffer_size: int) -> BinaryIO:
    raise _refusal(url)


def write_file(url: str, source: BinaryIO) -> None:
    raise _refusal(url)
