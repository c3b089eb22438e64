"""`hf://`: files of a repository on the Hugging Face Hub, all as they are at one commit.

The hub *resolves* a file's name to a signed URL on another host, and limits how often. So a file
is resolved once, and with no range, or the signature might be good for that range alone.
"""

import functools
import io
import re
import threading
import weakref
from typing import Any, BinaryIO, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote, urljoin

import msgspec

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.limits import NAMES
from feedline.storage import hub_names
from feedline.storage.hub_names import COMMIT, HubName
from feedline.storage.identity import fixed_commits, this_run
from feedline.storage.names import (
    UNKNOWN_SIZE,
    File,
    MissingError,
    shown,
    too_many_error,
)
from feedline.storage.recent import Recent
from feedline.storage.remote import hub_requests, web
from feedline.storage.remote.replies import Fault, Reply, retried, short_error

T = TypeVar("T")

# The hub serves files of up to this size itself, and then counts each range as a resolve.
_SMALL_BYTES, _ALL_SMALL_BYTES = 10 << 20, 128 << 20
_PAGE_BYTES = 64 << 20
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next')

# All by a file's address, which names a commit.
_targets: Recent[str] = Recent(16384)
_sizes: Recent[int] = Recent(65536)
_small: Recent[bytes] = Recent(4096, len)
_turns: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_guard = threading.Lock()


class _Revision(msgspec.Struct):
    sha: str


class _Listed(msgspec.Struct):
    type: str
    path: str
    size: int = 0


class _Place(NamedTuple):
    address: str
    commit: str


class _Kept(Reply):
    def __init__(self, data: bytes, start: int, stop: int | None) -> None:
        self.start, self.size, self._rest = start, len(data), io.BytesIO(data[start:stop])

    def read(self, limit: int) -> bytes:
        return self._rest.read(limit)

    def close(self) -> None:
        pass


def latest_commit(branch: str) -> str:
    name = _parsed(branch)
    address = f"{_api(name)}/revision/{quote(name.revision, safe='')}?expand=sha"
    if not COMMIT.fullmatch(commit := _json(branch, address, _Revision)[0].sha):
        raise FeedlineError(f"The hub names no commit for {shown(branch)}. Check HF_ENDPOINT.")
    return commit


def get(url: str, start: int, stop: int | None) -> Reply:
    address, commit = _place(url)
    reply = _ranged(url, address, start, stop)
    reply.version = commit  # Each host that serves the file has an ETag of its own.
    return reply


def stat(url: str) -> File:
    address, commit = _place(url)
    if _sizes.get(address) is None:
        _resolved(url, address)
    if (size := _sizes.get(address)) is None:
        (reply := _ranged(url, address, 0, 1)).close()
        _sizes.put(address, size := UNKNOWN_SIZE if reply.size is None else reply.size)
    return File(url, size, commit)


def list_folder(url: str, *, deep: bool) -> tuple[list[File], list[str]]:
    name, url = _parsed(url), url.rstrip("/")
    commit, folder = _commit(name), name.path.strip("/")
    page: str | None = f"{_api(name)}/tree/{commit}{'/' * bool(folder)}{quote(folder)}"
    page = f"{page}?recursive=true" if deep else page
    files, folders, seen = list[File](), list[str](), set[str]()
    while page and page not in seen:
        seen.add(page)
        entries, page = _json(url, page, list[_Listed])
        for entry in entries:
            path = f"{url}/{entry.path.removeprefix(folder).lstrip('/')}"
            if entry.type == "file" and entry.path != folder:
                files.append(File(path, entry.size, commit))
                _sizes.put(_address(name._replace(path=entry.path), commit), entry.size)
            elif entry.type == "directory" and not deep:
                folders.append(path)
        if len(files) + len(folders) + len(seen) > NAMES.value + 1:
            raise too_many_error(f"The folder {shown(url)}")
    if page:
        raise FeedlineError(f"The hub's listing of {shown(url)} has no end. Check HF_ENDPOINT.")
    return files, folders


def put(url: str, source: BinaryIO) -> NoReturn:
    raise UsageError(f"Cannot write to {shown(url)}. Write to a disk, and then run `hf upload`.")


