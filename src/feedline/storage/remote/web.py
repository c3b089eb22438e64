"""GET over HTTP/1.1.

It is written out here so that one thread can have many requests in flight (see `bursts`), and
because object stores' clients refuse servers that give no ranges or no length.
"""

import email.utils
import errno
import functools
import re
import socket
import ssl
import time
from typing import BinaryIO, NamedTuple, NoReturn
from urllib.parse import quote, urljoin, urlsplit

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.settings import VERSION
from feedline.storage.names import UNKNOWN_SIZE, File, MissingError, is_web, shown
from feedline.storage.recent import Recent
from feedline.storage.remote.connections import Connection, Origin, credentials, idle_connection
from feedline.storage.remote.replies import (
    Fault,
    Reply,
    is_encoded,
    is_passing,
    short_error,
    version_of,
)

_REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
_LISTS = ("connection", "content-encoding", "content-length", "transfer-encoding")  # May repeat.
_MAX_REMEMBERED = 16384
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")
_USED_UP = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")
_ROUNDING = 1.0
_STRAY_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")

# Where a URL last led. Hubs send every request on to a signed URL, which would double them.
_led_to: Recent[str] = Recent(_MAX_REMEMBERED)
_redirecting: set[Origin] = set()


class _Address(NamedTuple):
    origin: Origin
    host: str
    target: str
    headers: str


class Exchange(Reply):
    """A request, which is sent at once, and after `receive` its reply."""

    status = 0

    def __init__(
        self, connection: Connection, url: str, start: int, stop: int | None, more: str = ""
    ) -> None:
        self._connection: Connection | None = connection
        self._left: int | None = None  # Of the body, or of its present chunk.
        self._chunked = self._reusable = False
        self.headers: dict[str, str] = {}
        _, host, target, headers = _address(url)
        if connection.proxy_headers is not None:
            target, headers = f"http://{host}{target}", headers + connection.proxy_headers
        if start >= 0:
            headers += f"Range: bytes={start}-{'' if stop is None else stop - 1}\r\n"
        try:
            connection.socket.sendall(f"GET {target} HTTP/1.1\r\n{headers}{more}\r\n".encode())
        except OSError as error:
            self._fail(error)

    def fileno(self) -> int:
        assert self._connection is not None
        return self._connection.socket.fileno()

    @property
    def must_wait(self) -> bool:
        """Whether nothing more can be read until the socket has something."""
        return self._connection is not None and not self._connection.unread

    def receive(self) -> None:
        assert self._connection is not None
        try:
            while self.status < 200:
                first, *lines = (
                    self._connection.read_until(b"\r\n\r\n").decode("latin-1").split("\r\n")
                )
                if not first.startswith("HTTP/1."):
                    raise ValueError
                self.status = int(first[9:12])
            for line in lines:
                name, _, value = line.partition(":")
                name, value = name.lower(), value.strip()
                if name in _LISTS and name in self.headers:
                    value = f"{self.headers[name]}, {value}"
                self.headers[name] = value
            self._understand(first)
        except (OSError, ValueError) as error:
            self._fail(error)
        if self._left == 0 and not self._chunked:
            self._finish()

    def read(self, limit: int) -> bytes:
        try:
            if self._chunked and not self._left and self._connection is not None:
                self._next_chunk(self._connection)
            if self._connection is None:
                return b""
            data = self._connection.read(limit if self._left is None else min(limit, self._left))
            if self._left is not None:
                if not data:
                    raise ConnectionResetError(0, "the body was cut short")
                self._left -= len(data)
        except (OSError, ValueError) as error:
            self._fail(error)
        if self._left == 0 and not self._chunked:
            self._finish()
        return data

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def drain(self) -> bytes:
        """The start of a body that is not data. Reading it all frees the connection."""
        body = b""
        try:
            while len(body) < 16384 and (more := self.read(16384)):
                body += more
        except Fault:
            pass
        self.close()
        return body

    def _understand(self, first_line: str) -> None:
        header = self.headers.get
        self._reusable = first_line[7] == "1" and "close" not in self._words("connection")
        codings = [name for name in self._words("transfer-encoding") if name != "identity"]
        if codings not in ([], ["chunked"]):  # None other was offered.
            raise ValueError
        self._chunked = bool(codings)
        if self.status in (204, 304):
            self._left, self._chunked = 0, False
        elif not self._chunked and (lengths := self._words("content-length")):
            (self._left,) = set(map(int, lengths))
            if self._left < 0:
                raise ValueError
        self.version = version_of(header("etag"), header("last-modified"))
        encodings = self._words("content-encoding")
        ignored = ("identity", "aws-chunked", "utf-8", "binary", "none")  # Uploaders set them.
        self.encoding = ", ".join(name for name in encodings if name not in ignored)
        self.has_ranges = self.status == 206
        if not self.has_ranges:
            self.size, self.has_marked_end = self._left, self._chunked or self._left is not None
        elif match := _CONTENT_RANGE.fullmatch(header("content-range", "")):
            self.start, self.size = int(match[1]), None if match[3] == "*" else int(match[3])
            if self._left is None and not self._chunked:
                self._left = max(0, int(match[2]) + 1 - self.start)
        else:
            raise ValueError

    def _words(self, header: str) -> list[str]:
        return self.headers.get(header, "").lower().replace(",", " ").split()

    def _next_chunk(self, connection: Connection) -> None:
        line = connection.read_until(b"\r\n") or connection.read_until(b"\r\n")
        self._left = int(line.partition(b";")[0], 16)
        if self._left < 0:
            raise ValueError
        if not self._left:
            while connection.read_until(b"\r\n"):  # Trailers.
                pass
            self._finish()

    def _finish(self) -> None:
        if self._connection is not None and self._reusable and not self._connection.unread:
            self._connection.release()
            self._connection = None
        self.close()

    def _fail(self, error: Exception) -> NoReturn:
        self.close()
        lost = not self.status and isinstance(error, ConnectionError | ssl.SSLEOFError)
        raise (Unanswered if lost else Fault)(_cause(error)) from None


