"""Writes protobuf and TFRecord by hand, for the forms that TensorFlow never writes."""

import struct

import google_crc32c


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def sized(number, *parts):
    data = b"".join(parts)
    return varint(number << 3 | 2) + varint(len(data)) + data


def ints(*values):
    return sized(3, sized(1, *map(varint, values)))


def floats(*values):
    return sized(2, sized(1, struct.pack(f"<{len(values)}f", *values)))


def strings(*values):
    return sized(1, *(sized(1, value) for value in values))


def entry(key, *values):
    return sized(1, sized(1, key.encode()), *(sized(2, value) for value in values))


def example(**features):
    return sized(1, *(entry(key, feature) for key, feature in features.items()))


def sequences(**lists):
    return sized(2, *(entry(key, _steps(steps)) for key, steps in lists.items()))


def _steps(steps):
    return b"".join(sized(1, step) for step in steps)


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(*records):
    return b"".join(checked(struct.pack("<Q", len(r))) + checked(r) for r in records)


def record(data):
    """As a file's reader gives it."""
    return 0, data, checked(data)[-4:]


_UNKNOWN = (
    b"\x20\x81\x01" + b"\x29" + bytes(8) + sized(600, b"\x0a") + b"\x3d1234" + b"\x43\x0a\x00\x44"
)
_ONE, _TWO = struct.pack("<f", 1.5), struct.pack("<f", -2)
UNUSUAL = {
    "unpacked": bytes.fromhex("0a0e 0a0c 0a0161 1207 1a05 0801 08ac02"),
    "mixed integers": example(a=sized(3, b"\x08", varint(-1), sized(1, b"\2\3"), b"\x08\4")),
    "mixed floats": example(a=sized(2, b"\x0d", _ONE, sized(1, _TWO, _ONE), b"\x0d", _TWO)),
    "unknown fields": _UNKNOWN
    + sized(1, _UNKNOWN, entry("a", _UNKNOWN + sized(3, _UNKNOWN, b"\x08\7") + _UNKNOWN)),
    "a key twice": sized(1, entry("a", ints(1)), entry("a", floats(2, 3))),
    "a value twice": sized(1, entry("a", ints(1), ints(2))),
    "a kind twice": example(a=ints(1) + strings(b"x") + strings(b"y")),
    "the key last": sized(1, sized(1, sized(2, ints(5)), sized(1, b"a"))),
    "no key": sized(1, sized(1, sized(2, ints(5)))),
    "no value": sized(1, entry("a")),
    "padded varints": example(a=sized(3, sized(1, b"\x81\x80\x00" * 50))),
    "nothing": b"",
    "cut": example(a=ints(1, 2, 3))[:-1],
    "cut varint": example(a=sized(3, sized(1, b"\1\x80"))),
    "long varint": example(a=sized(3, sized(1, b"\xff" * 200 + b"\1"))),
    "a number in two lists": example(a=sized(3, sized(1, b"\x80"), sized(1, b"\1"))),
    "cut float": example(a=sized(2, sized(1, b"12345"))),
    "a key of Latin-1": sized(1, sized(1, sized(1, b"\xe9"))),
    "a picture": b"\xff\xd8\xff\xe0\0\x10JFIF\0",
}
