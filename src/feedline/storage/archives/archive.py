"""An open archive: which files and folders it holds."""

import bisect
import functools
import threading
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from feedline.core.errors import FeedlineError
from feedline.core.limits import NAMES, UNPACKED
from feedline.storage import files
from feedline.storage.archives import directory, paths
from feedline.storage.archives.directory import LINK, Entry, clean_name
from feedline.storage.cache import mapped, tables
from feedline.storage.identity import identity, this_run
from feedline.storage.listing.folders import is_litter, is_named_like_a_file
from feedline.storage.names import (
    MEMBER_VERSION,
    File,
    MissingError,
    NoRangesError,
    is_remote,
    shown,
    too_many_error,
)
from feedline.storage.recent import Recent

_open: Recent["Archive"] = Recent(4096)
_opening = threading.RLock()  # Or each of many threads would fetch the directory.


class Archive:
    def __init__(self, file: File) -> None:
        self.file = file
        key = f"zip {directory.FORMAT_VERSION} of {identity(file)}"
        table = tables.load_or_build(key, functools.partial(directory.read_directory, file))
        self._text, self._bounds = table["name_text"].data, table["name_bounds"]
        self._hashes, self._hashed_rows = table["hashes"], table["hashed_rows"]
        self.entries = table["entries"].reshape(-1, len(Entry._fields))
        # The table may have been made under higher limits.
        if len(self.entries) > NAMES.value:
            raise too_many_error(f"The archive {shown(file.path)}")
        total = int(self.entries[:, Entry._fields.index("size")].sum(dtype=float))
        if total - file.size > UNPACKED.value:
            raise FeedlineError(
                f"The archive {shown(file.path)} unpacks to {UNPACKED.refusal(total)}"
            )

    def find(self, names: Sequence[str]) -> list[int]:
        """The row of each file, or -1 if it is absent."""
        wanted = [name.encode("utf-8", "surrogateescape") for name in names]
        rows = self._rows(wanted)
        for above in self._wrappers if -1 in rows else ():
            absent = [n for n, row in enumerate(rows) if row < 0]
            for n, row in zip(absent, self._rows([above + wanted[n] for n in absent]), strict=True):
                rows[n] = row
        for n in [n for n, row in enumerate(rows) if row < 0]:
            rows[n] = next((row for row in self._rows(self._spellings(names[n])) if row >= 0), -1)
        return rows

    def described(self, names: Sequence[str], rows: Sequence[int]) -> list[File]:
        _, _, _, _, sizes, crcs, _ = self.entries[rows].T.tolist()
        return list(map(File, names, sizes, [f"{MEMBER_VERSION}{crc}" for crc in crcs]))

    def path_of(self, row: int) -> str:
        return paths.joined(self.file.path, self._name(row).decode())

    def refuse_links(self, rows: Sequence[int]) -> None:
        if (are_links := self.entries[rows, -1] == LINK).any():
            raise FeedlineError(
                f"{shown(self.path_of(rows[are_links.argmax()]))} is a symbolic link, of which the "
                "archive holds only the target's name. Make the archive again with `zip -r`, which "
                "follows links unless it is given -y."
            )

    def is_folder(self, name: str) -> bool:
        return self._prefix(name) is not None

    def list_folder(self, name: str, *, deep: bool) -> tuple[list[File], list[str]]:
        """The files and the folders in a folder, or if `deep` all the files below it."""
        names, start = self._listed(name, deep), paths.joined(self.file.path, name.rstrip("/"))
        folders = [] if deep else [f"{start}/{n.partition('/')[0]}" for n in names if "/" in n]
        kept = [n for n in names if n and (n[-1] != "/" if deep else "/" not in n)]
        return self.described([f"{start}/{n}" for n in kept], [names[n] for n in kept]), folders

    def walk(self, name: str, endings: tuple[str, ...]) -> tuple[list[str], list[int]]:
        """As `folders.walk_files`, but quicker: the names below the folder, and their rows."""
        rows = self._listed(name, deep=True)
        names = [n for n in rows if n.lower().endswith(endings) and n[0] != "."]
        if any("/" in n for n in names):
            is_kept = functools.cache(lambda folder: not any(map(is_litter, folder.split("/"))))
            names = [n for n in names if "/." not in n and is_kept(n.rpartition("/")[0])]
            names.sort(key=lambda n: n.rpartition("/")[0])
        return names, [rows[n] for n in names]

    def missing_error(self, name: str) -> MissingError:
        if name and self.is_folder(name):
            return MissingError(f"{name!r} in {shown(self.file.path)} is a folder. Name a file.")
        names = (self._name(row).decode() for row in range(len(self.entries)))
        usual = (n for n in names if n[-1] != "/" and not any(map(is_litter, n.split("/"))))
        example = next(usual, None)
        return MissingError(
            f"The archive {shown(self.file.path)} has no {shown(name)!r:.300}. Check the name: "
            + (f"its files have names such as {example!r:.300}." if example else "it has no files.")
        )

    def _listed(self, name: str, deep: bool) -> dict[str, int]:
        """Rows, by their names below a folder."""
        if (prefix := self._prefix(name)) is None:
            return {}
        rows = np.array(self._below(prefix) if deep else list(self._children(prefix)), np.int64)
        starts, stops = self._bounds[rows] + len(prefix), self._bounds[rows + 1]
        text, pairs = self._text, zip(starts.tolist(), stops.tolist(), strict=True)
        names = [str(text[start:stop], "utf-8") for start, stop in pairs]
        for n in np.flatnonzero(self.entries[rows, -1] == LINK):  # A folder's files would be lost.
            if not (is_named_like_a_file(names[n]) or any(map(is_litter, names[n].split("/")))):
                self.refuse_links([rows[n]])
        return dict(zip(names, rows.tolist(), strict=True))

    @functools.cached_property
    def _wrappers(self) -> list[bytes]:
        """People pack a folder, not its contents. So names may leave out one with no sibling."""
        found = [b""]
        while True:
            rests = (self._name(row)[len(found[-1]) :] for row in self._children(found[-1]))
            names = (rest.partition(b"/")[0] for rest in rests if b"/" in rest)
            folders = (name for name in names if not is_litter(name.decode()))
            if (only := next(folders, None)) is None or next(folders, None):
                return found[1:]
            found.append(found[-1] + only + b"/")

    def _spellings(self, name: str) -> list[bytes]:
        """macOS stores an accent apart from its letter, and its disks find a name either way."""
        forms = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
        names = [clean_name(_without_detours(f).encode(errors="surrogateescape")) for f in forms]
        return [above + each for above in (b"", *self._wrappers) for each in names]

    def _prefix(self, name: str) -> bytes | None:
        if not name.strip("/."):
            return b""
        return next((each for each in self._spellings(f"{name}/") if self._below(each)), None)

    def _rows(self, names: Sequence[bytes]) -> list[int]:
        """-1 for a name that is absent."""
        if not len(self._hashes):
            return [-1] * len(names)
        hashes = np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(names))
        at = self._hashes.searchsorted(hashes) % len(self._hashes)
        rows: list[int] = np.where(self._hashes[at] == hashes, self._hashed_rows[at], -1).tolist()
        return rows

    def _name(self, row: int) -> bytes:
        return bytes(self._text[self._bounds.item(row) : self._bounds.item(row + 1)])

    def _below(self, prefix: bytes) -> range:
        every = range(len(self.entries))
        ends = prefix, prefix + b"\xff"  # No UTF-8 has that byte.
        return range(*(bisect.bisect_left(every, end, key=self._name) for end in ends))

    def _children(self, prefix: bytes) -> Iterator[int]:
        """The rows of a folder's files, and the first row below each of its folders."""
        rows = self._below(prefix)
        row = rows.start
        while row < rows.stop:
            yield row
            first, slash, _ = self._name(row)[len(prefix) :].partition(b"/")
            row = self._below(prefix + first + slash).stop if slash else row + 1


def opened(path: str) -> Archive:
    """A server is asked for its version once in a run. Reading refuses any other."""
    file = None if is_remote(path) else files.stat(path)
    if archive := _open.get(key := (this_run(), mapped.losses(), file or path)):
        return archive
    with _opening:
        try:
            _open.put(key, archive := _open.get(key) or Archive(file or files.stat(path)))
        except NoRangesError:
            raise FeedlineError(
                f"The archive {shown(path)} cannot be read where it is, since its server does not "
                "answer range requests. Download it, and name the file."
            ) from None
    return archive


def _without_detours(name: str) -> str:
    """`a/../b` is `b`."""
    kept: list[str] = []
    for part in name.replace("\\", "/").split("/"):
        if part == ".." and kept:
            kept.pop()
        elif part != ".":
            kept.append(part)
    return "/".join(kept)
