"""Batches of any objects, as the plain values that a worker's answer may hold.

For a trainer that trusts its workers, a batch is a pickle. For any other it is a tree of data, from
which only the types named here are made: rebuilding it imports nothing, and calls nothing that
the worker chose. In both, large arrays stay outside, so that they travel without another copy.
"""

import builtins
import collections
import enum
import functools
import io
import pathlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cloudpickle import cloudpickle
from torch._utils import ExceptionWrapper

from feedline.code.causes import without_signatures
from feedline.core import pictures
from feedline.core.buffers import POOLED_BYTES, Array
from feedline.core.errors import FeedlineError, UsageError, WorkersError
from feedline.core.nested import NUMERIC_KINDS, SIMPLE, deeper
from feedline.dataloader import tensors

Packed = tuple[str, Any]

# Those that are made from one plain value, and the way to that value.
_CONVERTED: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys([tuple, set, frozenset, torch.Size], list),
    **dict.fromkeys([type(pathlib.Path()), np.str_], str),
    collections.OrderedDict: dict,
    complex: repr,
}
_BY_NAME = {kind.__name__: kind for kind in _CONVERTED}
_MAPPINGS = {
    ("transformers.tokenization_utils_base", "BatchEncoding"),
    ("transformers.feature_extraction_utils", "BatchFeature"),
    ("transformers.image_processing_base", "BatchFeature"),
}


def sent_classes() -> dict[type, str]:
    """On a worker that has just loaded its job: the script's classes, with cloudpickle's names.

    Sent back by value, they would replace the methods of the trainer's own with copies.
    """
    return dict(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)


def sent_class(name: str) -> type:
    kind: type = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[name]
    return kind


class Packer:
    """The worker's end."""

    def __init__(self, memory: tensors.Memory, sent: dict[type, str], is_trusted: bool) -> None:
        self._memory, self._sent, self._is_trusted = memory, sent, is_trusted

    def batch(self, batch: Any) -> Packed:
        try:
            return self._pickled(batch) if self._is_trusted else ("tree", self._tree(batch, 0))
        except FeedlineError as error:
            return "refused", str(error)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return "refused", (
                f"A batch cannot be sent from its worker: {error}. Leave files, locks and "
                "generators out of it, or pass num_workers=0."
            )
        finally:
            self._memory.end_batch()

    def error(self, error: Exception, where: str) -> Packed:
        """The one that is being handled. The trainer raises it as torch would."""
        text = without_signatures(ExceptionWrapper(where=where).exc_msg)
        if self._is_trusted:
            return "error", (self._pickled(type(error)), where, text)
        name = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return "error", (name, where, text)

    def _pickled(self, value: Any) -> Packed:
        large: list[Array] = []

        def is_inside(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := buffer.raw().nbytes < POOLED_BYTES):
                large.append(self._memory.own(np.frombuffer(buffer.raw(), np.uint8)))
            return is_small

        pickler = _Pickler(file := io.BytesIO(), 5, is_inside)
        pickler.sent = self._sent
        pickler.dump(value)
        return "pickle", (file.getvalue(), large)

    def _tree(self, value: Any, depth: int) -> Any:
        """Lists, arrays and simple values are themselves. A tuple starts with a tag."""
        kind = type(value)
        if kind in SIMPLE:
            return value
        if (kind is np.ndarray or kind is np.memmap) and value.dtype.kind in NUMERIC_KINDS:
            return self._memory.own(value)
        if isinstance(value, np.generic) and value.dtype.kind in NUMERIC_KINDS:
            return value
        part = functools.partial(self._tree, depth=deeper(depth))
        if kind is list:
            return (
                value.copy() if set(map(type, value)) <= {int, float, str} else [*map(part, value)]
            )
        if kind is dict:
            return "dict", part([*value]), part([*value.values()])
        if kind in _CONVERTED:
            return "converted", kind.__name__, part(_CONVERTED[kind](value))
        if kind is torch.Tensor and tensors.is_plain(value) and not vars(value):
            array, *rest = tensors.taken_apart(value)
            return "tensor", self._memory.own(array), *rest
        name = self._sent.get(kind, ""), kind.__module__, kind.__qualname__
        if _is_tv_tensor(kind):
            return "object", name, part([value.as_subclass(torch.Tensor), vars(value)])
        if _is_named_tuple(kind):
            return "object", name, part([*value])
        if isinstance(value, enum.Enum) and value.name in kind.__members__:
            return "object", name, value.name
        if name[1:] in _MAPPINGS:
            return "object", name, part(value.data)
        raise UsageError(
            f"A batch holds a {kind.__module__}.{kind.__qualname__}, which a service can send only "
            "as a pickle, and a pickle can run any code in the trainer. Return tensors, arrays, "
            "numbers and strings in dicts, lists and tuples; or if you trust the service's "
            "machines, pass trust_service=True."
        )


