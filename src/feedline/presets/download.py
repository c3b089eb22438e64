"""Fetches a small data set's files. None gets its name before its checksum has passed."""

import contextlib
import hashlib
import io
import logging
import os

from feedline.core.errors import FeedlineError
from feedline.core.settings import size_text
from feedline.presets.finding import Wanted
from feedline.presets.origin import Download
from feedline.sources.sidecars import stat_if_there
from feedline.storage import disk
from feedline.storage.cache import locks
from feedline.storage.files import is_remote, join, open_file, shown, write_file

log = logging.getLogger("feedline")


def download(wanted: Wanted) -> None:
    """Files that are there are not checked: sound copies with other gzip headers are common."""
    for file in wanted.origin.downloads:
        path = join(wanted.path, file.name)
        if wanted.split in file.splits and not stat_if_there(path):
            with _turn(wanted.path, file.name):
                if not stat_if_there(path):  # Another rank's worker may have been quicker.
                    write_file(path, io.BytesIO(_fetched(file, wanted)))


def _turn(folder: str, name: str) -> contextlib.AbstractContextManager[None]:
    if is_remote(folder):
        return contextlib.nullcontext()
    with disk.explained(folder, "write"):
        os.makedirs(folder, exist_ok=True)
    return locks.turn(os.path.join(folder, f".{name}.lock"))


def _fetched(file: Download, wanted: Wanted) -> bytes:
    faults = []
    for url in (join(mirror, file.name) for mirror in wanted.mirrors):
        log.warning("Downloading %s (%s).", shown(url), size_text(file.size))
        try:
            with open_file(url) as source:
                data = source.read(file.size + 1)
        except FeedlineError as error:
            faults.append(str(error))
            continue
        if (checksum := hashlib.sha256(data).hexdigest()) == file.sha256:
            return data
        faults.append(
            f"{shown(url)} gave {len(data):,} bytes with the SHA-256 {checksum}, not "
            f"{file.size:,} with {file.sha256}."
        )
    raise FeedlineError(
        f"Cannot download {file.name}. {' '.join(faults)} Pass another mirror's URL as download=, "
        f"or put the file in {shown(wanted.path)} yourself."
    )
