"""Protobuf's wire format, as far as reading needs it. Bad input is a ValueError or IndexError."""

import numpy as np

from feedline.core.buffers import Array

# A tag is a field's number times eight, plus one of these.
VARINT, FIXED64, SIZED, GROUP, GROUP_END, FIXED32 = range(6)
_VECTOR_BYTES = 96  # From here on NumPy's dozen calls cost less than a loop.
_WORD = (1 << 64) - 1


def fields(data: bytes, at: int, end: int) -> list[tuple[int, int, int]]:
    """The tag of each field of the message in `data[at:end]`, and where its value lies."""
    found = []
    depth = 0  # Groups are obsolete, so whatever is inside one is unknown.
    while at < end:
        tag, start = data[at], at + 1
        if tag > 127:
            tag, start = varint(data, at)
        wire = tag & 7
        if tag < 8:
            raise ValueError("a field has the number 0")
        if wire == SIZED:
            if (size := data[start]) > 127:
                size, start = varint(data, start)
            else:
                start += 1
            at = start + size
        elif wire == VARINT:
            at = varint(data, start)[1]
        elif wire in (FIXED32, FIXED64):
            at = start + (4 if wire == FIXED32 else 8)
        elif wire == GROUP or (wire == GROUP_END and depth):
            at, depth = start, depth + (1 if wire == GROUP else -1)
        else:
            raise ValueError(f"a field has the wire type {wire}")
        if not depth:
            found.append((tag, start, at))
    if at != end or depth:
        raise ValueError("a field runs past the end of its message")
    return found


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    number = shift = 0
    while (byte := data[at]) > 127:
        number |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise ValueError("a number has more than ten bytes")
    return number | byte << shift, at + 1


def int64s(data: bytes) -> Array:
    """Varints that lie end to end. Negative ones are in two's complement."""
    if data.isascii():
        return np.frombuffer(data, np.uint8).astype(np.int64)
    if data[-1] > 127:
        raise ValueError("a list ends inside a number")
    if len(data) < _VECTOR_BYTES:
        numbers, at = [], 0
        while at < len(data):
            number, at = varint(data, at)
            numbers.append(number & _WORD)
        return np.array(numbers, np.uint64).view(np.int64)
    octets = np.frombuffer(data, np.uint8)
    starts = np.concatenate(([0], np.flatnonzero(octets < 128) + 1))  # The last is the end.
    sizes = starts[1:] - starts[:-1]
    if sizes.max() > 10:
        raise ValueError("a number has more than ten bytes")
    shifts = 7 * (np.arange(len(data)) - starts[:-1].repeat(sizes))
    return np.add.reduceat((octets & 127).astype(np.int64) << shifts, starts[:-1])
