"""What `inspect` and `preview` know of videos."""

import glob
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.media.extras import importing
from feedline.media.read_ahead import ReadAhead
from feedline.sources.class_folders import VIDEOS
from feedline.stages.read import is_bytes_and_path
from feedline.storage.files import is_pipe, shown
from feedline.storage.handles import as_handle, open_versions
from feedline.storage.listing.folders import has_suffix

_CONTAINER = re.compile(
    rb"....(ftyp(?!avi[fs]|hei[cx]|m[is]f1|M4[AB] )|moov|mdat|wide)|\x1a\x45\xdf\xa3|RIFF....AVI |"
    rb"FLV\x01|OggS.{24}\x80theora",
    re.DOTALL,
)
_FILES_TO_OPEN, _NAMES_TO_LIST, _FRAMES_TO_DRAW = 8, 4, 16


class Header(NamedTuple):
    codec: str
    width: int
    height: int
    seconds: float | None  # A browser's recording does not say.
    rate: float


def header_of(value: Any) -> Header | None:
    """If it is the bytes of a video, a handle for one, or Hugging Face's dict of them."""
    file = as_handle(value["bytes"] if is_bytes_and_path(value) else value)
    if file is None or not _CONTAINER.match(file.read(64)):
        return None
    with importing("video"):
        from feedline.video import plain
    try:
        with plain.open_stream(ReadAhead(file, is_whole=False)) as stream:
            codec, rate = stream.codec_context.codec.canonical_name, stream.guessed_rate or 0
            length = getattr(stream.container, "duration", None)
            return Header(codec, stream.width, stream.height, length and length / 1e6, float(rate))
    except SampleError:
        return None
    finally:
        file.raise_fault()


def is_video(head: bytes, path: str) -> bool:
    """Sound comes in the same containers. A damaged video is known only by its name."""
    if is_pipe(path) or not _CONTAINER.match(head):
        return False
    is_named = has_suffix(os.path.basename(path), (".mp4", ".mov", ".mkv", ".avi"))
    return is_named or header_of(open_versions([path])[0][0]) is not None


def described(headers: Sequence[Header]) -> str:
    """Such as `h264, 640..1280 x 360..720, 9.5..10 s at 30 fps`."""
    codecs, widths, heights, lengths, rates = zip(*headers, strict=True)
    known = [round(each, 1) for each in lengths if each]
    length = f"{span(known)} s " if known else ""
    sides = f"{span(widths)} x {span(heights)}"
    return f"{' or '.join(dict.fromkeys(codecs))}, {sides}, {length}at {span(rates)} fps"


def rows_for(paths: Sequence[str]) -> list[tuple[str, str]]:
    """From the first files' headers, which are all that is read."""
    paths = paths[:_FILES_TO_OPEN]
    headers = [header_of(file) for file, _, _ in open_versions(paths)]
    bad = [shown(path) for path, header in zip(paths, headers, strict=True) if not header]
    if len(bad) == len(paths):
        raise FeedlineError(f"{bad[0]} is damaged, or holds no video. Copy it again.")
    title = "Video" if len(paths) == 1 else f"The first {len(paths)}"
    return [(title, described([*filter(None, headers)])), *(("Damaged", path) for path in bad)]


def as_glob(files: str | list[str], paths: Sequence[str]) -> str | None:
    """If they are too many to list, and Python's `glob` finds just those."""
    if isinstance(files, list) or len(paths) <= _NAMES_TO_LIST:
        return None
    return (
        files if sorted(map(os.path.abspath, glob.glob(files, recursive=True))) == paths else None
    )


def are_names(values: Sequence[Any], suffixes: tuple[str, ...]) -> bool:
    names = map(_name_in, values)
    return all(isinstance(n, str) and has_suffix(n.partition("?")[0], suffixes) for n in names)


def root_for(
    values: Sequence[Any], manifest: str, suffixes: tuple[str, ...] = VIDEOS.suffixes
) -> str | None:
    """If the values name such files: the folder by the manifest that they start from, or ""."""
    if not are_names(values, suffixes):
        return None
    if "://" in (name := _name_in(values[0])) or os.path.exists(name):
        return ""
    folder = manifest if os.path.isdir(manifest) else os.path.dirname(manifest)
    if "://" in folder or os.path.exists(os.path.join(folder, name)):
        return folder
    # As Common Voice has its clips/. If several folders hold that name, they may be splits.
    below = glob.glob(os.path.join(glob.escape(folder), "*", glob.escape(name)))
    return below[0][: -len(name) - 1] if len(below) == 1 else None


def _name_in(value: Any) -> Any:
    return value["path"] if is_bytes_and_path(value) else value


def film_strip(value: Any) -> list[Array] | None:
    """Frames from the first to the last, if it is an array with an axis of them."""
    if not (isinstance(value, np.ndarray) and value.ndim == 4 and len(value)):
        return None
    if value.shape[0] == 3 and not {value.shape[1], value.shape[3]} & {1, 3, 4}:
        value = value.swapaxes(0, 1)  # As Conv3d takes it, with the channels before the frames.
    count = min(len(value), _FRAMES_TO_DRAW)
    return list(value[np.linspace(0, len(value) - 1, count).round().astype(int)])


def span(numbers: Sequence[float]) -> str:
    low, high = f"{min(numbers):.5g}", f"{max(numbers):.5g}"
    return low if low == high else f"{low}..{high}"