def _parsed(url: str) -> HubName:
    if not (name := hub_names.parse(url)):
        raise UsageError(
            f"{shown(url)} does not name a repository. Write hf://datasets/ORG/NAME/PATH, with "
            "@REVISION after NAME if you want one, and with wildcards only in PATH."
        )
    return name


def _commit(name: HubName) -> str:
    if COMMIT.fullmatch(name.revision):
        return name.revision
    if commit := fixed_commits().get(name.branch):
        return commit
    with _turn(name.branch):
        return _first_seen(name.branch, hub_requests.endpoint(), this_run())


@functools.lru_cache(maxsize=1024)
def _first_seen(branch: str, endpoint: str, run: str) -> str:
    """For a name that no loader has fixed: it comes from a sample, or a command asks."""
    return latest_commit(branch)


def _place(url: str) -> _Place:
    if not (name := _parsed(url)).path:
        raise MissingError(f"{shown(url)} is a repository. Name a file in it.")
    return _Place(_address(name, commit := _commit(name)), commit)


def _api(name: HubName) -> str:
    return f"{hub_requests.endpoint()}/api/{name.kind}/{name.repository}"


def _address(name: HubName, commit: str) -> str:
    kind = "" if name.kind == "models" else f"{name.kind}/"
    path = quote(name.path, errors="surrogateescape")
    return f"{hub_requests.endpoint()}/{kind}{name.repository}/resolve/{commit}/{path}"


def _json(url: str, address: str, kind: type[T]) -> tuple[T, str | None]:
    """An answer of the hub's API, and the address of its next page."""

    def attempt() -> tuple[T, str | None]:
        target, exchange = hub_requests.follow(url, address)
        if not web.is_data(exchange):  # A mirror may leave this to another host.
            target, exchange = hub_requests.follow(url, target)
        try:
            value = msgspec.json.decode(hub_requests.body(exchange, _PAGE_BYTES), type=kind)
        except msgspec.DecodeError:
            raise Fault("the answer is not the hub's (check HF_ENDPOINT)") from None
        link = _NEXT_PAGE.search(exchange.headers.get("link", ""))
        return value, urljoin(target, link[1]) if link else None

    return retried(url, attempt)


def _turn(key: str) -> Any:
    """A lock, so that of the threads that lack something, one asks for it."""
    with _guard:
        return _turns.setdefault(key, threading.Lock())


def _resolved(url: str, address: str) -> str:
    with _turn(address):
        if target := _targets.get(address):
            return target
        target, exchange = hub_requests.follow(url, address)
        is_here = web.is_data(exchange) and not exchange.encoding
        linked = exchange.headers.get("x-linked-size", "")
        size = exchange.size if is_here else int(linked) if linked.isdecimal() else None
        if is_here and size is not None and size <= _SMALL_BYTES:
            _small.put(address, hub_requests.body(exchange, size), _ALL_SMALL_BYTES)
        exchange.close()
        if size is not None:
            _sizes.put(address, size)
        _targets.put(address, target)
        return target


def _ranged(url: str, address: str, start: int, stop: int | None) -> Reply:
    for may_have_expired in (True, False):
        target = _resolved(url, address)
        if (data := _small.get(address)) is not None or _sizes.get(address) == 0:
            return _Kept(data or b"", start, stop)
        exchange = _asked(url, target, start, stop)
        if web.is_data(exchange):
            return exchange
        exchange.drain()
        if exchange.status == 416:
            raise short_error(url)
        with _turn(address):  # Another thread may have resolved it again by now.
            if _targets.get(address) == target:
                _targets.pop(address)
        if not may_have_expired and hub_requests.is_the_hub(target):
            raise hub_requests.refusal(url, exchange)
    raise Fault(f"the host that the hub names for the file answered {exchange.status}")


def _asked(url: str, target: str, start: int, stop: int | None) -> web.Exchange:
    for _ in range(web.MAX_REDIRECTS):
        exchange = hub_requests.ask(url, target, start, stop)
        if not (onward := web.redirect(target, exchange)):
            break
        exchange.drain()
        target = onward
    return exchange
