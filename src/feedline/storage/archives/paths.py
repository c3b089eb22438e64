"""Which paths lead into a zip archive, as `photos.zip/cat/a.jpg` does.

A folder may be called `x.zip` too, so the name is not enough. A web URL has a second spelling,
`https://host/photos.zip?signature#/cat/a.jpg`, to which any name can be added as it is.
"""

import os
import re
from urllib.parse import unquote

from feedline.core.errors import FeedlineError
from feedline.storage.identity import this_run
from feedline.storage.names import (
    IN_WEB_ARCHIVE,
    GaveUpError,
    NoRangesError,
    is_pipe,
    is_remote,
    is_web,
    on_disk,
)
from feedline.storage.recent import Recent

_SUFFIX = re.compile(r"\.zip(?=/|$|[?#])", re.IGNORECASE)

_are_archives: Recent[bool] = Recent(16384)  # Of URLs, and of archives within others.


def may_lead_in(path: str) -> bool:
    """A quick test, by the name alone."""
    return ".zip" in path.lower()


def readings(path: str) -> list[tuple[str, str]]:
    """Each way to take a path for an archive and a name within it, the innermost archive first."""
    if not may_lead_in(path) or is_pipe(path):
        return []
    start, query = 0, ""
    if match := IN_WEB_ARCHIVE.match(path):
        start = match.end()
    elif is_remote(path):
        if is_web(path):
            path, mark, query = path.partition("#")[0].partition("?")
            query = mark + query
        start = f"{path}/".index("/", path.index("://") + 3)  # A host's name may end so too.
    else:
        path = on_disk(path)
    ends = [m.end() for m in _SUFFIX.finditer(path, start) if path[m.end() : m.end() + 1] in "/"]
    found = [(path[:end] + query, path[end + 1 :]) for end in reversed(ends)]
    if match:
        return [*found, (match[0][:-1], path[start + 1 :])]
    return (
        [(a, unquote(name, errors="surrogateescape")) for a, name in found]
        if is_web(path)
        else found
    )


def is_named_as_one(path: str) -> bool:
    return not path.endswith("/") and any(not name for _, name in readings(path))


def split(path: str) -> tuple[str, str] | None:
    """The archive and the name within it, which is empty for the archive itself as a folder."""
    return next((each for each in readings(path) if is_archive(each[0])), None)


def member(path: str) -> tuple[str, str] | None:
    """As `split`, for a path that names a file. An archive's own name is then no way into it."""
    return next((each for each in readings(path) if each[1] and is_archive(each[0])), None)


def joined(archive: str, name: str = "") -> str:
    folder = f"{archive}#" if is_web(archive) and not IN_WEB_ARCHIVE.match(archive) else archive
    return f"{folder}/{name}" if name else folder


def as_folder(path: str) -> str:
    """A folder's path, in a spelling to which a slash and a name can be added."""
    return joined(found[0], found[1].rstrip("/")) if (found := split(path)) else path


def is_archive(path: str) -> bool:
    """Of a name that ends in `.zip`. A damaged one counts, so that reading it says why."""
    if not is_remote(path) and (os.path.lexists(path) or not may_lead_in(os.path.dirname(path))):
        return os.path.isfile(path)
    if (known := _are_archives.get(key := (this_run(), path))) is None:
        _are_archives.put(key, known := _is_file(path))
    return known


def _is_file(path: str) -> bool:
    from feedline.storage import files

    try:
        file = files.stat(path)
        if is_web(path):  # A server may answer for a folder with a page.
            return files.read_ranges([(file, 0, min(2, file.size))]) == [b"PK"]
        return file.size > 0  # Consoles mark a folder with an empty object.
    except NoRangesError:
        with files.open_file(path) as stream:
            return stream.read(2) == b"PK"
    except GaveUpError:
        raise
    except FeedlineError:  # A name that is absent may be refused, in place of not found.
        return False
