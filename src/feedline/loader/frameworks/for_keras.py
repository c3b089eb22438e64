"""A loader as Keras's `fit`, `evaluate` and `predict` take it, on any of its backends.

None of Keras's public kinds of input will do. A generator serves one epoch. A `PyDataset` is asked
for batches by shuffled numbers, from a thread that runs ahead of the saved state. Neither that nor
a `tf.data.Dataset` can have a length and still end early, as a resumed epoch does.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.core.callers import frames_of
from feedline.core.errors import NoLengthError, UsageError
from feedline.core.padding import VALID
from feedline.loader.frameworks.jax_shapes import ShapeCheck
from feedline.loader.frameworks.model_parallel import keras_distribution
from feedline.loader.frameworks.target import imported
from feedline.loader.loader import Loader

_EXAMPLES = 4  # Batches whose shapes are compared, to find the axes that vary.


def for_keras(loader: Loader, *, x: Any = None, y: Any = None) -> Any:
    """Adapt a loader to Keras's `fit`, `evaluate` and `predict`.

    Each of Keras's epochs is the loader's next epoch.

    Args:
        loader: The loader, without `to` or `device`, since Keras places batches itself.
        x: The field that holds the inputs. A list, tuple or dict of names gives several. Batches
            that are `(inputs, targets)` need no names.
        y: The field or fields that hold the targets, in the same form.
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
        # What Keras is doing. It is noted, since TensorFlow runs the generator in another thread.
        self._call, self._model, self._began_to_build = "fit", None, False
        self._shapes: ShapeCheck | None = None

    @property
    def num_batches(self) -> int | None:
        _refuse_ignored_arguments(sys._getframe(1).f_locals)
        try:
            return len(self._loader)
        except NoLengthError:
            return None

    def on_epoch_begin(self) -> None:
        self._began_to_build = _is_building()
        for frame in frames_of("keras"):
            call, names = frame.f_code.co_name, frame.f_locals
            if call == "_enumerate_iterator":
                epochs = names["self"]
                # It takes a first epoch's length, if it had none, as the limit of all others.
                epochs._num_batches = self.num_batches
                # With JAX on an accelerator, it would take a batch that the model has not yet had.
                epochs._one_batch_ahead_iterator = iter
            if call in ("fit", "evaluate", "predict"):
                self._call, self._model = call, names["self"]
                break
        if self._is_one_of_several() and _has_filler(self._examples[0]):
            self._keeps_filler()  # TensorFlow would wrap its refusal in an error of its own.

    def generator(self) -> Iterator[tuple[Any, ...]]:
        if self._began_to_build or _is_building():
            yield from itertools.repeat(self._as_arguments(self._examples[0]))
        shapes = self._shape_check()
        for batch in self._loader:
            arguments = self._as_arguments(batch)
            if shapes:
                shapes.compare(arguments, self._loader._position)
            if not _has_filler(batch) or self._keeps_filler() or np.any(batch[VALID]):
                yield arguments
            elif self._is_one_of_several() and _backend() == "torch":
                # Its ranks meet at each step. With weights of one axis, no rows give a loss of NaN.
                yield (*arguments[:2], np.zeros((1, 1), np.float32))[: len(arguments)]

    def get_tf_dataset(self) -> Any:
        tf = imported("tensorflow", "Keras")

        def spec(*arrays: Any) -> Any:
            axes = map(set, zip(*(array.shape[1:] for array in arrays), strict=True))
            shape = [None, *(sizes.pop() if len(sizes) == 1 else None for sizes in axes)]
            return tf.TensorSpec(shape, tf.as_dtype(arrays[0].dtype))

        examples = [*self._examples, _longer(self._examples[0])]
        signature = tf.nest.map_structure(spec, *map(self._named, examples))
        # The workers prefetch. If TensorFlow did too, the state would run ahead of the model.
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        dataset = tf.data.Dataset.from_generator(self.generator, output_signature=signature)
        strategy = sys._getframe(1).f_locals.get("distribute_strategy")
        return _distributed(dataset.with_options(options), strategy)

    @functools.cached_property
    def _examples(self) -> list[Any]:
        if self.num_batches == 0:
            raise UsageError("This loader's epoch has no steps. Use a smaller batch, or more data.")
        examples = [self._loader.batch_at(0)]
        with contextlib.suppress(UsageError):  # The epoch is shorter.
            for step in range(1, _EXAMPLES):
                examples.append(self._loader.batch_at(step))
        return examples

    def _named(self, batch: Any) -> tuple[Any, ...]:
        each = imported("keras", "for_keras").tree.map_structure
        if self._x is None and isinstance(batch, tuple) and len(batch) <= 3:
            return tuple(each(np.asarray, batch))
        names = (self._x,) if self._y is None else (self._x, self._y)
        arguments: tuple[Any, ...] = each(functools.partial(_field, batch), _as_tuples(names))
        if _has_filler(batch) and self._y is not None and self._is_one_of_several():
            return (*arguments, np.asarray(batch[VALID], np.float32))
        return arguments

    def _as_arguments(self, batch: Any) -> tuple[Any, ...]:
        """Without the rows that are not valid, unless they only get a weight of 0."""
        arguments = self._named(batch)
        if not _has_filler(batch) or self._keeps_filler():
            return arguments
        each, valid = imported("keras", "for_keras").tree.map_structure, np.asarray(batch[VALID])
        return tuple(each(lambda array: array[valid], arguments))

    def _keeps_filler(self) -> bool:
        """A global array needs equal parts, and a step on no rows could ruin a model's statistics.

        All ranks come to the same answer, whichever has the filler.
        """
        is_global = self._is_one_of_several() and _joins_ranks()
        if not (is_global or (self._is_one_of_several() and self._call == "fit")):
            return False
        metrics = getattr(getattr(self._model, "_compile_metrics", None), "_user_metrics", None)
        if self._call != "fit" or self._y is None or metrics:
            is_weighted = self._call == "fit" and self._y is not None
            raise UsageError(
                f"On several ranks, Keras's {self._call} must take the rows that are not {VALID}, "
                f"and would count them in its {'metrics' if is_weighted else 'results'}. "
                + ("Compile those as weighted_metrics, or use " if is_weighted else "Use ")
                + "remainder='drop' and on_error='replace', or map the batches to (inputs, "
                "targets, weights) yourself."
            )
        return True

    def _is_one_of_several(self) -> bool:
        return self._loader._resolved_ranks().world_size > 1

    def _shape_check(self) -> ShapeCheck | None:
        if (
            not self._shapes
            and _backend() == "jax"
            and self._is_one_of_several()
            and _joins_ranks()
        ):
            devices = keras_distribution().device_mesh.backend_mesh.devices.flat
            self._shapes = ShapeCheck(self._loader._planned(), devices)
        return self._shapes


