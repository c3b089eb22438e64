"""What is said of an exception that is not Feedline's own."""

import errno
import re
import traceback

from feedline.core.errors import WorkersError
from feedline.storage.names import without_secrets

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


def without_signatures(text: str) -> str:
    # Only in lines that may hold a URL, or the `key=` in a line of code would go too.
    lines = text.split("\n")
    return "\n".join(without_secrets(x) if _URL_SIGN.search(x) else x for x in lines)
