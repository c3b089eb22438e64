"""CIFAR-10's batches, as rows of bytes or as pickles, and the archives that they come in."""

import io
import math
import pickle
import pickletools
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError
from feedline.formats import tar
from feedline.formats.refusals import is_the_machines, wrong_kind

BINARY_SUFFIX = ".bin"
_PIXELS = 3 * 32 * 32  # A red, a green and a blue plane.
_AGAIN = "Copy or download it again."


def batch_names(split: str) -> list[str]:
    """Those of the Python version. The binary one adds its suffix."""
    return [f"data_batch_{n}" for n in range(1, 6)] if split == "train" else ["test_batch"]


def read_batch(data: bytes, path: str) -> tuple[Array, Array]:
    """Images of shape (count, 32, 32, 3), and their labels."""
    planes, labels = (_rows if path.endswith(BINARY_SUFFIX) else _unpickled)(data, path)
    return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def read_archive(file: BinaryIO, split: str, path: str) -> list[tuple[Array, Array]]:
    """A split's batches in their order, which is not the archive's. `file` is a plain tar."""
    wanted, batches = batch_names(split), {}

    def base_name(name: bytes) -> str:
        return name.rpartition(b"/")[2].decode("latin-1")

    def is_wanted(name: bytes) -> bool:
        return base_name(name).removesuffix(BINARY_SUFFIX) in wanted

    for member in tar.files(file, path, lambda name: math.inf if is_wanted(name) else 0):
        if member.link is None and is_wanted(member.name):
            name = base_name(member.name)
            batches[name.removesuffix(BINARY_SUFFIX)] = read_batch(member.data, f"{path}/{name}")
    if missing := [name for name in wanted if name not in batches]:
        raise FeedlineError(f"{path} has no {missing[0]}, so is not all of CIFAR-10. {_AGAIN}")
    return [batches[name] for name in wanted]


def _rows(data: bytes, path: str) -> tuple[Array, Array]:
    if not data or len(data) % (1 + _PIXELS):
        fix = f"Its {len(data):,} bytes are not rows of {1 + _PIXELS:,}. {_AGAIN}"
        raise wrong_kind(path, "a binary batch of CIFAR-10", data[:512], fix)
    rows = np.frombuffer(data, np.uint8).reshape(-1, 1 + _PIXELS)
    return rows[:, 1:], rows[:, 0]


def _unpickled(data: bytes, path: str) -> tuple[Array, Array]:
    try:
        # The unpickler takes memory for any length, frame or place in its memo that it is told of.
        # This checks the first, and writes the others anew.
        checked = pickletools.optimize(data)
        fields = _Unpickler(io.BytesIO(checked), encoding="bytes").load()
        fields = {_text(name): value for name, value in fields.items()}
        planes, labels = _array(fields["data"]), _array(fields["labels"])
        if planes.dtype != np.uint8 or planes.shape != (len(labels), _PIXELS):
            raise ValueError(f"it has {len(labels)} labels for {planes.dtype} {planes.shape}")
    except Exception as error:  # Damage to a pickle can raise anything.
        if is_the_machines(error):
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        fix = f"It cannot be read: {cause}. {_AGAIN}"
        raise wrong_kind(path, "a Python batch of CIFAR-10", data[:512], fix) from None
    return planes, labels


class _Call:
    """Stands for each thing that a pickle calls, and only notes what it was given.

    NumPy's own constructors would not do: they can make objects out of any bytes.
    """

    state: Sequence[Any] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return lambda text, _: text.encode("latin-1")
        is_numpy = module.partition(".")[0] == "numpy"
        if is_numpy and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return lambda *arguments: _Call(*arguments)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which Feedline will not run")


def _array(value: Any) -> Array:
    if not isinstance(value, _Call):
        return np.fromiter(value, np.int64)
    if value.state:
        _, shape, kind, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    else:  # Protocol 5.
        data, kind, shape, order = value.arguments[:4]
    dtype = np.dtype(_text(kind.arguments[0])).newbyteorder(_text(kind.state[1]))
    array: Array = np.frombuffer(data, dtype)
    return array.reshape(shape, order="F" if order == "F" else "C")


def _text(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value
