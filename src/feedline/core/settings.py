"""What Feedline takes from the environment."""

import os
import re
from pathlib import Path

from feedline.core.errors import UsageError

VERSION = "0.1.0"

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)
_PREFIXES = "kMGTP"


def cache_folder() -> Path:
    if chosen := os.environ.get("FEEDLINE_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs  # It would be a quarter of `import feedline`.

    return platformdirs.user_cache_path("feedline")


def cache_limit() -> int:
    """The most bytes that the cache may hold. 0 turns it off."""
    return size("FEEDLINE_CACHE_SIZE", "20GB")


def scan_limit() -> int:
    """The most bytes that a scan may download or unpack without being asked to."""
    return size("FEEDLINE_SCAN_LIMIT", "20GB")


def io_timeout() -> float:
    """How many seconds a server may stay silent before it is asked again."""
    return _number("FEEDLINE_IO_TIMEOUT", 30, minimum=0.001)


def io_retries() -> int:
    """How often in a row a request that brings no bytes is made again."""
    return int(_number("FEEDLINE_IO_RETRIES", 8, minimum=0))


def token_file() -> Path:
    import platformdirs

    return platformdirs.user_config_path("feedline") / "token"


def size_text(amount: float) -> str:
    """A number of bytes for people, such as `1.5 GB`, in a form that the settings accept."""
    prefix = ""
    for larger in _PREFIXES:
        if amount < 999.5:
            break
        amount, prefix = amount / 1000, larger
    return f"{amount:.3g} {prefix}B"


def size(name: str, default: str) -> int:
    text = os.environ.get(name) or default
    if not (match := _SIZE.fullmatch(text)):
        raise UsageError(f"{name}={text!r} is not a size. Write it as in 20GB, 512MiB or 0.")
    number, prefix, binary = match.groups()
    power = _PREFIXES.lower().index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * float((1024 if binary else 1000) ** power))


def count(name: str, default: str) -> int:
    text = os.environ.get(name) or default
    if not re.fullmatch(r"\s*[1-9][0-9]{0,17}\s*", text):
        raise UsageError(
            f"{name}={text!r} is not allowed. Set it to a whole number above 0, such as {default}."
        )
    return int(text)


def _number(name: str, default: float, minimum: float) -> float:
    text = os.environ.get(name) or str(default)
    if not (re.fullmatch(r"\s*\d{1,9}(\.\d*)?\s*", text) and float(text) >= minimum):
        raise UsageError(f"{name}={text!r} is not allowed. Set it to a number, such as {default}.")
    return float(text)
