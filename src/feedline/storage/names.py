"""What a file's name says: where the file lies, and how to speak of it without secrets."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.limits import NAMES, RECORD

T = TypeVar("T")

UNKNOWN_SIZE = -1
CLOUDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
CLOUDS |= dict.fromkeys(("az", "azure", "abfs", "abfss"), "az")
MEMBER_VERSION = "crc32="  # How the version of a file in an archive starts.
# A web URL up to the name of a file in a zip archive. See `archives.paths`.
IN_WEB_ARCHIVE = re.compile(r"(https?://[^?#]*/[^/?#]*\.zip)(\?[^#]*)?#(?=/|$)", re.IGNORECASE)

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_URL_IN_TEXT = re.compile(
    r"""(?<![a-z])[a-z][a-z0-9+.-]{1,30}://(?:(?!['"](?:[\s;|)]|$))\S)+""", re.IGNORECASE
)
_QUERY_IN_TEXT = re.compile(r"""\?[^\s'"=?]+=[^\s'"]*""")
# How commands are given secrets: in headers, options and variables.
_SECRET_IN_TEXT = re.compile(
    r"""(
        (?<![\w-])[\w-]*(?:authorization|cookie|token|key|secret):(?!//)(?:\\?\s)*
        | \bsshpass\s+-p\s*
        | (?<!\S)-[a-z]{0,8}u\s*(?=\S+:)
        | (?<!\S)-b\s+(?=\S+=)
        | (?<!\S)--(?:[\w-]*(?:user|token|key|secret|pass|password|bearer|cookie))[=\s]+
        | \b(?=\w*(?:token|key|secret|password))\w+=
    )(?:(?:bearer|basic|token)\\?\s+)?(?:'[^']*'|"[^"]*"|[^\s'"]+)""",
    re.IGNORECASE | re.VERBOSE,
)
# Where a header's end is plain, in quotes or in a trace, its value may have several words.
_HEADER_IN_TEXT = re.compile(
    r"""((?:['"]|^[<>] )[\w-]*(?:authorization|cookie): *)[^'"\n]+""", re.IGNORECASE | re.MULTILINE
)
_LOGIN_IN_TEXT = re.compile(r"""(?<=[\s'"])[\w.-]+:[^\s'"/@]+@""")  # Before a host with no scheme.
_LOGIN = re.compile(r"^(?:[^/?]*|[^/?:\[]*:(?!\d*/)[^@]*(?:@[^/?]*)?)@")
# A URL that is written wrongly is taken for a path.
_STRAY_LOGIN = re.compile(r"(://?)[^/:]*:[^/]*@")
_NAME_WITH_COLON = re.compile(r"(?<![^/])[^/:]*:[^/]*")
# Such a URL, after a remote folder's name has been put before it.
_JOINED_LOGIN = re.compile(r"(?<=[^/]/)[\w.-]*(?::|%3A)[^/]*(?:@|%40)(?=[^/]+/)")
_BARE_LOGIN_IN_TEXT = re.compile(r"""(?<![\w.-])[\w.-]+:(?!//)[^\s'"]{1,256}@(?=[\w[])""")
_STRAY_QUERY = re.compile(r"\?[\w-]+=.*", re.DOTALL)
_SECRET_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASSW", re.IGNORECASE)
_SHORTEST_SECRET = 8  # Shorter values are words such as "true", which must stay readable.


class File(NamedTuple):
    path: str
    size: int  # UNKNOWN_SIZE if only reading it all would tell.
    version: str  # Differs once the contents do: an ETag, or the dates of a file on disk.


class MissingError(FeedlineError):
    """No file has that name."""


class NoRangesError(FeedlineError):
    """A file can only be read from its start to its end."""


class GaveUpError(FeedlineError):
    """A server's faults have gone on for too long."""


def scheme(path: str) -> str:
    """A URL's scheme in lower case, or '' for anything else."""
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def is_remote(path: str) -> bool:
    return path[:1] != "/" and scheme(path) not in ("", "file")  # The first test is only quicker.


def is_web(path: str) -> bool:
    return scheme(path) in ("http", "https")


