"""WebDataset's conventions: which files in a tar make a sample, and how fields are decoded."""

import gzip
import hashlib
import io
import json
import logging
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np

from feedline.formats.tar import Member
from feedline.storage.tables import Table, pack_names, unpack_name

log = logging.getLogger("feedline")


def _load_arrays(data: bytes) -> Any:
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


# Pickles are left as bytes, since loading one can run code.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], lambda d: int(d.decode("utf-8-sig"))),
    **dict.fromkeys(["txt", "text", "transcript"], lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(["npy", "npz"], _load_arrays),
    **dict.fromkeys(["mp", "msg"], msgspec.msgpack.decode),
}


def decode_field(field: str, data: bytes) -> Any:
    """Decode by the last extension. Images, audio and unknown types stay bytes."""
    rest, _, extension = field.rpartition(".")
    if extension == "gz":
        return decode_field(rest, gzip.decompress(data))
    return _DECODERS[extension](data) if extension in _DECODERS else data


def split_name(name: bytes) -> tuple[bytes, str] | None:
    """A member's key and field, or None if it belongs to no sample."""
    folder, slash, base = name.rpartition(b"/")
    stem, dot, field = base.partition(b".")
    top = name.removeprefix(b"./").partition(b"/")[0]
    is_metadata = len(top) >= 4 and top.startswith(b"__") and top.endswith(b"__")
    # No stem means a hidden file, such as the `._x.jpg` that macOS puts beside `x.jpg`.
    if not dot or not stem or is_metadata:
        return None
    return folder + slash + stem, field.decode(errors="replace").lower()


def build_index(members: Iterable[Member], path: str) -> Table:
    """Group adjacent members with one key into samples."""
    keys: list[bytes] = []
    fields: dict[str, int] = {}
    offsets: list[int] = []
    first_members, sizes, field_numbers = [], [], []
    digest = hashlib.sha256()
    for member in members:
        if (parts := split_name(member.name)) is None:
            continue
        key, field = parts
        if not keys or key != keys[-1]:
            keys.append(key)
            first_members.append(len(offsets))
        offsets.append(member.offset)
        sizes.append(member.size)
        field_numbers.append(fields.setdefault(field, len(fields)))
        # The head was read with the header, and tells a relabelled set from the original.
        digest.update(b"%b\0%d\0%b" % (member.name, member.size, member.head))
    if returning := len(keys) - len(set(keys)):
        log.warning(
            "In %s, %d keys come back after other keys, and start new samples. If a sample's "
            "files lie apart, pack the shard again with `tar --sort=name`.",
            path,
            returning,
        )
    key_text, key_bounds = pack_names(keys)
    field_text, field_bounds = pack_names([field.encode() for field in fields])
    return {
        "digest": np.frombuffer(digest.digest()[:16], np.uint8),
        "key_text": key_text,
        "key_bounds": key_bounds,
        "field_text": field_text,
        "field_bounds": field_bounds,
        "member_bounds": np.array([*first_members, len(offsets)], "<i8"),
        "offsets": np.array(offsets, "<i8"),
        "sizes": np.array(sizes, "<i8"),
        "fields": np.array(field_numbers, "<i4"),
    }


class ShardIndex:
    """Looks samples up in the table that `build_index` made."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.digest = table["digest"].tobytes()
        self.count = len(table["member_bounds"]) - 1
        text, bounds = table["field_text"], table["field_bounds"]
        self._fields = [unpack_name(text, bounds, n).decode() for n in range(len(bounds) - 1)]

    def key(self, row: int) -> str:
        name = unpack_name(self._table["key_text"], self._table["key_bounds"], row)
        return name.decode(errors="surrogateescape")

    def members(self, row: int) -> list[tuple[str, int, int]]:
        """The field, offset and size of each of a sample's files."""
        table = self._table
        start, stop = table["member_bounds"][row : row + 2].tolist()
        names = [self._fields[number] for number in table["fields"][start:stop].tolist()]
        offsets, sizes = table["offsets"][start:stop].tolist(), table["sizes"][start:stop].tolist()
        return list(zip(names, offsets, sizes, strict=True))
