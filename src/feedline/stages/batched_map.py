"""`map(batched=True)`: one call of the user's function for a whole block of samples.

Blocks differ with the batch size, the ranks and the workers' pace. So the bytes are the same only
if a sample's result does not depend on the others, which is checked as far as it can be.
"""

from collections.abc import Mapping
from typing import Any

from feedline.core import nested
from feedline.core.checksum import contents_of
from feedline.core.errors import BatchError, SampleError
from feedline.stages.map import Map

_FIRST_CHECKS = 4  # Samples of a process's first block that are also run alone. Later, one is.


class BatchedMap(Map):
    """Calls the user's function with a dict of lists."""

    key_name = "BatchedMap"

    def _results(self, samples: list[Any], keys: list[int], each: int = 1) -> list[Any]:
        if len(set(nested.each_row(self._field_names, samples))) != 1 or len(samples) == 1:
            return nested.each_row(self._alone, samples, keys)
        # Padding changes the shortest sample, and a running count or sum the last.
        rows = sorted(range(len(samples)), key=lambda row: (_size(samples[row]), -row))
        checked = rows[:1] if self.generators.are_known else {0, *rows[:_FIRST_CHECKS]}
        lists = nested.by_field(samples)
        spares = nested.detached(lists, own=())  # It may work in place.
        try:
            results = self._together(lists, len(samples), keys[0])
        except SampleError as error:
            # This raises, with the sample's row.
            nested.each_row(self._alone, nested.rows(spares, len(keys)), keys)
            raise self._dependence(f"Only on a group, {error}") from error.__cause__
        for row in checked:
            try:
                alone = self._alone({name: own[row] for name, own in spares.items()}, keys[row])
            except SampleError as error:
                raise self._dependence(f"Only on a sample alone, {error}") from error.__cause__
            if contents_of(alone) != contents_of(results[row]):
                raise self._dependence(f"{self.label} gave one sample another result alone.")
        return results

    def _alone(self, sample: Any, key: int) -> Any:
        return self._together(nested.by_field([sample]), 1, key)[0]

    def _together(self, lists: dict[Any, Any], count: int, key: int) -> list[Any]:
        # The lists' items are copied too, since `batch["a"].copy()` puts one array in two fields.
        (made,) = super()._results([lists], [key], count)
        if not isinstance(made, Mapping):
            raise BatchError(
                f"{self.label} returned a value {nested.describe(made)}. With batched=True, "
                "return a dict of lists."
            )
        for name, values in made.items():
            is_column = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
            if not is_column or len(values) != count:
                found = f"{len(values)} values" if is_column else f"a {type(values).__name__}"
                raise BatchError(
                    f"{self.label} got {count} samples, and returned {found} for {name!r}. "
                    "Return a list with one value for each. To add or drop samples, use flat_map."
                )
        return nested.rows({name: list(values) for name, values in made.items()}, count)

    def _run(self, sample: Any, *extra: Any) -> Any:
        # A first call may draw only to set itself up, as when it builds a model.
        spares = [] if self.generators.are_known else [nested.detached(sample, own=())]
        for lists in (sample, *spares):
            before = self.generators.fingerprint()
            result = super()._run(lists)
            if self.generators.fingerprint() == before:
                return result
        raise BatchError(
            f"{self.label} draws random numbers, so with batched=True a sample's result would "
            "depend on the others. Draw in a map without batched, or in one after batch."
        )

    def _field_names(self, sample: Any) -> tuple[Any, ...]:
        if not isinstance(sample, Mapping):
            raise BatchError(
                f"{self.label} has batched=True, but a sample is {nested.describe(sample)}. Map "
                "the samples to dicts first."
            )
        return tuple(sample)

    def _dependence(self, finding: str) -> BatchError:
        return BatchError(
            f"{finding}\nWith batched=True, a sample's result must not depend on the others in its "
            "group, as it does with a tokenizer's padding=True, or in the last bits of a matrix "
            "product. Pad with batch(pad=), or put the function after batch."
        )


def _size(sample: Mapping[Any, Any]) -> int:
    return sum(
        len(value) if isinstance(value, str | bytes | list) else getattr(value, "nbytes", 0)
        for value in sample.values()
    )
