"""What every format says of a file that it cannot read."""

import re

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD

# What people have been seen to hold in place of their data. No real text starts like these.
_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"PK\x03\x04": "a zip archive. Name it alone, by a name that ends in .zip",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it",
    rb"\x04\x22\x4d\x18": "compressed with lz4. Unpack it",
    rb"\x1f\x8b\x08|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d1AY&SY": (
        "compressed twice, or in a way that this format is not. Unpack it"
    ),
    rb"PAR1\x15": "a Parquet file. Read it with fl.parquet",
    rb"ARROW1\0|\xff\xff\xff\xff..\0\0": "an Arrow file. Read it with fl.arrow",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "an ArrayRecord file. Read it with fl.array_record",
    rb".{257}ustar(\0|  \0)": "a tar archive. Unpack it, or read it with fl.webdataset",
    rb"\0\x05\x16\x07": "one of the `._` files that macOS adds. Leave it out",
}
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html|\?xml)", re.IGNORECASE)
URL_LIST = re.compile(rb"""[\s\d'"]*([a-z][a-z0-9]{1,30}://|[\w.-]+:[!-~]+@[\w[])""", re.IGNORECASE)


class PastLimitError(ValueError):
    """From a parser that does not know what it was given. The message follows that thing's name."""


def is_the_machines(error: Exception) -> bool:
    """No memory or no descriptor must not make a sample bad, or batches would depend on luck."""
    return isinstance(error, MemoryError | ImportError) or bool(getattr(error, "errno", None))


def recognise(head: bytes) -> str | None:
    """What else a file that starts so is, and what to do about it."""
    return next((what for sign, what in _SIGNATURES.items() if re.match(sign, head, re.S)), None)


def wrong_kind(path: str, kind: str, head: bytes, fix: str) -> FeedlineError:
    if URL_LIST.match(head):  # Which is not quoted, since it may hold a password.
        return FeedlineError(f"{path} is not {kind}: it lists URLs. Pass it in fl.file_list().")
    if what := recognise(head):
        fix = f"It is {what}."
    elif _WEB_PAGE.match(head):
        fix = "It is a web page, as a download that failed leaves. Fetch it again."
    return FeedlineError(f"{path} is not {kind}: it starts with {head[:32]!r}. {fix}")


def cut_short(path: str, length: int, where: str) -> FeedlineError:
    return FeedlineError(
        f"{path} is cut short: it ends at byte {length:,}, {where}. Copy or write it again, and "
        "close its writer."
    )


def too_large(path: str, part: str, size: int | None) -> FeedlineError:
    """`size` is None if counting stopped at the limit."""
    return FeedlineError(f"In {path}, {part} has {RECORD.refusal(size)}")


def misfit(path: str, offset: int) -> FeedlineError:
    return FeedlineError(
        f"{path} is not what it was when it was indexed: the bytes at {offset:,} do not fit. "
        "Restore the file, or write its index again."
    )
