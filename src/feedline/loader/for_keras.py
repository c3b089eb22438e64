"""A loader as Keras's `fit`, `evaluate` and `predict` take it, on any of its backends.

None of Keras's public kinds of input will do. A generator serves one epoch. A `PyDataset` is asked
for batches by shuffled numbers, from a thread that runs ahead of the saved state. Neither that nor
a `tf.data.Dataset` can have a length and still end early, as a resumed epoch does.
"""

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.core.errors import NoLengthError, UsageError
from feedline.loader.loader import Loader
from feedline.loader.target import imported
from feedline.pipeline.batching import VALID

_EXAMPLES = 4  # Batches whose shapes are compared, to find the axes that vary.


def for_keras(loader: Loader, *, x: Any = None, y: Any = None) -> Any:
    """What to pass to Keras. Each of its epochs is the loader's next.

    Batches must be `(inputs, targets)`, or dicts in which `x` and `y` name those. A list, tuple or
    dict of names gives several.
    """
    if not isinstance(loader, Loader):
        raise UsageError(
            f"for_keras needs a Loader, not {type(loader).__name__}. Pass fl.Loader(data)."
        )
    imported("keras", "for_keras")
    from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

    class Adapter(_Epochs, GeneratorDataAdapter):  # type: ignore[misc]
        pass

    return Adapter(loader, x, y)


class _Epochs:
    def __init__(self, loader: Loader, x: Any, y: Any) -> None:
        self._loader, self._x, self._y = loader, x, y
        self._began_to_build = False

    @property
    def num_batches(self) -> int | None:
        _refuse_ignored_arguments(sys._getframe(1).f_locals)
        try:
            return len(self._loader)
        except NoLengthError:
            return None

    def on_epoch_begin(self) -> None:
        self._began_to_build = _is_building()  # TensorFlow runs the generator in another thread.

    def generator(self) -> Iterator[tuple[Any, ...]]:
        is_building = self._began_to_build or _is_building()
        for batch in itertools.repeat(self._examples[0]) if is_building else self._loader:
            yield self._as_arguments(batch)

    def get_tf_dataset(self) -> Any:
        tf = imported("tensorflow", "Keras")

        def spec(*arrays: Any) -> Any:
            axes = map(set, zip(*(array.shape[1:] for array in arrays), strict=True))
            shape = [None, *(sizes.pop() if len(sizes) == 1 else None for sizes in axes)]
            return tf.TensorSpec(shape, tf.as_dtype(arrays[0].dtype))

        examples = [*self._examples, _longer(self._examples[0])]
        signature = tf.nest.map_structure(spec, *map(self._as_arguments, examples))
        # The workers prefetch. If TensorFlow did too, the state would run ahead of the model.
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = tf.data.Dataset.from_generator(self.generator, output_signature=signature)
        return dataset.with_options(options)

    @functools.cached_property
    def _examples(self) -> list[Any]:
        if self.num_batches == 0:
            raise UsageError("This loader's epoch has no steps. Use a smaller batch, or more data.")
        examples = [self._loader.batch_at(0)]
        with contextlib.suppress(UsageError):  # The epoch is shorter.
            for step in range(1, _EXAMPLES):
                examples.append(self._loader.batch_at(step))
        return examples

    def _as_arguments(self, batch: Any) -> tuple[Any, ...]:
        each = imported("keras", "for_keras").tree.map_structure
        if self._x is None and isinstance(batch, tuple) and len(batch) <= 3:
            return tuple(each(np.asarray, batch))
        names = (self._x,) if self._y is None else (self._x, self._y)
        arguments: tuple[Any, ...] = each(functools.partial(_field, batch), _as_tuples(names))
        if not (isinstance(batch, Mapping) and VALID in batch):
            return arguments
        valid = np.asarray(batch[VALID])
        if self._loader._resolved_ranks().world_size == 1:
            return tuple(each(lambda array: array[valid], arguments))
        # Ranks must keep equal shapes.
        return arguments if self._y is None else (*arguments, valid.astype(np.float32))


def _is_building() -> bool:
    """Keras begins a pass just to build the model from a batch, and gives no other sign of it.

    Should that name change, the loader warns that an epoch starts again.
    """
    return any("symbolic_build" in call.name for call in traceback.extract_stack())


def _refuse_ignored_arguments(callers: Mapping[str, Any]) -> None:
    """Keras drops these in silence for an adapter, and asks for its length while it has them."""
    is_keras = "steps_per_execution" in callers
    for name in ("y", "sample_weight", "class_weight"):
        if is_keras and callers.get(name) is not None:
            raise UsageError(
                f"Keras would ignore {name}=, since its data comes from for_keras. Map the samples "
                "to (inputs, targets) or to (inputs, targets, weights)."
            )


def _field(batch: Any, name: Any) -> Any:
    fields = dict(enumerate(batch)) if isinstance(batch, tuple) else batch
    if not isinstance(fields, Mapping):
        raise UsageError(
            f"Keras needs tuples or dicts, but a batch is of type {type(batch).__name__}. Map the "
            "samples to (inputs, targets)."
        )
    if name not in fields:
        raise UsageError(
            f"A batch has the fields {list(fields)}, and for_keras was given {name!r}. Name the "
            "inputs with x= and the targets with y=."
        )
    return np.asarray(fields[name])


def _as_tuples(names: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(tuple(name) if isinstance(name, list) else name for name in names)  # For tf.data.


def _longer(batch: Any) -> Any:
    """Fields that `pad` extends vary in length, though the first few batches may not show it."""
    if not isinstance(batch, Mapping):
        return batch
    return {
        name: np.concatenate([value, value], axis=1)
        if f"{name}_length" in batch and np.ndim(value) > 1
        else value
        for name, value in batch.items()
    }
