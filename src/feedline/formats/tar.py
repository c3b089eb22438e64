"""Where each file lies in a tar archive: USTAR, GNU or PAX.

Python's `tarfile` takes a cut or damaged header for the archive's end, which would lose samples in
silence, and it is several times slower than a scan needs to be.
"""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from feedline.core.errors import FeedlineError

BLOCK = 512
_EMPTY_BLOCK = bytes(BLOCK)
_REGULAR = b"0\x007"
_WITHOUT_DATA = b"123456"  # Links, devices, folders and pipes.
_MAX_EXTENSION_BYTES = 1 << 20
_RECORD = 20 * BLOCK  # Archivers pad to this, so an archive that is joined on starts at one.
_MAX_PADDING = _RECORD + 2 * BLOCK
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}


class Member(NamedTuple):
    name: bytes
    offset: int
    size: int
    head: bytes  # The first block of its data.


def members(file: BinaryIO, length: int, path: str) -> Iterator[Member]:
    """The files, in order. Archives that were joined end to end are read as one."""
    offset = zeros = 0
    overrides: dict[bytes, bytes] = {}  # What extension records say of the next member.
    files: dict[bytes, tuple[int, int]] = {}  # For hard links, as deduplicated sets have.
    while offset < length:
        file.seek(offset)
        blocks = file.read(2 * BLOCK)
        header, start = blocks[:BLOCK], offset + BLOCK
        if header == _EMPTY_BLOCK[: len(header)] and not overrides:
            offset, zeros = start, zeros + len(header)
            if zeros <= _MAX_PADDING:
                continue
        # Zeros that are no archive's end are a hole, as a download that stopped leaves.
        if zeros > _MAX_PADDING or (zeros and (offset % _RECORD or zeros < 2 * BLOCK)):
            raise FeedlineError(
                f"{path} is damaged at byte {offset - zeros:,}, where zeros stand in place of "
                "files, as after a download that stopped. Copy it again; or if it was packed "
                "with `tar -b` or joined with `cat`, pack it again without."
            )
        try:
            name, size, kind = _parse_header(header)
            if kind in b"LKx" and size <= _MAX_EXTENSION_BYTES:
                file.seek(start)
                data = file.read(size)
                overrides |= _parse_extension(kind, data)
            elif kind in b"LKx":
                raise ValueError
            elif kind != b"g":
                name = overrides.get(b"path", name)
                size = 0 if kind in _WITHOUT_DATA else _unsigned(overrides.get(b"size", size))
        except ValueError:
            raise _unreadable(path, offset, header) from None
        if start + size > length:
            raise _cut_short(path, length, f"inside {name.decode(errors='replace')!r}")
        if kind == b"S" or any(key.startswith(b"GNU.sparse") for key in overrides):
            raise FeedlineError(f"{path} holds sparse files. Pack it again without --sparse.")
        if kind in _REGULAR and not name.endswith(b"/"):
            files[name] = (start, size)
            yield Member(name, start, size, blocks[BLOCK : BLOCK + size])
        elif kind == b"1" and (target := files.get(_link_target(header, overrides))):
            file.seek(target[0])
            yield Member(name, *target, file.read(min(target[1], BLOCK)))
        if kind not in b"LKxg":
            overrides = {}
        offset, zeros = start + size + -size % BLOCK, 0
    if zeros < BLOCK:
        raise _cut_short(path, length, "with no end-of-archive mark")


def _parse_header(header: bytes) -> tuple[bytes, int, bytes]:
    # The checksum counts its own eight bytes as spaces.
    if len(header) < BLOCK or _number(header[148:156]) != sum(header) - sum(header[148:156]) + 256:
        raise ValueError
    name = header[:100].partition(b"\0")[0]
    if header[257:263] == b"ustar\0" and header[345]:
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name, _number(header[124:136]), header[156:157]


def _link_target(header: bytes, overrides: dict[bytes, bytes]) -> bytes:
    return overrides.get(b"linkpath") or header[157:257].partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for sizes of 8 GiB and more.
        return int.from_bytes(field[1:], "big")
    return _unsigned(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _unsigned(value: bytes | int) -> int:
    if (number := int(value)) < 0:
        raise ValueError
    return number


def _parse_extension(kind: bytes, data: bytes) -> dict[bytes, bytes]:
    """GNU's long names, or PAX's `LENGTH KEY=VALUE\\n`, where the length covers the record."""
    if kind != b"x":
        return {b"path" if kind == b"L" else b"linkpath": data.rstrip(b"\0")}
    records = {}
    while data.strip(b"\0"):
        digits = data.partition(b" ")[0]
        if (length := int(digits)) <= len(digits):
            raise ValueError
        key, _, value = data[len(digits) + 1 : length - 1].partition(b"=")
        records[key], data = value, data[length:]
    return records


def _unreadable(path: str, offset: int, header: bytes) -> FeedlineError:
    if offset == 0:
        for magic, compression in _COMPRESSIONS.items():
            if header.startswith(magic):
                return FeedlineError(
                    f"{path} is compressed with {compression}, so samples cannot be read out of "
                    "order. Decompress it to a plain tar."
                )
    # A short file may be a cut header, in which the name is followed by zeros.
    if len(header) < BLOCK and (offset or b"\0" in header):
        return _cut_short(path, offset + len(header), "inside a header")
    if offset == 0:
        return FeedlineError(
            f"{path} is not a tar archive: it starts with {header[:32]!r}. Name only the shards."
        )
    return FeedlineError(f"{path} is damaged at byte {offset:,}. Copy or write it again.")


def _cut_short(path: str, length: int, where: str) -> FeedlineError:
    return FeedlineError(
        f"{path} is cut short: it ends at byte {length:,}, {where}. Copy or write it again, and "
        "close its writer."
    )
