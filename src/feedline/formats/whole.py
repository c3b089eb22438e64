"""What must be in memory all at once, and so counts as one record."""

import io
from typing import BinaryIO

from feedline.core.errors import FeedlineError
from feedline.core.limits import RECORD
from feedline.formats.refusals import PastLimitError
from feedline.storage.files import File, read_files, shown

_PIECE = 1 << 16


def read_whole(file: File) -> bytes:
    if file.size > RECORD.value:
        raise FeedlineError(
            f"{shown(file.path)} is read whole, but has {RECORD.refusal(file.size)}"
        )
    return read_files([file.path])[0]


def read_unpacked(stream: BinaryIO | io.BufferedIOBase) -> bytes:
    whole, limit = io.BytesIO(), RECORD.value
    while whole.write(stream.read(_PIECE)):
        if whole.tell() > limit:
            raise PastLimitError(f"unpacks to {RECORD.refusal()}")
    return whole.getvalue()
