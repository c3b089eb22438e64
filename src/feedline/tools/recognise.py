"""Which source reads some files, as their contents show."""

import contextlib
import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from feedline.core.errors import FeedlineError
from feedline.formats import index_file, npy, riegeli, tar
from feedline.formats.array_record import ArrayRecords
from feedline.formats.base import Format
from feedline.formats.csv_rows import Csv
from feedline.formats.jsonl import JsonLines
from feedline.formats.lines import TextLines
from feedline.formats.refusals import wrong_kind
from feedline.formats.tfrecord import TFRecords, is_record
from feedline.formats.webdataset import Shards
from feedline.sources import class_folders, side_files
from feedline.sources.arrow import SUFFIXES as ARROW_SUFFIXES
from feedline.sources.contents import open_in_order
from feedline.sources.image_folder import SUFFIXES as IMAGE_SUFFIXES
from feedline.sources.parquet import SUFFIXES as PARQUET_SUFFIXES
from feedline.sources.tokens import SUFFIXES as TOKEN_SUFFIXES
from feedline.storage.archives import paths as archives
from feedline.storage.archives.archive import opened
from feedline.storage.files import is_on_disk, is_pipe, is_remote, shown, stat
from feedline.storage.listing import listing
from feedline.storage.listing.folders import has_suffix
from feedline.storage.listing.listing import FileNames
from feedline.storage.names import is_web, location
from feedline.tools import sounds, token_files, videos

_HEAD_BYTES = 1 << 16
_FILES_TO_WEIGH = 1000
_FILES_TO_OPEN = 8
_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
_EXPANDED = re.compile(r"[{}]|::")  # In a pattern, with no way to escape it.
_NOT_A_PATH = re.compile(r"[-~]|[^/]*:")
_JSON_ROWS = re.compile(rb'(\xef\xbb\xbf)?\s*(\{[ \t]*|\[\s*\{\s*)["}]')
_ARROW = re.compile(rb"ARROW1\0|\xff{4}...\0.\0\0\0", re.DOTALL)


class Kind(NamedTuple):
    title: str
    source: str  # The public function.
    suffixes: tuple[str, ...]
    format: Format | None = None  # If its files are scanned.


def _of_records(title: str, source: str, format: Format) -> Kind:
    return Kind(title, source, format.suffixes, format)


WEBDATASET = _of_records("WebDataset shards", "webdataset", Shards())
TFRECORD = _of_records("TFRecord files", "tfrecord", TFRecords())
JSONL = _of_records("JSON lines", "jsonl", JsonLines())
TEXT = _of_records("Lines of text", "text_lines", TextLines())
PARQUET = Kind("Parquet files", "parquet", PARQUET_SUFFIXES)
ARRAYS = Kind("NumPy arrays", "byte_windows", (".npy",))
TOKENS = Kind("Tokenised documents", "tokens", TOKEN_SUFFIXES)  # Other files end in .bin too.
IMAGES = Kind("A folder of images, by class", "image_folder", IMAGE_SUFFIXES)
VIDEOS = Kind("A folder of videos", "video_folder", class_folders.VIDEOS.suffixes)
VIDEO_FILES = Kind("Videos", "source", VIDEOS.suffixes)
SOUNDS = Kind("A folder of sound files", "audio_folder", class_folders.SOUNDS.suffixes)
SOUND_FILES = Kind("Sound files", "source", SOUNDS.suffixes)
BY_CLASS = {IMAGES: "Images", VIDEOS: "Videos", SOUNDS: "Clips"}  # With the word for their files.
FLAT_IMAGES = IMAGES._replace(title="A folder of images, with no labels")
CSV = Kind("CSV files", "csv", Csv.suffixes)
ARROW = Kind("Arrow files", "arrow", ARROW_SUFFIXES)
RECORDS = Kind("ArrayRecord files", "array_record", ArrayRecords.suffixes)
MDS = Kind("MDS shards", "mds", ())  # These two are known by their layout.
COCO = Kind("Images with COCO's annotations", "coco", ())
_KINDS = (
    *(VIDEOS, SOUNDS, WEBDATASET, RECORDS, TFRECORD, PARQUET, ARROW, JSONL, CSV),
    *(ARRAYS, IMAGES, TEXT),
)


class Found(NamedTuple):
    kind: Kind
    files: str | list[str]  # What to give its source.

    @property
    def shown_files(self) -> str | list[str]:
        return shown(self.files) if isinstance(self.files, str) else [*map(shown, self.files)]

    @property
    def reminder(self) -> list[str]:
        """A comment for code that has `shown_files`, if it needs one."""
        comment = "# Put back the query, password or token, which is left out here."
        return [] if self.shown_files == self.files else [comment]


def as_typed(name: str) -> str:
    """A shell's `*` may give a file called `pipe:...`, which must not run, or `-x`."""
    return f"./{name}" if _NOT_A_PATH.match(name) and os.path.lexists(name) else name


def recognise(names: Sequence[str]) -> Found:
    files: str | list[str] = names[0] if len(names) == 1 else list(names)
    if isinstance(files, str) and (found := _in_folder(files)):
        return found
    every_suffix = tuple(suffix for kind in _KINDS for suffix in kind.suffixes)
    paths = [path for each in FileNames.of(files).select(every_suffix) for path in each.paths]
    paths = [*filter(is_there, paths)] or paths
    paths = [path for path, _ in side_files.data_files(paths, TFRecords())]
    kind = _by_content(paths)
    is_expanded = len(names) >= 4 and not any(is_remote(name) or is_pipe(name) for name in names)
    return Found(kind, (is_expanded and as_pattern(names, paths, kind)) or files)