class Unanswered(Fault):
    """The connection was closed before any answer. Servers do that to idle ones."""


def get(url: str, start: int, stop: int | None) -> Exchange:
    if (start or stop) and (target := _led_to.get(url)):
        try:
            return _follow(url, target, start, stop)
        except (FeedlineError, Fault):
            _led_to.pop(url)  # Its signature has expired.
    return _follow(url, url, start, stop)


def send_ahead(url: str, start: int, stop: int | None) -> Exchange | None:
    """Send a request if that takes no waiting. `is_data` says whether its reply will do."""
    target = (_led_to.get(url) or url) if stop else url
    server = origin(target)
    if (target == url and server in _redirecting) or not (connection := idle_connection(server)):
        return None
    try:
        return Exchange(connection, target, start, stop)
    except Fault:
        return None


def is_data(exchange: Exchange) -> bool:
    """Whether a reply is the file's bytes. A status that may pass is raised as a `Fault`."""
    if is_passing(exchange.status):
        exchange.drain()
        pause = limit_ends_in(exchange) or _asked_pause(exchange.headers)
        raise Fault(f"the server answered {exchange.status}", pause)
    return exchange.status in (200, 203, 206)


def limit_ends_in(exchange: Exchange) -> float | None:
    """The seconds until a `RateLimit` that is used up ends. They come rounded, perhaps down."""
    match = exchange.status == 429 and _USED_UP.search(exchange.headers.get("ratelimit", ""))
    return int(match[1]) + _ROUNDING if match else None


def _asked_pause(headers: dict[str, str]) -> float:
    """`Retry-After` is seconds, or a date by the server's clock."""
    if (asked := headers.get("retry-after", "")).isdecimal():
        return float(asked)
    then, now = _moment(asked), _moment(headers.get("date", "")) or time.time()
    return then - now if then else 0


def _moment(date: str) -> float | None:
    try:
        parts = email.utils.parsedate_tz(date)
        return email.utils.mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None


def stat(url: str) -> File:
    # A signed URL is good for GET alone, so HEAD would be refused.
    exchange = _follow(url, url, 0, 1)
    if not exchange.has_ranges and exchange.size != 0:  # It may be a gateway's page, this once.
        exchange.close()
        exchange = _follow(url, url, 0, 1)
    exchange.drain() if exchange.has_ranges else exchange.close()
    if exchange.size is None or is_encoded(url, exchange.encoding):
        return File(url, UNKNOWN_SIZE, exchange.version)
    return File(url, exchange.size, exchange.version)


def list_folder(url: str, *, deep: bool) -> NoReturn:
    raise FeedlineError(
        f"Cannot find the files of {shown(url)}: web servers give no listings. Name them with "
        "braces, as in train-{000..127}.tar, in a list, or with fl.file_list."
    )


def put(url: str, source: BinaryIO) -> NoReturn:
    raise UsageError(
        f"Cannot write to {shown(url)}. Write to a disk or a bucket, and serve the file from there."
    )