def _is_building() -> bool:
    """Keras begins a pass just to build the model from a batch, and gives no other sign of it."""
    return any(
        "symbolic_build" in (call := frame.f_code.co_name)
        or (call == "predict" and "outputs" not in frame.f_locals)
        for frame in frames_of("keras")
    )


def _backend() -> str:
    return str(imported("keras", "for_keras").backend.backend())


def _has_filler(batch: Any) -> bool:
    return isinstance(batch, Mapping) and VALID in batch


def _joins_ranks() -> bool:
    """Whether Keras makes one array of the batches of several processes."""
    keras, distribution = imported("keras", "for_keras"), keras_distribution()
    if distribution and _backend() == "jax":
        return bool(distribution.device_mesh.backend_mesh.is_multi_process)
    return isinstance(distribution, keras.distribution.ModelParallel)


def _distributed(dataset: Any, strategy: Any) -> Any:
    """Each batch, cut among this process's replicas.

    Left to the strategy, it would be read ahead, and cut as if it were all the workers' batch.
    """
    tf = imported("tensorflow", "Keras")
    if strategy is None or type(strategy).__name__ == "_DefaultDistributionStrategy":
        return dataset

    def pieces(context: Any) -> Any:
        count = context.num_replicas_in_sync // context.num_input_pipelines

        def cut(*batch: Any) -> Any:
            size = -(-tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0] // count)
            return tf.data.Dataset.range(count).map(
                lambda n: tf.nest.map_structure(lambda rows: rows[n * size :][:size], batch)
            )

        return dataset.flat_map(cut)

    options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=0)
    return strategy.distribute_datasets_from_function(pieces, options)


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
