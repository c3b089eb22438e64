"""Every other scheme, through fsspec."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

from feedline.core.errors import FeedlineError
from feedline.storage.listing.folders import is_litter
from feedline.storage.names import UNKNOWN_SIZE, File, missing_error, quoted, scheme, shown
from feedline.storage.remote.replies import Fault, Reply

# Each file system has a word of its own for what changes with the contents.
_VERSIONS = ("ETag", "etag", "blob_id", "sha", "md5", "CRC", "mtime", "modify", "created")


class _Opened(Reply):
    def __init__(self, url: str, start: int, stop: int | None) -> None:
        self._url, self.start = url, start
        _, size, self.version = stat(url)
        self.size = None if size == UNKNOWN_SIZE else size
        self._left = (sys.maxsize if stop is None else stop) - start
        with _translated(url):
            system, path = _locate(url)
            self._file = system.open(path, "rb")
            if stop is not None:
                _read_ahead_to(stop, self._file)
            if start:
                self._file.seek(start)

    def read(self, limit: int) -> bytes:
        with _translated(self._url):
            data: bytes = self._file.read(min(limit, self._left))
        self._left -= len(data)
        return data

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._file.close()


def get(url: str, start: int, stop: int | None) -> Reply:
    return _Opened(url, start, stop)


def stat(url: str) -> File:
    with _translated(url):
        system, path = _locate(url)
        details = system.info(path)
        if details["type"] == "directory":
            raise FileNotFoundError
        return _described(url, details)


def list_folder(url: str, *, deep: bool) -> tuple[list[File], list[str]]:
    with _translated(url):
        system, path = _locate(url)
        listed = system.find(path, detail=True).values() if deep else system.ls(path, detail=True)
    files, folders = [], []
    for details in listed:
        if name := details["name"].strip("/").removeprefix(path.strip("/")).lstrip("/"):
            is_linked = _is_linked_folder(url, system, details)
            if is_linked and deep and not any(map(is_litter, name.split("/"))):
                raise FeedlineError(
                    f"{shown(url)} holds {name}, a link to a folder, whose files fsspec does not "
                    "list. Name the folders one by one, or use a glob without **."
                )
            if is_linked or details["type"] == "directory":
                folders.append(f"{url}/{name}")
            else:
                files.append(_described(f"{url}/{name}", details))
    return files, folders


def put(url: str, source: BinaryIO) -> None:
    with _translated(url, retried=False):
        system, path = _locate(url)
        with system.open(path, "wb") as file:
            shutil.copyfileobj(source, file, 1 << 20)


def _is_linked_folder(url: str, system: Any, details: dict[str, Any]) -> bool:
    with _translated(url):
        is_link = details["type"] == "link" or details.get("islink")
        return bool(is_link and system.isdir(details["name"]))


def _read_ahead_to(stop: int, file: Any) -> None:
    """fsspec would read megabytes beyond a range. Not every file system takes `cache_type`."""
    from fsspec.caching import ReadAheadCache

    if isinstance(cache := getattr(file, "cache", None), ReadAheadCache):
        cache.size = min(cache.size, stop)


def _described(url: str, details: dict[str, Any]) -> File:
    version = next((details[name] for name in _VERSIONS if details.get(name)), "")
    size = details.get("size")
    return File(url, UNKNOWN_SIZE if size is None else int(size), str(version))


def _locate(url: str) -> tuple[Any, str]:
    if "::" in url:  # A chain can make fsspec write files, or run a notebook's code.
        raise FeedlineError(f"{shown(url)} is a chain of URLs. Name the file itself.")
    try:
        import fsspec
    except ImportError:
        raise FeedlineError(
            f"Feedline needs fsspec to read {shown(url)}. Check the scheme, or run "
            "`pip install 'feedline[fsspec]'` on every worker."
        ) from None
    try:
        fsspec.get_filesystem_class(scheme(url))
    except (ImportError, ValueError) as error:
        raise FeedlineError(
            f"Cannot read {shown(url)}: {str(error).rstrip('.')}. Check the scheme, or install "
            "its fsspec package on every worker."
        ) from None
    located: tuple[Any, str] = fsspec.url_to_fs(url)
    return located


@contextlib.contextmanager
def _translated(url: str, *, retried: bool = True) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except FileNotFoundError:
        raise missing_error(url) from None
    except Exception as error:  # Each file system has errors of its own.
        cause = quoted(f"{type(error).__name__}: {error}".replace(url, shown(url)), url)
        if retried and isinstance(error, ConnectionError | TimeoutError | EOFError):
            raise Fault(cause) from None
        raise FeedlineError(
            f"Cannot use {shown(url)} ({cause}). Check the name and the worker's credentials."
        ) from None
