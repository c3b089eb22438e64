"""What a file's name says: where the file lies, and how to speak of it without secrets."""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from feedline.core.errors import FeedlineError, UsageError

UNKNOWN_SIZE = -1
CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
CLOUDS |= dict.fromkeys(("az", "azure", "abfs", "abfss"), "az")

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"""[a-z][a-z0-9+.-]+://(?:(?!['"](?:[\s;|)]|$))\S)+""", re.IGNORECASE)
_QUERY_IN_TEXT = re.compile(r"""\?[^\s'"=]+=[^\s'"]*""")
# How commands are given secrets: in headers, options and variables.
_SECRET_IN_TEXT = re.compile(
    r"""(
        (?:authorization|cookie|[\w-]*(?:token|key|secret)):(?!//)(?:\\?\s)*
        | \bsshpass\s+-p\s*
        | (?<!\S)(?:-u\s*(?=\S+:)|--(?:user|[\w-]*(?:token|key|secret|password|bearer))[=\s]+)
        | \b\w*(?:token|key|secret|password)\w*=
    )(?:(?:bearer|basic|token)\\?\s+)?(?:'[^']*'|"[^"]*"|[^\s'"]+)""",
    re.IGNORECASE | re.VERBOSE,
)


class File(NamedTuple):
    path: str
    size: int  # UNKNOWN_SIZE if only reading it all would tell.
    version: str  # Differs once the contents do: an ETag, or the dates of a file on disk.


class MissingError(FeedlineError):
    """No file has that name."""


def scheme(path: str) -> str:
    """A URL's scheme in lower case, or '' for anything else."""
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def is_remote(path: str) -> bool:
    return path[:1] != "/" and scheme(path) not in ("", "file")  # The first test is only quicker.


def is_web(path: str) -> bool:
    return scheme(path) in ("http", "https")


def is_pipe(path: str) -> bool:
    return path.startswith("pipe:")


def on_disk(path: str) -> str:
    """The path that a `file:` URL stands for. Other names stay as they are."""
    if path == "-":
        raise UsageError(
            "'-' means standard input, which workers do not share. Name the command that writes "
            "it, as in 'pipe:cat shard.tar', or a file."
        )
    if path[:5].lower() != "file:":
        return path
    # People write both file:///a%20b and "file://" + path, whose % signs mean nothing.
    written = re.sub(r"^//(localhost(?=/))?", "", path[5:])
    return written if os.path.exists(written) else unquote(written, errors="surrogateescape")


def join(folder: str, name: str) -> str:
    """The file of that name in a folder of any scheme. A whole path or URL stays as it is."""
    name = on_disk(name) if name != "-" else name
    if is_remote(name) or os.path.isabs(name):
        return name
    if not is_remote(folder):
        return os.path.join(on_disk(folder), name)
    query = ""
    if is_web(folder):
        folder, mark, query = folder.partition("?")
        name, query = quote(os.fsencode(name)), mark + query
    start, _, rest = folder.partition("://")
    host, _, above = rest.partition("/")
    # Stores take `.` and `..` for names like any other.
    return f"{start}://{host}{os.path.normpath(os.path.join('/', above, name))}{query}"


def location(path: str) -> str:
    """A path in one spelling, in which a file has the name that it has on a disk."""
    if is_web(path):
        return unquote(path.partition("?")[0], errors="surrogateescape")
    return path if is_remote(path) else os.path.normpath(path)


def shown(path: str) -> str:
    """A name that is fit for messages and logs: it has no query, password or token."""
    if is_pipe(path):
        return without_secrets(path)
    if not is_remote(path):
        return path
    start, _, rest = path.partition("://")
    if not start.lower().startswith("abfs"):  # Azure puts the container before the @.
        rest = re.sub(r"^(?:[^/?]*|[^/?:\[]*:(?!\d*/)[^@]*)@", "", rest)
    rest, mark, _ = rest.partition("?")
    if is_web(path):
        return f"{start}://{rest.partition('#')[0]}"
    return f"{start}://{rest}{'?...' if mark else ''}"  # Here it may be part of a glob.


def without_secrets(text: str) -> str:
    """A command, or another program's message, with every URL in it as `shown`."""
    text = _URL_IN_TEXT.sub(lambda match: shown(match[0]), text)
    return _SECRET_IN_TEXT.sub(r"\1...", _QUERY_IN_TEXT.sub("", text))


def changed_error(path: str) -> FeedlineError:
    return FeedlineError(
        f"{shown(path)} is not what it was when the loader scanned it: it has changed, or this "
        "worker has another copy. Give all workers the same files, and start a new loader."
    )


def missing_error(path: str, origin: str = "") -> MissingError:
    return MissingError(
        f"{shown(path)}{origin} does not exist. Check the name; with a service, the workers must "
        "see it at that path."
    )


def no_ranges_error(path: str, cause: str) -> FeedlineError:
    return FeedlineError(
        f"{shown(path)} can only be read from start to end: {cause}. Pass stream=True, or put "
        "the file on a disk, in a bucket or on a server that answers range requests."
    )
