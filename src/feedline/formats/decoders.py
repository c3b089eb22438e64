"""How a WebDataset field is decoded, by its extension."""

import gzip
import io
import json
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from feedline.formats import tenbin


def _load_arrays(data: bytes) -> Any:
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


def _load_cbor(data: bytes) -> Any:
    import cbor2

    return cbor2.loads(data)


# Pickles are left as bytes, since loading one can run code.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], lambda d: int(d.decode("utf-8-sig"))),
    **dict.fromkeys(["txt", "text", "transcript"], lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(["json", "jsn"], json.loads),
    **dict.fromkeys(["npy", "npz"], _load_arrays),
    **dict.fromkeys(["ten", "tb"], lambda data: tenbin.decode(data)[0]),
    **dict.fromkeys(["mp", "msg"], msgspec.msgpack.decode),
    "cbor": _load_cbor,
}


def stays_bytes(field: str) -> bool:
    extension = field.rpartition(".")[2]
    return extension != "gz" and extension not in _DECODERS


def decode_field(field: str, data: bytes) -> Any:
    """Decode by the last extension. Images, audio and unknown types stay bytes."""
    rest, _, extension = field.rpartition(".")
    if extension == "gz":
        return decode_field(rest, gzip.decompress(data))
    return _DECODERS[extension](data) if extension in _DECODERS else data
