"""What Feedline must know of the `IterableDataset` of Hugging Face's datasets."""

import sys
from collections.abc import Iterator
from typing import Any

from feedline.core.errors import UsageError

# The steps that give the same samples shard by shard as they do at once. Any other, such as `take`,
# `repeat` or an interleaving, chooses other samples in a shard, or never gets to the next.
_SHARDABLE = {
    f"{name}Iterable"
    for name in (
        *("Examples", "ArrowExamples", "RebatchedArrowExamples", "FormattedExamples"),
        *("MappedExamples", "FilteredExamples", "SelectColumns", "BufferShuffledExamples"),
        *("InterleavedShardsExamples", "VerticallyConcatenatedMultiSourcesExamples"),
    )
}
_OPTIONS_OF_THE_WHOLE = ("with_indices", "drop_last_batch")
_HOLDING_OUT = {"TakeExamplesIterable", "SkipExamplesIterable"}


def is_dataset(value: Any) -> bool:
    # By `type`, since a proxy among the user's values would run code of its own.
    return issubclass(type(value), getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def shard_count(dataset: Any) -> int | None:
    """None if it must be read as a whole."""
    if dataset._distributed or dataset._starting_state_dict:
        return None
    for step in _steps(dataset._ex_iterable):
        has_option = any(getattr(step, option, False) for option in _OPTIONS_OF_THE_WHOLE)
        if has_option or type(step).__name__ not in _SHARDABLE:
            return None
    return int(dataset.num_shards) if dataset.num_shards > 1 else None


def shard(dataset: Any, count: int, number: int) -> Any:
    part = dataset.shard(count, number)
    part.set_epoch(dataset.epoch)
    return part


def holds_out(dataset: Any) -> bool:
    """Whether another epoch could move samples between its `take` and another's `skip`."""
    return any(type(step).__name__ in _HOLDING_OUT for step in _steps(dataset._ex_iterable))


def refuse_ranks(dataset: Any) -> None:
    if dataset._distributed and dataset._distributed.world_size > 1:
        raise UsageError(
            "The dataset given to iterable is one rank's share from split_dataset_by_node, and "
            "the loader would divide that again. Leave split_dataset_by_node out."
        )
    for step in _steps(dataset._ex_iterable):
        bits = getattr(getattr(step, "generator", None), "bit_generator", None)
        # Without a seed, NumPy takes 128 bits from the system.
        if isinstance(seed := bits and bits.seed_seq and bits.seed_seq.entropy, int) and seed >> 64:
            raise UsageError(
                "The dataset given to iterable is shuffled or interleaved without a seed, so each "
                "rank has another order, and their shares would overlap. Pass it the same seed= "
                "on every rank."
            )


def _steps(step: Any) -> Iterator[Any]:
    yield step
    inner = [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    for each in getattr(step, "ex_iterables", inner):
        yield from _steps(each)
