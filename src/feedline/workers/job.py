"""A pipeline packed for workers: the user's modules, the pickle, and the pickle's large arrays."""

import contextlib
import functools
import io
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.code import modules as user_code
from feedline.code.causes import redacted, summary
from feedline.code.digest import mapping
from feedline.code.live import live_checksum
from feedline.code.versions import versions
from feedline.core import limits, pictures
from feedline.core.buffers import POOLED_BYTES, Array, Bytes, anonymous_file, map_file
from feedline.core.errors import FeedlineError, WorkersError
from feedline.core.shortage import with_fix
from feedline.pipeline.pipeline import Pipeline
from feedline.workers.wire.channel import Channel, Frame, close_all
from feedline.workers.wire.messages import Load

_ALIGNMENT = 64


class Pickler(pictures.Pickler):
    """Also sends what cloudpickle would lose or refuse."""

    maps_files = False  # See `Source.maps_files`.

    @functools.cached_property
    def definitions(self) -> list[object]:
        """The functions and classes that it has met, wherever they lay."""
        return []

    def reducer_override(self, value: object) -> Any:
        if issubclass(type(value), FunctionType | type):
            self.definitions.append(value)
        # Cloudpickle would drop the file's name, and a worker's traceback would point nowhere.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # It pickles by its name, which a worker lacks if it is the script's.
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
            return _cached_anew, (value.__wrapped__, value.cache_parameters())
        if self.maps_files and isinstance(value, np.ndarray) and (place := _in_file(value)):
            return _mapped_anew, place
        # As an array, it is shared by a host's workers. Torch's pickle gives each a copy.
        if type(value) is getattr(torch := sys.modules.get("torch"), "Tensor", None):
            with contextlib.suppress(TypeError, RuntimeError):
                if torch and (parts := _shareable(value)):
                    return torch.from_numpy, parts
        return super().reducer_override(value)


def _in_file(array: Array) -> tuple[Any, ...]:
    whole = mapping(array)
    if whole is None or whole.mode == "c" or not (array.size and os.path.isfile(whole.filename)):
        return ()
    file = whole.filename, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    start = array.ctypes.data - whole.ctypes.data
    return (*file, (array.shape, array.dtype, start, array.strides))


def _mapped_anew(path: str, mode: Any, offset: int, size: int, view: tuple[Any, ...]) -> Array:
    shape, dtype, start, strides = view
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode, offset, size), start, strides)


def _shareable(tensor: Any) -> tuple[Any, ...]:
    is_plain = tensor.nbytes >= POOLED_BYTES and tensor.is_contiguous() and not vars(tensor)
    return (tensor.numpy(),) if is_plain else ()


def _cached_anew(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class Job:
    """A snapshot, so a worker started later runs what the first ones do. Local ones share it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._limits = limits.current()
        arrays: list[pickle.PickleBuffer] = []
        pickler = Pickler(file := io.BytesIO(), 5, arrays.append)
        pickler.maps_files = any(source.maps_files for source in pipeline.sources().values())
        try:
            pickler.dump(pipeline)
        except Exception as error:
            raise WorkersError(
                f"The pipeline cannot be sent to workers: {error}. Open files, locks and "
                "connections inside the function that uses them, or pass workers=0."
            ) from error
        self._pipeline, self._modules = pipeline, user_code.collect(pipeline, *pickler.definitions)
        self._checksum = self._current_checksum()
        modules = memoryview(pickle.dumps(self._modules))
        contents = [modules, file.getbuffer(), *(array.raw() for array in arrays)]
        self._sections, size = [], 0
        for content in contents:
            self._sections.append((size, size + len(content)))
            size += len(content) + -len(content) % _ALIGNMENT
        try:
            self._descriptor = anonymous_file(size)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._memory = map_file(self._descriptor, shared=True)
        except OSError as error:
            raise WorkersError(
                f"Cannot get {size:,} bytes of shared memory for the pipeline: {with_fix(error)}"
            ) from None
        for (start, stop), content in zip(self._sections, contents, strict=True):
            self._memory[start:stop] = np.frombuffer(content, np.uint8)

    def is_stale(self) -> bool:
        """Whether the trainer has since changed anything that was sent, as `set_epoch` does."""
        return self._current_checksum() != self._checksum

    def _current_checksum(self) -> bytes:
        return live_checksum((self._pipeline, user_code.current_settings(self._modules)))

    def send(self, channel: Channel, worker: int = 0) -> None:
        message = Load(versions(), self._limits, self._sections, worker)
        if channel.is_local:
            channel.send(message, descriptors=[self._descriptor])
        else:
            channel.send(message, [self._memory])


class Packed(NamedTuple):
    """A job as a worker process has it."""

    message: Load
    memory: Bytes

    @classmethod
    def received(cls, frame: Frame) -> Self:
        message, buffers, descriptors = frame
        if not isinstance(message, Load):
            raise ConnectionError(f"{type(message).__name__} came in place of a job")
        for name, ours in versions().items():
            if (theirs := message.versions.get(name)) != ours:
                raise FeedlineError(
                    f"it has {name} {ours} and the trainer has {theirs}, which could change the "
                    "bytes. Install the same version on both."
                )
        try:
            return cls(message, buffers[0] if buffers else map_file(descriptors[0], shared=False))
        except OSError as error:
            raise FeedlineError(f"it cannot map it: {with_fix(error)}") from None
        finally:
            close_all(descriptors)

    def send(self, channel: Channel) -> None:
        channel.send(self.message, [self.memory])

    def unpack(self) -> Pipeline:
        sections = (self.memory[start:stop].data for start, stop in self.message.sections)
        try:
            limits.adopt(self.message.limits)
            modules, pickled, *arrays = sections
            pipeline: Pipeline = user_code.load(
                pickle.loads(modules), lambda: pickle.loads(pickled, buffers=arrays)
            )
        except WorkersError as error:  # It has advice of its own.
            raise FeedlineError(f"{error}.") from None
        except Exception as error:
            raise FeedlineError(
                f"loading it raised {summary(error)}. Give the workers the packages and files "
                "that the pipeline uses."
            ) from redacted(error)
        return replace(pipeline, worker=self.message.worker)
