"""S3, Google Cloud Storage and Azure, through obstore."""

import asyncio
import contextlib
import datetime
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import obstore
from obstore import exceptions

from feedline.core.errors import FeedlineError, UsageError
from feedline.core.limits import NAMES, RECORD
from feedline.core.settings import io_retries, io_timeout
from feedline.storage import disk
from feedline.storage.names import (
    CLOUDS,
    File,
    MissingError,
    quoted,
    scheme,
    shown,
    too_many_error,
    without_login,
)
from feedline.storage.remote import aws, replies
from feedline.storage.remote.download import Download
from feedline.storage.remote.replies import (
    Fault,
    Reply,
    WholeReply,
    is_passing,
    short_error,
    version_of,
)

_CHUNK_BYTES = 64 * 1024
_TINY_BYTES = 128 * 1024  # A socket's buffer takes so much, so it arrives while no one reads.
_SHORT_BYTES = 1 << 20  # A longer reply is worth a thread, in which a fault loses nothing.
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_DENIED = re.compile(r"status code: 40[13]")
_MISDIRECTED = re.compile(
    r"redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint"
    r"|performing HEAD .* status code: 400"
)
_BUCKET = re.compile(r"[\w.:@-]+", re.ASCII)  # Ceph puts a tenant first, and Azure an account last.
_PATH_OF_URL = re.compile(r"(://[^/\s]*)/\S*")
_METADATA_SERVICE = re.compile(r"169\.254\.169\.254|metadata\.google\.internal")
_TO_CONNECT = datetime.timedelta(seconds=5)
_FOR_EVER = datetime.timedelta(days=3650)  # A stream's one request lasts as long as its file.
_PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
# A client is kept while these stay the same.
_SETTINGS = {
    "gs": ("GOOGLE_BASE_URL", "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_APPLICATION_CREDENTIALS"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"),
}
_S3_KEYS = "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_CREDENTIALS = {
    "s3": f"{_S3_KEYS}; for a public bucket, set AWS_SKIP_SIGNATURE=true",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS; for a public bucket, set GOOGLE_SKIP_SIGNATURE=true",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN; "
    "for a public container, set AZURE_SKIP_SIGNATURE=true in place of a key",
}

_regions: dict[tuple[str, str | None], str] = {}  # Of the S3 buckets that have had to name theirs.


class _Object(Reply):
    def __init__(self, url: str, result: Any) -> None:
        self._url, self._result = url, result
        _, self.size, self.version = _described(url, result.meta)
        self.start, self.stop = result.range
        encoding = result.attributes.get("Content-Encoding", "").lower()
        self.encoding = encoding if encoding in ("gzip", "zstd", "br", "deflate") else ""
        self._chunks: Iterator[Any] | None = None
        self._unread = memoryview(b"")

    def hold(self, body: Any) -> None:
        self._unread, self._chunks = memoryview(body), iter(())

    def read(self, limit: int) -> bytes:
        if not self._unread:
            with _translated(self._url):
                self._chunks = self._chunks or iter(self._result.stream(_CHUNK_BYTES))
                self._unread = memoryview(next(self._chunks, b""))
        data, self._unread = self._unread[:limit], self._unread[limit:]
        return bytes(data)

    def close(self) -> None:
        self._result = None
        self.hold(b"")


def get(url: str, start: int, stop: int | None) -> Reply:
    with _translated(url):
        return _Object(url, obstore.get(*_locate(url), options=_range(start, stop)))


def burst(downloads: Sequence[Download]) -> None:
    """Make all their first requests at once, from this thread, and take the short replies whole.

    What is long or has met a fault goes on in `Download.rest`, as after a burst on the web.
    """
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        return  # As in a notebook. A thread cannot run two loops.
    loop, futures = asyncio.new_event_loop(), list["asyncio.Future[Any]"]()
    work = loop.create_task(_burst(downloads, futures))
    try:
        loop.run_until_complete(work)
    finally:
        if [f for f in (work, *futures) if f.cancel() or f.cancelled() or f.exception()]:
            loop.run_until_complete(asyncio.wait([work, *futures]))  # Tells obstore to stop.
        loop.close()