def is_picture(data: bytes) -> bool:
    return _PICTURE.match(data) is not None


def is_json_rows(head: bytes) -> bool:
    """JSON lines, or one array of objects."""
    return _JSON_ROWS.match(head) is not None


def is_there(path: str) -> bool:
    """A link to nothing is for the source to refuse."""
    return is_pipe(path) or not is_on_disk(path) or os.path.exists(path)


def may_be_folder(name: str) -> bool:
    if found := archives.split(name):
        return opened(found[0]).is_folder(found[1])
    if is_remote(name):
        return not (is_web(name) or glob.has_magic(name))
    return not is_pipe(name) and os.path.isdir(name)


def _in_folder(name: str) -> Found | None:
    """The kind with the most bytes, since folders hold labels and notes as well."""
    if not may_be_folder(name):
        return None
    folder = listing.absolute(name).rstrip("/") or "/"
    there = (file for file in listing.walk_files(folder, ()) if is_there(file.path))
    files = list(itertools.islice(there, _FILES_TO_WEIGH))
    groups: dict[Kind | str, list[str]] = {}
    weights: Counter[Kind | str] = Counter()
    for file in files:
        base = os.path.basename(file.path)
        ending = os.path.splitext(base)[1]
        group = next((kind for kind in _KINDS if has_suffix(base, kind.suffixes)), ending)
        groups.setdefault(group, []).append(file.path)
        weights[group] += file.size if is_remote(file.path) else stat(file.path).size
    if not weights:
        if is_remote(name) and not name.endswith("/"):
            return None  # It may be an object.
        raise FeedlineError(f"The folder {shown(folder)} holds no files. Check the path.")
    # Text and CSV files are as often the notes on a set as the set itself.
    group = max(weights, key=lambda g: (isinstance(g, Kind) and g not in (TEXT, CSV), weights[g]))
    if group == ".zip":
        largest = max(
            groups[group], key=lambda path: ("train" in path[len(folder) :], stat(path).size)
        )
        return _in_folder(name.rstrip("/") + largest[len(folder) :])
    if isinstance(group, Kind) and group in BY_CLASS:
        return Found(group, name)
    kind = _by_content(groups[group])
    if kind == group and kind != ARRAYS:  # For byte_windows a folder stands for its text too.
        return Found(kind, name)
    endings = {os.path.splitext(path)[1] for path in groups[group]}
    ending = endings.pop() if len(endings) == 1 else ""
    if _EXPANDED.search(name + ending):
        every = listing.walk_files(folder, ())
        return Found(kind, [file.path for file in every if file.path.endswith(ending)])
    return Found(kind, f"{glob.escape(name.rstrip('/'))}/**/*{glob.escape(ending)}")


def _by_content(paths: Sequence[str]) -> Kind:
    for path in paths[:_FILES_TO_OPEN]:
        if head := head_of(path):
            return _by_head(head, path)
    raise FeedlineError(f"{shown(paths[0])} is empty. Check the path, or copy the file again.")


def head_of(path: str) -> bytes:
    with open_in_order(path, compression) as file:
        return file.read(_HEAD_BYTES)


def compression(head: bytes) -> str | None:
    return None if tar.is_header(head) else TFRecords().compression(head)


def _by_head(head: bytes, path: str) -> Kind:
    if tar.is_header(head[: tar.BLOCK]):
        return WEBDATASET
    if is_record(head):
        return TFRECORD
    if head.startswith(b"PAR1\x15"):
        return PARQUET
    if _ARROW.match(head):
        return ARROW
    if head.startswith(riegeli.MAGIC):
        return RECORDS
    if videos.is_video(head, path):
        return VIDEO_FILES
    if sounds.is_sound(head, path):
        return SOUND_FILES
    if token_files.guessed(head, path) is not None:
        return TOKENS
    if head.startswith(npy.MAGIC):
        return ARRAYS
    if side_files.is_wids_index(path) and re.search(rb'"(wids_version|shardlist)"\s*:', head):
        return WEBDATASET
    if head.startswith(index_file.MAGIC):
        fix = "It is an index, for index=. Name the files that it describes."
    elif is_picture(head):
        fix = "It is an image. Name the folder that holds the images, or their class folders."
    elif head[:512].count(0) > 1:
        fix = (
            "If it is raw tokens, read it with fl.tokens(files, dtype) or "
            "fl.byte_windows(files, length, dtype). If it is text in UTF-16, convert it to UTF-8."
        )
    else:
        if has_suffix(location(path), CSV.suffixes) and not (is_pipe(path) or is_json_rows(head)):
            return CSV
        TextLines().check_head(head, shown(path))
        return JSONL if is_json_rows(head) else TEXT
    raise wrong_kind(shown(path), "in a format that Feedline knows", head, fix)


def as_pattern(names: Sequence[str], paths: list[str], kind: Kind) -> str | None:
    """A glob or a range for many names, if a source takes it and finds just those files."""
    start = side_files.common_start(names).rstrip("0123456789")
    end = side_files.common_start([name[len(start) :][::-1] for name in names])[::-1]
    if _EXPANDED.search(start + end):
        return None
    first, last = (name[len(start) :].removesuffix(end) for name in (names[0], names[-1]))
    patterns = [f"{glob.escape(start)}*{glob.escape(end)}"]
    if first.isdecimal() and last.isdecimal():
        patterns.append(f"{start}{{{first}..{last}}}{end}")
    for pattern in patterns:
        with contextlib.suppress(FeedlineError):
            if FileNames.of(pattern).resolve(kind.suffixes) == paths:
                return pattern
    return None
