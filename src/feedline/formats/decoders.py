"""How a WebDataset field is decoded, by its extension."""

import functools
import gzip
import io
import json
from collections.abc import Callable
from typing import Any

import msgspec

from feedline.core.errors import SampleError
from feedline.core.limits import NESTING, RECORD
from feedline.core.nested import each_row
from feedline.formats import npy, tenbin
from feedline.formats.nesting import refuse_deep, too_deep
from feedline.formats.refusals import PastLimitError, is_the_machines

_PIECE = 1 << 16


def _gunzipped(data: bytes) -> bytes:
    packed, whole, limit = gzip.GzipFile(fileobj=io.BytesIO(data)), io.BytesIO(), RECORD.value
    while whole.write(packed.read(_PIECE)):
        if whole.tell() > limit:
            raise PastLimitError(f"unpacks to {RECORD.refusal()}")
    return whole.getvalue()


def _load_text(data: bytes) -> str:
    return data.decode().removeprefix("\ufeff")


def _load_cbor(data: bytes) -> Any:
    import cbor2

    try:
        return cbor2.loads(data)
    except cbor2.CBORDecodeError as error:  # It has a limit of its own, and no class for that.
        raise too_deep() if "nesting depth" in str(error) else error from None


_NESTED: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(["mp", "msg"], msgspec.msgpack.decode),
    "cbor": _load_cbor,
}
# Pickles are left as bytes, since loading one can run code.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], lambda data: int(_load_text(data))),
    **dict.fromkeys(["txt", "text", "transcript"], _load_text),
    **dict.fromkeys(["npy", "npz"], npy.load),
    **dict.fromkeys(["ten", "tb"], lambda data: tenbin.decode(data)[0]),
    **_NESTED,
}


def stays_bytes(field: str) -> bool:
    extension = field.rpartition(".")[2]
    return extension != "gz" and extension not in _DECODERS


def decode_column(field: str, values: list[bytes]) -> list[Any]:
    """Decode by the last extension. Images, audio and unknown types stay bytes."""
    if stays_bytes(field):
        return values.copy()
    extensions, packings = ["", *field.split(".")], 0
    while (extension := extensions.pop()) == "gz":
        packings += 1
    deepest = NESTING.value if extension in _NESTED else None
    decode = _DECODERS.get(extension, bytes)
    named = f"the field {field!r}", "its extension"
    return each_row(functools.partial(_decoded, named, packings, decode, deepest), values)


def decode_json(text: str | bytes) -> Any:
    """A value that its type says is JSON."""
    data = text.encode() if isinstance(text, str) else text
    return _decoded(("the JSON", "its type"), 0, json.loads, NESTING.value, data)


def _decoded(
    named: tuple[str, str],
    packings: int,
    decode: Callable[[bytes], Any],
    deepest: int | None,
    stored: bytes,
) -> Any:
    data, (subject, authority) = stored, named
    try:
        for _ in range(packings):
            data = _gunzipped(data)
        value = decode(data)
        if deepest:
            refuse_deep([value], deepest, len(data))
        return value
    except RecursionError:
        raise SampleError(f"{subject} {too_deep()}") from None
    except PastLimitError as error:
        raise SampleError(f"{subject} {error}") from None
    except Exception as error:  # Each decoder has errors of its own.
        if is_the_machines(error):
            raise
        raise SampleError(
            f"{subject}, which starts with {stored[:20]!r}, is not what {authority} says "
            f"({error!s:.200}). Fix it, or leave it out with fields=."
        ) from None