def is_member(file: File) -> bool:
    """Whether it lies in an archive."""
    return file.version.startswith(MEMBER_VERSION)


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
    if match := IN_WEB_ARCHIVE.match(folder):
        return match[0] + os.path.normpath(os.path.join(folder[match.end() :] or "/", name))
    query = ""
    if is_web(folder):
        folder, mark, query = folder.partition("?")
        name, query = quote(os.fsencode(name)), mark + query
    start, _, rest = folder.partition("://")
    host, _, above = rest.partition("/")
    # Stores take `.` and `..` for names like any other.
    return f"{start}://{host}{os.path.normpath(os.path.join('/', above, name))}{query}"


def location(path: str) -> str:
    """A path in one spelling, in which a file has the name that it has on a disk, and no login."""
    if is_web(path):
        return unquote(public_name(path), errors="surrogateescape")
    return without_login(path) if is_remote(path) else os.path.normpath(path)


def without_login(url: str) -> str:
    start, _, rest = url.partition("://")
    # Azure puts the container before the @.
    return url if start.lower().startswith("abfs") else f"{start}://{_LOGIN.sub('', rest)}"


def public_name(path: str) -> str:
    """A name with no query, password or token. Samples and states depend on it."""
    if is_pipe(path):
        return without_secrets(path)
    if not is_remote(path):
        return path
    if match := IN_WEB_ARCHIVE.match(path):
        return without_login(match[1]) + path[match.end() :]
    url, mark, _ = without_login(path).partition("?")
    if is_web(path):
        return url.partition("#")[0]
    return f"{url}?..." if mark else url  # Here it may be part of a glob.


def shown(path: str) -> str:
    """A name that is fit for messages and logs."""
    if ":" not in path and "?" not in path:  # As most are, and quick to tell.
        return path
    if is_pipe(path):
        return public_name(path)
    if is_remote(path):
        return _JOINED_LOGIN.sub("...@", public_name(path))
    return _STRAY_QUERY.sub("?...", _without_bare_login(_STRAY_LOGIN.sub(r"\1", path)))


def _without_bare_login(path: str) -> str:
    """`me:password@host/a` is taken for a path, unless a file or a folder has that name."""
    end = path.rfind("@")
    for name in _NAME_WITH_COLON.finditer(path) if end >= 0 else ():
        if path.index(":", name.start()) < end and not os.path.lexists(path[: name.end()]):
            return f"{path[: name.start()]}...{path[end:]}"
    return path


def without_bare_logins(text: str) -> str:
    """A message, less the passwords of URLs in it that have no scheme."""
    return _BARE_LOGIN_IN_TEXT.sub("...@", text)


def quoted(message: str, path: str) -> str:
    """What another program said about `path`, less any secret of that or of the environment."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    secrets += [match[0][len(match[1]) :].split()[-1] for match in _SECRET_IN_TEXT.finditer(path)]
    secrets = [each.strip(" '\"\r\n") for each in secrets if len(each) >= _SHORTEST_SECRET]
    if is_remote(path) and (login := _LOGIN.match(path.partition("://")[2])):
        password = login[0].removesuffix("@").partition(":")[2]
        secrets += [password, unquote(password)]
    message = without_secrets(message)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        message = message.replace(secret, "...")
    return message.strip()


def without_secrets(text: str) -> str:
    """A command or a message, less the secrets in its URLs, headers, options and variables."""
    text = _URL_IN_TEXT.sub(lambda match: public_name(match[0]), text)
    text = _LOGIN_IN_TEXT.sub("", _QUERY_IN_TEXT.sub("", text))
    return _SECRET_IN_TEXT.sub(r"\1...", _HEADER_IN_TEXT.sub(r"\1...", text))


def limited(names: Iterable[T], subject: str) -> list[T]:
    """All of them, unless they pass the limit NAMES: then no more are asked for."""
    found = list(itertools.islice(names, (most := NAMES.value) + 1))
    if len(found) > most:
        raise too_many_error(subject)
    return found


def too_many_error(subject: str) -> FeedlineError:
    return FeedlineError(f"{subject} has {NAMES.refusal()}")


def too_large_error(path: str, size: int | None = None) -> FeedlineError:
    return FeedlineError(f"{shown(path)} is read whole, but has {RECORD.refusal(size)}")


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
    return NoRangesError(
        f"{shown(path)} can only be read from start to end: {cause}. Pass stream=True, or put "
        "the file on a disk, in a bucket or on a server that answers range requests."
    )