async def _burst(downloads: Sequence[Download], futures: list[Any]) -> None:
    # A task for each download would cost a fifth more CPU, and gain nothing: all must have ended.
    stores, bodies = {}, []
    for each in downloads:
        root, key = _split(each.url)
        try:
            if root not in stores:
                stores[root] = _regions.get(_home(root)), _locate(each.url)[0]
            options = _range(each.position, each.stop)
            futures.append(obstore.get_async(stores[root][1], key, options=options))
        except Exception:  # It fails again in `rest`, which says why.
            break

    def fail(download: Download, error: Exception) -> None:
        region = stores[_split(download.url)[0]][0]
        if not isinstance(error := _translation(download.url, error, region), Fault):
            raise error from None
        download.fail(error)

    for each, head in zip(downloads, futures[:], strict=False):
        try:
            each.accept(reply := _Object(each.url, result := await head))
            if 0 < (size := reply.stop - reply.start) <= _TINY_BYTES:
                bodies.append((each, reply, result))  # A future costs more than such a body.
            elif 0 < size <= _SHORT_BYTES:
                futures.append(body := result.bytes_async())
                bodies.append((each, reply, body))
        except Exception as error:
            fail(each, error)
    has_failed = False  # If so, threads take the tiny ones, or their timeouts would add up.
    for each, reply, body in bodies:
        try:
            if (is_future := asyncio.isfuture(body)) or not has_failed:
                reply.hold(await body if is_future else body.bytes())
                each.collect()
                if each.is_done:
                    each.close()  # The next body then takes the same memory.
        except Exception as error:
            has_failed = True
            fail(each, error)


def stat(url: str) -> File:
    with _translated(url):
        return _described(url, obstore.head(*_locate(url)))


def list_folder(url: str, *, deep: bool) -> tuple[list[File], list[str]]:
    root, _ = _split(url)
    with _translated(url, retried=True):
        store, key = _locate(url, retried=True)
        if deep:
            found, folders = list[Any](), list[str]()
            for page in obstore.list(store, key or None, chunk_size=1000):
                found += page
                if len(found) > NAMES.value:
                    raise too_many_error(f"The folder {shown(url)}")
        else:
            listed = obstore.list_with_delimiter(store, key or None)
            found, folders = list(listed["objects"]), list(listed["common_prefixes"])
    files = [_described(f"{root}/{meta['path']}", meta) for meta in found if meta["path"] != key]
    return files, [f"{root}/{folder}" for folder in folders]


def put(url: str, source: BinaryIO) -> None:
    chunks = iter(lambda: source.read(8 << 20), b"")
    first, second = next(chunks, b""), next(chunks, b"")
    body: Any = itertools.chain([first, second], chunks) if second else first

    def attempt() -> None:
        with _translated(url, retried=True):
            obstore.put(*_locate(url, retried=True), body, use_multipart=bool(second))

    try:
        attempt() if second else replies.retried(url, attempt)
    except Fault as fault:  # The source has been read, so the write cannot start again.
        raise FeedlineError(f"Cannot write to {shown(url)}: {fault}.") from None


def _range(start: int, stop: int | None) -> Any:
    return {"range": (start, stop) if stop else {"offset": start}} if start or stop else None


def _split(url: str) -> tuple[str, str]:
    """The bucket's URL, and the key."""
    start, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{start}://{bucket}", key


def _described(url: str, meta: Any) -> File:
    return File(url, meta["size"], version_of(meta["e_tag"], meta["last_modified"]))


def _locate(url: str, *, retried: bool = False) -> tuple[Any, str]:
    """The client and the key. Pages and parts are `retried` by obstore, which knows their place."""
    cloud = CLOUDS[scheme(url)]
    bucket, _, key = url.partition("://")[2].partition("/")
    if not _BUCKET.fullmatch(bucket) or without_login(url) != url:
        raise UsageError(
            f"{shown(url)} does not start with a bucket's name alone. Write {scheme(url)}://BUCKET/"
            f"KEY, and for credentials set the worker's {_CREDENTIALS[cloud]}."
        )
    if _first_user() != os.getpid():
        raise FeedlineError(
            f"Cannot use {shown(url)} in a process that was forked after its parent used a bucket: "
            "obstore's threads are not there. Start the process with multiprocessing's 'spawn'."
        )
    settings = aws.version() if cloud == "s3" else tuple(map(os.environ.get, _SETTINGS[cloud]))
    retries = io_retries() if retried else 0
    return _client(cloud, bucket, _regions.get(_home(url)), retries, io_timeout(), settings), key


def _home(url: str) -> tuple[str, str | None]:
    """Two servers may each have a bucket of one name."""
    return url.split("/")[2], os.environ.get("AWS_ENDPOINT_URL")


@functools.cache
def _first_user() -> int:
    return os.getpid()


