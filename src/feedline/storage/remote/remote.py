"""Files behind a URL: which client serves which scheme, and what all of them share."""

import io
from collections.abc import Sequence
from typing import BinaryIO, Protocol

from feedline.core.errors import FeedlineError
from feedline.storage import compression
from feedline.storage.hub_names import is_hub
from feedline.storage.names import CLOUDS, File, MissingError, is_web, scheme, shown
from feedline.storage.parallel import AT_ONCE, in_groups, in_parallel
from feedline.storage.remote import bursts, filesystems, hub, web
from feedline.storage.remote.download import Download, RemoteFile
from feedline.storage.remote.replies import Reply, is_encoded, retried

_ENCODINGS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "zlib", "zstd": "zstd"}


class _Client(Protocol):
    """What the modules for each scheme offer. One attempt each: what may pass is a `Fault`."""

    def get(self, url: str, start: int, stop: int | None) -> Reply: ...
    def stat(self, url: str) -> File: ...
    def list_folder(self, url: str, *, deep: bool) -> tuple[list[File], list[str]]: ...
    def put(self, url: str, source: BinaryIO) -> None: ...


def stat(url: str) -> File:
    return retried(url, lambda: _client(url).stat(url))


def list_folder(url: str, *, deep: bool) -> tuple[list[File], list[str]]:
    """The files and the folders in a folder, or if `deep` all the files below it."""
    return retried(url, lambda: _client(url).list_folder(url, deep=deep))


def is_folder(url: str) -> bool:
    if url.count("/") == 2:  # A bucket.
        return True
    try:
        if stat(url).size:
            return False
    except MissingError:
        pass
    try:
        return any(list_folder(url, deep=False))
    except FeedlineError:  # Reading may be allowed where listing is not.
        return False


def read_spans(spans: Sequence[tuple[File, int, int]]) -> list[bytes]:
    return _complete(
        [Download(_client(file.path).get, file.path, a, b, file) for file, a, b in spans]
    )


def read_versions(urls: Sequence[str], limit: int) -> list[tuple[bytes, File]]:
    downloads = [Download(_client(url).get, url, limit=limit) for url in urls]
    return [
        (_decoded(io.BytesIO(data), each).read() if each.encoding else data, each.file)
        for each, data in zip(downloads, _complete(downloads), strict=True)
    ]


def open_file(url: str, buffer_size: int) -> BinaryIO:
    download = Download(_client(url).get, url)
    try:
        download.open()
        return _decoded(io.BufferedReader(RemoteFile(download), buffer_size), download)
    except BaseException:
        download.close()
        raise


def write_file(url: str, source: BinaryIO) -> None:
    _client(url).put(url, source)


def _complete(downloads: list[Download]) -> list[bytes]:
    results: dict[Download, bytes] = {}

    def finish(some: list[Download]) -> None:
        results.update(zip(some, in_parallel(Download.rest, some), strict=True))

    on_the_web = [download for download in downloads if is_web(download.url)]
    for first in range(0, len(on_the_web), AT_ONCE):
        group = on_the_web[first : first + AT_ONCE]
        sent: bursts.Sent = {}
        try:
            # Threads open the connections that are lacking, and the next burst has them.
            finish([download for download in group if not bursts.send(download, sent)])
            bursts.receive(sent)
        finally:
            bursts.abandon(sent)
        finish([download for download in group if not download.is_done])
    if len(in_buckets := [each for each in downloads if scheme(each.url) in CLOUDS]) > 2:
        from feedline.storage.remote import buckets

        for first in range(0, len(in_buckets), AT_ONCE):
            group = in_buckets[first : first + AT_ONCE]
            try:
                in_groups(buckets.burst, group)
                finish([download for download in group if not download.is_done])
            finally:
                for download in group:
                    download.close()
    finish([download for download in downloads if not download.is_done])
    return [results[each] if each in results else each.rest() for each in downloads]


def _decoded(file: BinaryIO, download: Download) -> BinaryIO:
    if not is_encoded(download.url, download.encoding):
        return file
    if download.encoding not in _ENCODINGS:
        raise FeedlineError(
            f"The server sends {shown(download.url)} encoded as {download.encoding!r}, which "
            "Feedline cannot unpack. Store it plain, or with gzip or zstd."
        )
    return compression.unpacked(file, _ENCODINGS[download.encoding], shown(download.url))


def _client(url: str) -> _Client:
    if is_web(url):
        return web
    if is_hub(url):
        return hub
    if scheme(url) in CLOUDS:
        from feedline.storage.remote import (
            buckets,  # Only users of buckets wait for obstore to load.
        )

        return buckets
    return filesystems