class _Pickler(pictures.Pickler):
    sent: dict[type, str]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor) and tensors.is_plain(value):
            if kind is torch.Tensor and not vars(value):
                return tensors.put_together, tensors.taken_apart(value)
            return tensors.of_class, (value.as_subclass(torch.Tensor), kind, vars(value))
        if kind is np.ndarray and not value.flags.writeable:
            return value.copy().__reduce_ex__(5)
        if isinstance(value, type) and value in self.sent:
            return sent_class, (self.sent[value],)
        return super().reducer_override(value)


def unpacked(packed: Packed, is_trusted: bool) -> Any:
    """The trainer's end. It raises the error that has come in a batch's place."""
    match packed:
        case "pickle", (data, large) if is_trusted:
            return pickle.loads(data, buffers=large)
        case "tree", tree:
            try:
                return _rebuilt(tree)
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                raise WorkersError(
                    f"A worker has sent a batch that makes no sense: {error!r}."
                ) from None
        case "refused", text:
            raise UsageError(text)
        case "error", (kind, where, text):
            kind = vars(builtins).get(kind) if type(kind) is str else unpacked(kind, is_trusted)
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                kind = RuntimeError
            wrapper = ExceptionWrapper((kind, kind.__new__(kind), None), where)
            wrapper.exc_msg = text
            wrapper.reraise()
    raise WorkersError("A worker has sent something other than data, which is not unpickled.")


def _rebuilt(node: Any) -> Any:
    if type(node) is list:
        return node if set(map(type, node)) <= SIMPLE else [*map(_rebuilt, node)]
    if not isinstance(node, tuple):
        return node
    match node:
        case "tensor", np.ndarray() as array, dtype, order:
            return tensors.put_together(array, dtype, order)
        case "dict", keys, values:
            return dict(zip(_rebuilt(keys), _rebuilt(values), strict=True))
        case "converted", name, value:
            return _BY_NAME[name](_rebuilt(value))
        case "object", name, parts:
            return _object(name, _rebuilt(parts))
    raise ValueError("a value is of no known kind")


def _object(name: tuple[str, str, str], parts: Any) -> Any:
    sent, module, qualified = name
    kind: Any = sent_class(sent) if sent else sys.modules.get(module)
    for step in () if sent else str.split(qualified, "."):
        kind = getattr(kind, "__dict__", {}).get(step)  # `getattr` could import a lazy module.
    if not isinstance(kind, type):
        raise LookupError(f"the trainer has not imported the class {module}.{qualified}")
    if _is_tv_tensor(kind):
        return tensors.of_class(parts[0], kind, parts[1])
    if _is_named_tuple(kind):
        return tuple.__new__(kind, parts)
    if issubclass(kind, enum.Enum):
        return kind.__members__[parts]
    if (module, qualified) in _MAPPINGS and not sent:
        return kind(dict(parts))  # type: ignore[call-arg]
    raise TypeError(f"{module}.{qualified} is not a class of data")


def _is_tv_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torchvision.tv_tensors"), "TVTensor", ()))


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")
