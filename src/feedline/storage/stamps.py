"""Whether a file has been written to, as far as its dates or its ETag can tell."""

import contextlib
import functools
import os
import socket
import zlib

import xxhash

from feedline.core import linux
from feedline.core.errors import FeedlineError
from feedline.storage import disk
from feedline.storage.files import is_on_disk
from feedline.storage.identity import this_run
from feedline.storage.names import File, is_member, is_remote, on_disk, shown
from feedline.storage.recent import Recent

# The size, and numbers for the date of writing or the ETag, for the date of any change, and for the
# attributes. Plain, since `image_folder` makes millions.
Stamp = tuple[int, int, int, int]
# Numbers for the processes to which a path is one file, and for a folder that others see too.
Viewpoint = tuple[int, int]

# Those on which every host sees the same inodes and dates.
_SHARED_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "ceph", "beegfs", "wekafs")

_last_met: Recent[Stamp] = Recent(1 << 17)


def of_status(status: os.stat_result) -> Stamp:
    attributes = hash((status.st_mode, status.st_uid, status.st_gid, status.st_nlink))
    return status.st_size, hash(status.st_mtime_ns), hash(status.st_ctime_ns), attributes


def of_version(file: File, attributes: int = 0) -> Stamp:
    if is_member(file) or is_remote(file.path) or not file.version:
        return file.size, xxhash.xxh3_64_intdigest(ascii(file.version).encode()) >> 1, 0, 0
    written, changed = disk.dates(file)
    return file.size, hash(written), hash(changed), attributes


def attributes(path: str) -> int:
    """For the owner, the mode and the number of hard links."""
    if not is_on_disk(path):
        return 0
    return of_status(disk.status(on_disk(path)))[3]


def was_written(file: File, scanned: Stamp | None) -> bool:
    """Since it was `scanned`; or if that was another copy, since this process first met it."""
    key = hash((this_run(), file.path, scanned))
    then, now = _last_met.get(key) or scanned, of_version(file)
    if then and then[:3] == now[:3]:
        return False
    now = of_version(file, attributes(file.path))
    if then and differ(then, now):
        return True
    _last_met.put(key, now)
    return False


def differ(then: Stamp, now: Stamp) -> bool:
    """The date of writing can be put back, but not that of the last change.

    So a new one counts as a write, unless new attributes explain it.
    """
    return then[:2] != now[:2] or (then[2] != now[2] and then[3] == now[3])


def flush(path: str) -> None:
    """A write through a mapping gives the file a new date only if the page is clean."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        os.fsync(file.fileno())


def written_error(path: str) -> FeedlineError:
    return FeedlineError(
        f"{shown(path)} is not what it was when the loader started: it has a new date or ETag, and "
        "its contents cannot be shown to be the same. Leave files alone during a run. If it was "
        "only touched, resume from a saved state in a new loader."
    )


def viewpoint(folder: str) -> Viewpoint:
    if is_remote(folder):
        return 0, 0
    return _viewpoint(folder, _machine(), this_run())


def sees_the_same(folder: str, other: Viewpoint) -> bool:
    """Whether this process sees that very folder, and not a copy with dates of its own."""
    ours = viewpoint(folder)
    return ours[0] == other[0] or ours[1] == other[1] != 0


@functools.lru_cache(maxsize=1024)
def _viewpoint(folder: str, machine: int, run: str) -> Viewpoint:
    folder, shared = on_disk(folder), 0
    with contextlib.suppress(OSError):
        status = os.stat(folder)
        kind = _file_system(status.st_dev)
        holder = kind if kind in _SHARED_FILE_SYSTEMS else (machine, status.st_dev)
        shared = _number(holder, status.st_ino)
    return _number(machine, linux.mount_namespace()), shared


_file_system = functools.cache(linux.file_system)


@functools.cache
def _machine() -> int:
    """Clones share host names."""
    return _number(socket.gethostname(), *filter(None, [linux.boot_id()]))


def _number(*values: object) -> int:
    return zlib.crc32(ascii(values).encode())
