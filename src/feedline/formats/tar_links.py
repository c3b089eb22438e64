"""Where a tar's links lead. They are followed among its own members, and never on a disk."""

import math
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from feedline.core.errors import FeedlineError
from feedline.core.limits import NESTING, RECORD
from feedline.formats import tar
from feedline.formats.cursor import Cursor
from feedline.formats.refusals import too_large
from feedline.formats.tar import Member, quoted

REPACK = "with `tar --dereference --hard-dereference`"


class AbsentError(FeedlineError):
    """A link leads to none of the members that are known so far."""


class Links:
    """Knows the first `remembered` members that pass through `noting`."""

    def __init__(self, file: BinaryIO, path: str, remembered: float = math.inf) -> None:
        self._file, self._path, self._room = file, path, remembered
        self._unsorted: list[tuple[Any, ...]] = []  # Most archives have no link to ask for them.
        self._named: dict[bytes, list[Member]] = {}
        self._folders = {b"."}

    def noting(self, members: Iterable[Member]) -> Iterator[Member]:
        kept = 0 if self._file.seekable() else tar.BLOCK  # Of what cannot be read again.
        for member in members:
            if self._room:
                self._room -= 1
                name, offset, size, data, link, is_hard = member
                data = data if len(data) <= kept else b""
                self._unsorted.append((name, offset, size, data, link, is_hard))
            yield member

    def earlier(self, link: Member) -> Member | None:
        """What had a hard link's target for its name when the link was written."""
        found = self._with_name(link.link or b"")
        return next((each for each in reversed(found) if each.offset < link.offset), None)

    def target(self, link: Member) -> Member | None:
        """The file that a link stands for, or None if it is a folder."""
        member: Member | None = link
        rest: list[bytes] = []  # Of the path that is being walked, with its next part last.
        for _ in range(NESTING.value + 1):
            if member is None or (text := member.link) is None:
                return member
            if member.is_hard:
                found = self.earlier(member) or self._only(text, link)
                # A symbolic link is read from the folder of the name by which it was reached.
                place, member = b"", found and found._replace(name=member.name)
            else:
                place = b"/" if text.startswith(b"/") else posixpath.dirname(member.name)
                member, rest = None, rest + text.split(b"/")[::-1]
                while rest and (member is None or member.link is None):
                    place = posixpath.normpath(posixpath.join(place, rest.pop()))
                    member = self._only(place, link)
            if member is None and place not in self._folders:
                raise AbsentError(
                    f"In {self._path}, {_described(link)}, which leads to no file in the archive. "
                    f"Pack it again {REPACK}."
                )
        raise FeedlineError(
            f"In {self._path}, {_described(link)}, which leads round a loop of links, or through "
            f"{NESTING.refusal()} Otherwise pack it again without that link."
        )

    def data(self, member: Member, wanted: float) -> bytes:
        """So much of a file that has gone by."""
        if len(member.data) >= (size := int(min(member.size, wanted))):
            return member.data[:size]
        if size > RECORD.value:
            raise too_large(self._path, quoted(member.name), size)
        if not self._file.seekable():
            raise AbsentError
        here = self._file.tell()
        self._file.seek(member.offset)
        data = Cursor(self._file).read(size)
        self._file.seek(here)
        return data

    def _only(self, name: bytes, link: Member) -> Member | None:
        if len(found := self._with_name(name)) > 1:
            raise FeedlineError(
                f"In {self._path}, {_described(link)}, but {len(found)} files have the name "
                f"{quoted(name)}. Give each a name of its own, or pack the parts again {REPACK}."
            )
        return found[0] if found else None

    def _with_name(self, name: bytes) -> list[Member]:
        for member in map(Member._make, self._unsorted):
            self._named.setdefault(place := posixpath.normpath(member.name), []).append(member)
            while (place := posixpath.dirname(place)) and place not in self._folders:
                self._folders.add(place)
        self._unsorted.clear()
        return self._named.get(posixpath.normpath(name), [])


def out_of_reach(path: str, link: Member) -> FeedlineError:
    return FeedlineError(
        f"In {path}, {_described(link)}, which is absent, is still to come, or has gone by in a "
        f"pipe. Name the file itself or its URL, or pack it again {REPACK}."
    )


def _described(link: Member) -> str:
    kind = "hard" if link.is_hard else "symbolic"
    return f"{quoted(link.name)} is a {kind} link to {quoted(link.link or b'')}"