def _follow(url: str, target: str, start: int, stop: int | None) -> Exchange:
    for _ in range(MAX_REDIRECTS):
        exchange = ask(url, target, start, stop)
        if exchange.status == 416 and start == 0:  # An empty file has no first byte.
            exchange.drain()
            exchange = ask(url, target, -1, None)
        if is_data(exchange):
            if target != url:
                _led_to.put(url, target)
            return exchange
        body = exchange.drain()
        if exchange.status not in _REDIRECTS or not exchange.headers.get("location"):
            raise _refusal(url, exchange.status, body)
        _redirecting.add(origin(target))
        if not (target := redirect(target, exchange)):
            break
    raise FeedlineError(
        f"{shown(url)} redirects in a circle, or to something that is not on the web. Check the "
        "URL; it may need a login."
    )


def redirect(url: str, exchange: Exchange) -> str:
    """Where on the web a reply leads, or '' if nowhere."""
    location = exchange.headers.get("location", "").encode("latin-1")
    if exchange.status not in _REDIRECTS or not location:
        return ""
    try:
        target = _redirected(url, location.decode(errors="surrogateescape"))
    except ValueError:
        return ""
    return target if is_web(target) else ""


def _redirected(url: str, location: str) -> str:
    """`user:password@` goes along only to the same server, or to its own https."""
    target = urljoin(url, location)
    old, new = urlsplit(url), urlsplit(target)
    if old.username is None or new.username is not None or not is_web(target):
        return target
    here, there = _address(url).origin, _address(target).origin
    if there != here and (here, there) != ((False, here.host, 80), (True, here.host, 443)):
        return target
    return new._replace(netloc=f"{old.netloc.rpartition('@')[0]}@{new.netloc}").geturl()


def origin(url: str) -> Origin:
    return _address(url).origin


def ask(url: str, target: str, start: int, stop: int | None, more: str = "") -> Exchange:
    """One request, with `more` headers. It has no range if `start` is below 0."""
    idle = idle_connection(origin(target))
    while True:
        try:
            exchange = Exchange(idle or _connect(url, origin(target)), target, start, stop, more)
            exchange.receive()
        except Unanswered:
            if idle is None:
                raise
            idle = None
        else:
            return exchange


def _connect(url: str, origin: Origin) -> Connection:
    try:
        return Connection(origin)
    except ssl.SSLCertVerificationError as error:
        raise FeedlineError(
            f"The certificate of {shown(url)} is not trusted ({error.verify_message}). If your own "
            "authority signed it, set SSL_CERT_FILE to that authority's certificate."
        ) from None
    except FeedlineError:
        raise
    except (OSError, ValueError) as error:
        raise Fault(_cause(error)) from None


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the server fell silent"
    if isinstance(error, socket.gaierror):
        return "its host's name is unknown"
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return "this process has too many files open (raise `ulimit -n`)"
    if isinstance(error, OSError):
        return error.strerror or type(error).__name__
    return "the answer is not valid HTTP"


def _refusal(url: str, status: int, body: bytes) -> FeedlineError:
    # Only the code is quoted, since the rest of a store's complaint repeats the signature.
    code = re.search(rb"<Code>(\w{1,60})</Code>", body)
    answer = f"the server answered {status}{f' ({code[1].decode()})' if code else ''}"
    if status == 416:
        return short_error(url)
    if status in (404, 410):
        return MissingError(f"{shown(url)} does not exist: {answer}. Check the URL.")
    fix = "Check the URL" if status != 407 else "Check the user and password in http_proxy"
    if status in (400, 401, 403):
        fix = "Check its credentials; a signed URL may have expired"
    return FeedlineError(f"Cannot read {shown(url)}: {answer}. {fix}.")


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def _address(url: str) -> _Address:
    try:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        name = (parts.hostname or "").encode("idna").decode()
        origin = Origin(secure, name, parts.port or (443 if secure else 80))
    except ValueError:
        name = ""
    if not name:
        raise UsageError(
            f"{shown(url)} has no valid host and port. Check the URL; in a password, write "
            "signs such as / and # as %2F and %23."
        )
    host = (f"[{name}]" if ":" in name else name) + (f":{parts.port}" if parts.port else "")
    # What is escaped already stays as it is, or a signature would no longer fit.
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    target = quote(
        _STRAY_PERCENT.sub("%25", target), "%/?:@!$&'()*+,;=[]", errors="surrogateescape"
    )
    headers = f"Host: {host}\r\nUser-Agent: feedline/{VERSION}\r\nAccept-Encoding: identity\r\n"
    return _Address(origin, host, target, headers + credentials("Authorization", parts))
