"""What is said of an exception that is not Feedline's own."""

import errno
import re
import traceback

from feedline.core.errors import WorkersError
from feedline.storage.names import without_bare_logins, without_secrets
from feedline.storage.remote.replies import is_passing

_MEMORY = "memory. Use fewer workers or smaller batches, or give them more memory"
_FILES = "file descriptors. Close the files that your code opens, or raise `ulimit -n`"
_DISK = "disk space. Free some"
_TASKS = "threads or processes. Raise `ulimit -u` or the container's limit, or use fewer workers"
_SHORTAGES = {
    errno.EAGAIN: _TASKS,
    errno.ENOMEM: _MEMORY,
    errno.EMFILE: _FILES,
    errno.ENFILE: _FILES,
    errno.ENOSPC: _DISK,
    errno.EDQUOT: _DISK,
}
# Torch and Python tell these only in the text of a plain RuntimeError.
_IN_WORDS = {"DefaultCPUAllocator: ": _MEMORY, "can't start new thread": _TASKS}
# Packages whose errors, of whatever class, tell of a server or of the way to it.
_CLIENTS = {
    *("aiohttp", "azure", "botocore", "google", "grpc", "http", "httpcore", "httpx", "obstore"),
    *("psycopg", "psycopg2", "pymongo", "redis", "requests", "socket", "ssl", "urllib", "urllib3"),
}
_DECODERS = {"PIL", "bz2", "gzip", "imageio", "numpy", "tifffile"}  # Bad data is their OSError.
_MISSING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_URL_SIGN = re.compile(r"://|\?[^\s?=]+=")  # A scheme or a query, and not a mere question.


class RedactedError(Exception):
    """Stands in for a cause, with its traceback as text."""


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {without_signatures(str(error))}"


def redacted(error: Exception) -> Exception:
    """The error itself, unless showing it as a cause would show a password or a signed URL."""
    trace = "".join(traceback.format_exception(error))
    shown = without_signatures(trace)
    return error if shown == trace else RedactedError(f"secrets are left out of this.\n{shown}")


def shortage(error: Exception) -> str | None:
    """What the machine lacks, and the fix. Another machine might not, so no sample is bad."""
    if isinstance(error, ImportError | WorkersError):  # The latter refuses a stale module.
        return "Make sure that every worker can import that. No sample is replaced for it."
    if isinstance(error, MemoryError):
        lacking: str | None = _MEMORY
    elif isinstance(error, OSError):
        lacking = _SHORTAGES.get(error.errno or 0)
    else:
        lacking = next((what for words, what in _IN_WORDS.items() if words in str(error)), None)
    return lacking and f"The process has run out of {lacking}."


def io_fault(error: BaseException | None) -> BaseException | None:
    """The fault of a disk or a server behind an error. A ValueError is a verdict on the sample."""
    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, ValueError):
        seen.add(id(error))
        if _is_from_client(error) or (isinstance(error, OSError) and not _is_from_decoder(error)):
            return error
        error = error.__cause__ or error.__context__
    return None


def may_pass(fault: BaseException) -> bool:
    response = getattr(fault, "response", None)
    status = getattr(fault, "status", None) or getattr(response, "status_code", None)
    if isinstance(status, int):
        return is_passing(status)
    is_told = getattr(fault, "errno", None) or isinstance(fault, ConnectionError | TimeoutError)
    return _is_from_client(fault) or bool(is_told and not isinstance(fault, _MISSING))


def _is_from_client(error: BaseException) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    return bool(packages & _CLIENTS) and "protobuf" not in type(error).__module__


def _is_from_decoder(error: OSError) -> bool:
    """Damage can also send a decoder to an offset that no file has."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    package = frames[-1].f_globals.get("__name__", "").partition(".")[0] if frames else ""
    is_about_data = error.errno in (None, errno.EINVAL) and not isinstance(
        error, (*_MISSING, ConnectionError, TimeoutError)
    )
    return is_about_data and package in _DECODERS


def without_signatures(text: str) -> str:
    # Only in lines that may hold a URL, or the `key=` in a line of code would go too.
    lines = text.split("\n")
    text = "\n".join(without_secrets(x) if _URL_SIGN.search(x) else x for x in lines)
    return without_bare_logins(text)
