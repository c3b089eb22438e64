"""`Dataset`: the methods that users chain, and the checks that refuse a mistake at its line."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from fractions import Fraction
from numbers import Real
from typing import Any, Literal

from feedline.core.errors import NoClassesError, NoLengthError, UsageError, one_of, whole_number
from feedline.image.ops import Op
from feedline.pipeline import manifest
from feedline.pipeline.executor import run_here
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.planner import Plan
from feedline.pipeline.reorder import Reorder, Repeat, Shuffle, Skip, Split, Take
from feedline.pipeline.seeding import function_name
from feedline.pipeline.source import Source
from feedline.pipeline.transform import Batch, DecodeImage, Map, Transform

# What `len` has learnt, shared by every dataset that is built on one source.
_manifests: weakref.WeakKeyDictionary[Source, manifest.Manifest] = weakref.WeakKeyDictionary()


class Dataset:
    """An immutable description of data and what to do with it. A `Loader` runs it.

    Sources such as `feedline.webdataset` make one, and each method returns a new one.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def shuffle(self) -> "Dataset":
        """Visit all samples in an order drawn anew for each pass, from the loader's seed."""
        self._refuse_after_batch("shuffle", "would mix whole batches, not samples")
        if self._pipeline.endless:
            raise UsageError(
                "shuffle after an endless repeat has no end to shuffle up to. Write "
                ".shuffle().repeat(), which reshuffles each pass."
            )
        return self._reordered(Shuffle())

    def repeat(self, times: int | None = None) -> "Dataset":
        """Make `times` passes in an epoch, or passes without end, each with its own randomness."""
        times = None if times is None else whole_number("times", times, 1)
        return self if self._pipeline.endless else self._reordered(Repeat(times))

    def take(self, n: int) -> "Dataset":
        """Keep the first `n` samples, or after `batch` the first `n` steps."""
        return self._reordered(Take(whole_number("n", n, 0)))

    def skip(self, n: int) -> "Dataset":
        """Leave out the first `n` samples, or after `batch` the first `n` steps."""
        self._refuse_after_shuffle("skip")
        return self._reordered(Skip(whole_number("n", n, 0)))

    def split(self, fractions: Iterable[float], seed: int = 0) -> tuple["Dataset", ...]:
        """Divide the samples at random into disjoint datasets, the same in every epoch and run."""
        self._refuse_after_batch("split", "would divide batches, not samples")
        self._refuse_after_shuffle("split")
        if any(isinstance(stage, Repeat) for stage in self._pipeline.order):
            raise UsageError(
                "split after repeat would put copies of a sample in different parts. Split first."
            )
        shares, seed = _shares(fractions), whole_number("seed", seed)
        return tuple(self._reordered(Split(shares, piece, seed)) for piece in range(len(shares)))

    def map(
        self, fn: Callable[..., Any], *, seed_globals: bool = True, rng: bool = False
    ) -> "Dataset":
        """Replace each sample, or after `batch` each batch, by `fn(sample)`.

        `random`, `numpy.random` and torch's CPU generator are seeded before each call, unless
        `seed_globals` is false. With `rng`, the call is `fn(sample, numpy_generator)`.
        """
        return self._transformed(Map(fn, _label("map", fn), seed_globals, rng))

    def decode_image(
        self, field: str | int, *ops: Op, mode: Literal["rgb", "gray"] = "rgb", exif: bool = False
    ) -> "Dataset":
        """Turn a field into uint8 (height, width, channels), through ops of `feedline.image`."""
        self._refuse_after_batch("decode_image", "would get a batch, not an image")
        if not isinstance(field, str | int):
            raise UsageError(
                f"decode_image needs a field's name first, not {field!r}. Write "
                "decode_image('image', ...)."
            )
        for op in ops:
            if not isinstance(op, Op):
                raise UsageError(
                    f"{op!r} is not an image op. Pass ops such as fl.image.Resize(256), one by "
                    "one, and put other transforms in a map after decode_image."
                )
        one_of("mode", mode, ("rgb", "gray"))
        return self._transformed(DecodeImage(field, ops, mode == "gray", exif))

    def batch(
        self,
        size: int | None = None,
        *,
        global_size: int | None = None,
        remainder: Literal["keep", "drop", "pad"] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        multiple_of: int = 1,
    ) -> "Dataset":
        """Stack `size` samples on each rank, or `global_size` over all ranks, into a step.

        `remainder` says what becomes of the last, short step: "keep" it (the default, on one rank
        only), "drop" it, or "pad" it with real samples and add `__valid__` to every batch.
        `multiple_of` rounds the number of steps in the same way. `collate` replaces the stacking.
        """
        if self._pipeline.batch:
            raise UsageError("This dataset is batched already. Call batch once.")
        if (size is None) == (global_size is None):
            raise UsageError(
                f"batch got size={size} and global_size={global_size}. Give exactly one: size is "
                "for each rank, and global_size for all ranks together."
            )
        if remainder is not None:
            one_of("remainder", remainder, ("keep", "drop", "pad"))
        batch = Batch(
            size=None if size is None else whole_number("size", size, 1),
            global_size=None if size is not None else whole_number("global_size", global_size, 1),
            remainder=remainder,
            collate=None if collate is None else Map(collate, _label("collate", collate)),
            multiple_of=whole_number("multiple_of", multiple_of, 1),
        )
        return Dataset(replace(self._pipeline, batch=batch))

    @property
    def classes(self) -> list[str]:
        """The names of an `image_folder`'s classes, in the order of their labels."""
        if not self._pipeline.source.parts_are_classes:
            raise NoClassesError("Only a dataset from image_folder has classes.")
        parts = manifest.list_parts(functools.partial(run_here, self._pipeline))
        return [os.path.basename(part.path) for part in parts]

    def __len__(self) -> int:
        """Samples in an epoch, or after `batch` its steps on one rank. Scans in this process."""
        pipeline = self._pipeline
        refuse_endless_length(pipeline)
        if pipeline.source not in _manifests:
            _manifests[pipeline.source] = manifest.survey(functools.partial(run_here, pipeline))
        steps = Plan(pipeline, _manifests[pipeline.source]).steps
        assert steps is not None
        return steps

    def __bool__(self) -> bool:
        return True  # Otherwise `if dataset:` would call `len`, and scan.

    def _reordered(self, stage: Reorder) -> "Dataset":
        old = self._pipeline
        if old.batch:
            return Dataset(replace(old, step_order=(*old.step_order, stage)))
        return Dataset(replace(old, sample_order=(*old.sample_order, stage)))

    def _transformed(self, stage: Transform) -> "Dataset":
        old = self._pipeline
        if old.batch:
            return Dataset(replace(old, step_transforms=(*old.step_transforms, stage)))
        return Dataset(replace(old, sample_transforms=(*old.sample_transforms, stage)))

    def _refuse_after_batch(self, stage: str, harm: str) -> None:
        if self._pipeline.batch:
            raise UsageError(f"{stage} after batch {harm}. Call {stage} before batch.")

    def _refuse_after_shuffle(self, stage: str) -> None:
        if Shuffle() in self._pipeline.order:
            raise UsageError(
                f"{stage} after shuffle would choose other samples in each epoch, and so mix "
                f"training and held-out data. Call {stage} before shuffle; to resume a run, use "
                "the loader's load_state_dict."
            )


def refuse_endless_length(pipeline: Pipeline) -> None:
    if pipeline.endless:
        raise NoLengthError("An endless repeat() has no length. Add take(n), or use repeat(times).")


def _label(role: str, function: Any) -> str:
    if not callable(function):
        raise UsageError(f"{role} needs a function, not {function!r}. Pass it without calling it.")
    return f"the {role} function {function_name(function)}"


def _shares(fractions: Any) -> tuple[Fraction, ...]:
    given = list(fractions) if isinstance(fractions, Iterable) else []
    if not (
        all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in given)
        and math.isclose(sum(given), 1, abs_tol=1e-6)
    ):
        raise UsageError(
            f"fractions={fractions!r} is not allowed. Pass numbers that add up to 1, such as "
            "[0.9, 0.1]."
        )
    # 0.1 is meant as one tenth, and 1 - 0.9 as the same.
    return tuple(Fraction(float(share)).limit_denominator(10**9) for share in given)
