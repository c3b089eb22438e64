"""`save`: a pipeline's samples as Parquet shards, in order.

Where a shard ends depends on the samples alone, and after each the loader's state is noted. So a
run that is killed and started again writes the same files. Until the last is written, the note
lies among them under a Parquet file's name, so that no program takes the folder for whole.
"""

import contextlib
import fcntl
import io
import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from feedline.code.digest import digest_of
from feedline.core import nested
from feedline.core.errors import FeedlineError, UsageError, whole_number
from feedline.core.progress import with_progress
from feedline.dataset.dataset import Dataset
from feedline.loader.loader import Loader
from feedline.sources.parquet import UNFINISHED, parquet, require_pyarrow
from feedline.sources.versions import FileSource, scanned_as
from feedline.storage import disk
from feedline.storage.listing import listing
from feedline.storage.listing.folders import is_litter
from feedline.storage.names import is_pipe, is_remote, on_disk, shown

_FINISHED, _LOCK, _SHARDS = "_feedline.json", ".lock", f"part-{'[0-9]' * 6}.parquet"
_OVERHEAD = 32  # Bytes that each value counts for, since a shard is first held as Python's objects.

log = logging.getLogger("feedline")


class Progress(msgspec.Struct):
    version: Literal[1]
    identity: str  # Of all that decides the files.
    shards: int = 0
    samples: int = 0
    state: dict[str, Any] | None = None  # The loader's, after those.


def save(
    data: Dataset, name: listing.PathLike, shard_size: int, seed: int, **place: Any
) -> tuple[Dataset, Progress]:
    data._refuse_after_batch("save", "would make a row of each batch")
    if data._pipeline.endless:
        raise UsageError("save would never end after repeat(). Leave that out, or add take(n).")
    shard_size = whole_number("shard_size", shard_size, 1)
    if is_pipe(path := listing.absolute(name)) or is_remote(path):
        raise UsageError(f"Cannot save to {shown(path)}. Name a folder on a disk, and upload that.")
    require_pyarrow()
    folder = Path(on_disk(path))
    code = digest_of(data._pipeline, uuid.uuid4().hex, by_date=True)
    with Loader(data, seed=seed, rank=0, world_size=1, **place) as loader, _turn(folder):
        identity = digest_of((code, _input_versions(loader), seed, shard_size), "")
        progress = _taken_up(folder, identity)
        if (folder / UNFINISHED).exists():
            _write_the_rest(loader, folder, progress, shard_size)
    return parquet([_shard(folder, number) for number in range(progress.shards)]), progress


def _input_versions(loader: Loader) -> list[Any]:
    survey = loader._planned().survey
    parts, sources = survey.manifest.parts, survey.pipeline.sources()
    files = [scanned_as(p)[1:] for p in parts if isinstance(sources.get(p.source), FileSource)]
    return [survey.manifest.digest, files]


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Every rank of a job may call save. One writes, and the others then find it finished."""
    if (folder / _FINISHED).exists() and not (folder / UNFINISHED).exists():
        yield  # It may be read-only by now.
        return
    with disk.explained(str(folder), "write"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a")
    with lock:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def _taken_up(folder: Path, identity: str) -> Progress:
    """What the folder holds of this pipeline's samples. It is marked, unless they are all there."""
    is_unfinished = (folder / UNFINISHED).exists()
    if not (is_unfinished or (folder / _FINISHED).exists()):
        if other := next((path for path in folder.iterdir() if not is_litter(path.name)), None):
            raise UsageError(f"Cannot save to {folder}: it holds {other.name}. Name a new folder.")
        return _noted(folder / UNFINISHED, Progress(1, identity))
    old = _read(folder / (UNFINISHED if is_unfinished else _FINISHED))
    lost = [n for n in range(old.shards) if not _shard(folder, n).exists()]
    if old.identity != identity or lost:
        cause = (
            f"has lost {_shard(folder, lost[0]).name}"
            if lost
            else "was saved from other code, settings or files, as far as can be told"
        )
        if not is_unfinished:
            raise FeedlineError(
                f"{folder} {cause}. To save anew, delete it or name another folder. To read it as "
                "it is, call fl.parquet on it."
            )
        if old.shards:
            log.warning("The unfinished folder %s %s, so save starts over.", folder, cause)
        old = _noted(folder / UNFINISHED, Progress(1, identity))
    if is_unfinished:
        kept = {_shard(folder, number) for number in range(old.shards)}
        with disk.explained(str(folder), "write"):
            for path in {*folder.glob(_SHARDS), *folder.glob(".*.partial")} - kept:
                path.unlink()
    return old


def _write_the_rest(loader: Loader, folder: Path, progress: Progress, shard_size: int) -> None:
    from feedline.formats.parquet_writer import parquet_file

    if progress.state:
        loader.load_state_dict(progress.state)
    left = (loader._planned().steps or 0) - progress.samples
    samples = with_progress(() if loader.epoch else loader, left, "Saving")
    while shard := _next_shard(samples, shard_size):
        disk.write_file(str(_shard(folder, progress.shards)), io.BytesIO(parquet_file(shard)))
        progress.shards, progress.samples = progress.shards + 1, progress.samples + len(shard)
        progress.state = loader.state_dict()
        _noted(folder / UNFINISHED, progress)
        shard.clear()
    if not progress.samples:
        raise FeedlineError("There are no samples to save. Check the take, skip and filter.")
    progress.state = None
    _noted(folder / _FINISHED, progress)
    with disk.explained(str(folder), "write"):
        _sync(folder)  # Or after a power cut the mark could be gone, and a shard as well.
        (folder / UNFINISHED).unlink()


def _next_shard(samples: Iterator[Any], size: int) -> list[Any]:
    shard = []
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise FeedlineError(
                f"Cannot save a sample that is {nested.describe(sample)}, since a table's columns "
                "need names. Map the samples to dicts."
            )
        shard.append(sample)
        if (size := size - _size(sample)) <= 0:
            break
    return shard


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return _OVERHEAD + len(value)
    if isinstance(value, np.ndarray):
        return _OVERHEAD + value.nbytes
    if isinstance(value, list | tuple):
        are_numbers = value and isinstance(value[0], int | float)
        return _OVERHEAD + (_OVERHEAD * len(value) if are_numbers else sum(map(_size, value)))
    return _OVERHEAD + (sum(map(_size, value.values())) if isinstance(value, Mapping) else 0)


def _shard(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06}.parquet"


def _noted(path: Path, progress: Progress) -> Progress:
    disk.write_file(str(path), io.BytesIO(msgspec.json.encode(progress)))
    return progress


def _read(path: Path) -> Progress:
    try:
        return msgspec.json.decode(disk.read_file(str(path), 1 << 30), type=Progress)
    except msgspec.DecodeError as error:
        raise FeedlineError(
            f"{path} is damaged, or of a later release ({error}). Delete the folder to save anew."
        ) from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems cannot, and have no need to.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