@functools.lru_cache(maxsize=256)
def _client(
    cloud: str, bucket: str, region: str | None, retries: int, timeout: float, settings: object
) -> Any:
    seconds = datetime.timedelta(seconds=timeout)
    client: dict[str, Any] = {"connect_timeout": min(seconds, _TO_CONNECT), "read_timeout": seconds}
    # Plain HTTP is only ever used if the user's endpoint says so.
    client |= {"timeout": _FOR_EVER, "allow_http": True}
    for name in ("allow_invalid_certificates", "proxy_url"):  # Options hide their variables.
        if value := os.environ.get(f"{_PREFIXES[cloud]}_{name.upper()}"):
            client[name] = value
    if cloud == "s3" and (authorities := os.environ.get("AWS_CA_BUNDLE")):
        client["root_certificate"] = disk.read_file(authorities, RECORD.value)
    options: dict[str, Any] = {"client_options": client, "retry_config": {"max_retries": retries}}
    if cloud == "s3":
        options |= aws.store_options(settings) | ({"region": region} if region else {})
        return obstore.store.S3Store(bucket, **options)
    if cloud == "gs":
        return obstore.store.GCSStore(bucket, **options)
    if "@" in bucket:
        return obstore.store.AzureStore.from_url(f"abfs://{bucket}", **options)
    return obstore.store.AzureStore(bucket, **options)


@contextlib.contextmanager
def _translated(url: str, *, retried: bool = False) -> Iterator[None]:
    region = _regions.get(_home(url))
    try:
        yield
    except FeedlineError:
        raise
    except BaseException as error:
        if not (isinstance(error, Exception) or _is_panic(error)):
            raise
        raise _translation(url, error, region, retried) from None


def _is_panic(error: BaseException) -> bool:
    return type(error).__name__ in ("PanicException", "RustPanic")  # Neither can be imported.


def _translation(url: str, error: Any, region: str | None, retried: bool = False) -> Exception:
    if isinstance(error, FeedlineError | Fault):
        return error
    if _is_panic(error):
        return FeedlineError(
            f"Cannot use {shown(url)}: obstore cannot make a request from the worker's settings. "
            "Check that the endpoint starts with https:// or http://, and that no key or token "
            "ends in a line break."
        )
    return _unready_error(url, error, region) or _failure(url, error, retried)


def _unready_error(url: str, error: Exception, region: str | None) -> Exception | None:
    """For a request to S3 that lacked credentials or the right `region`. The next may not."""
    if CLOUDS[scheme(url)] != "s3":
        return None
    if _DENIED.search(text := str(error)) and aws.is_unsigned():
        cause = f"no credentials were found, and it is not public (set {_S3_KEYS})"
        return (
            Fault(cause)
            if aws.search_again()
            else FeedlineError(f"Cannot use {shown(url)}: {cause}.")
        )
    if not _MISDIRECTED.search(text):
        return None
    if (found := aws.region_of(_home(url)[0], text)) and found != region:
        _regions[_home(url)] = found
        return Fault(f"its bucket is in another region (set AWS_REGION={found})")
    if "status code: 400" in text and "<Code>" not in text:  # To a HEAD, that may mean anything.
        return None
    fix = f"AWS_REGION={found}" if found else "AWS_REGION to the bucket's region"
    return FeedlineError(
        f"Cannot use {shown(url)}: its bucket is in another region. Set {fix}, and check "
        "AWS_ENDPOINT_URL if that is set."
    )


def _failure(url: str, error: Exception, retried: bool) -> Exception:
    text = str(error).partition("\n\nDebug source")[0]
    status, code = _STATUS.search(text), _CODE.search(text)
    # A server's XML repeats signatures, JSON may be a key file, and a path hides a query as %3F.
    cause = _PATH_OF_URL.sub(r"\1", quoted(re.split("[<{]", text)[0], url))[:400]
    if status:
        cause = f"the server answered {status[1]}{f' ({code[1]})' if code else ''}"
    credentials = _CREDENTIALS[CLOUDS[scheme(url)]]
    if _METADATA_SERVICE.search(text):  # The last place where obstore looks for them.
        cause = f"no credentials were found (set {credentials})"
    elif isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return MissingError(
            f"{shown(url)} does not exist{f' ({code[1]})' if code else ''}. Check the bucket and "
            "the key; end a folder's name with a slash."
        )
    if isinstance(error, aws.CredentialsError) or "AWS credential provider" in text:
        return Fault(f"{cause} (set {credentials})")
    if "non-partial response" in text:
        return WholeReply()
    if status and status[1] == "416":
        return short_error(url)
    lost = isinstance(error, exceptions.GenericError) and "HTTP error" in text
    if lost and "list response body" in text:  # obstore asks for no page again once it has begun.
        return Fault(cause)
    if not retried and (is_passing(int(status[1])) if status else lost):
        return Fault(cause)
    if "contained empty path segment" in text or "illegal character" in text:
        return FeedlineError(
            f"Cannot use {shown(url)}: {cause}. obstore takes no key with //, a part that is . or "
            ".., or a control character. Rename the object."
        )
    advice = "" if credentials in cause else f" Check the name, and the worker's {credentials}."
    return FeedlineError(f"Cannot use {shown(url)}: {cause}.{advice}")
