"""global_size = batch_size x ranks x accumulate. Nothing is ever rounded."""

from typing import NamedTuple

from feedline.core.errors import UsageError, whole_number
from feedline.loader.ranks import detect_ranks

_DEFAULT_BATCH = 64


class Sizes(NamedTuple):
    """A step's size on each rank, on all of them, or both if that fixes the ranks."""

    each_rank: int | None
    all_ranks: int | None
    accumulate: int


def work_out(
    batch_size: int | None, global_size: int | None, accumulate: int | None, world_size: int | None
) -> Sizes:
    batch_size, global_size, accumulate, ranks = (
        None if value is None else whole_number(name, value, 1)
        for name, value in (
            ("batch_size", batch_size),
            ("global_size", global_size),
            ("accumulate", accumulate),
            ("world_size", world_size),
        )
    )
    if global_size is None:
        return Sizes(batch_size or _DEFAULT_BATCH, None, accumulate or 1)
    if batch_size is None:  # The loader divides a step among its ranks, or refuses to.
        accumulate = accumulate or 1
        factors = f"accumulate={accumulate}" + (f" x {ranks} ranks" if ranks else "")
        _refuse_inexact(global_size, accumulate * (ranks or 1), factors)
        return Sizes(None, global_size // accumulate, accumulate)
    if accumulate is not None:
        raise UsageError(
            f"Got batch_size={batch_size}, global_size={global_size} and accumulate={accumulate}, "
            "but global_size is batch_size x ranks x accumulate. Leave one of them out."
        )
    (_, ranks), origin = ((0, ranks), "world_size=") if ranks else detect_ranks()
    step = batch_size * ranks
    _refuse_inexact(global_size, step, f"batch_size={batch_size} x {ranks} ranks, from {origin}")
    return Sizes(batch_size, step, global_size // step)


def _refuse_inexact(global_size: int, unit: int, factors: str) -> None:
    if global_size % unit:
        below = global_size // unit * unit
        nearest = " or ".join(str(size) for size in (below, below + unit) if size)
        raise UsageError(
            f"global_size={global_size} is not a multiple of {unit}, which is {factors}. Pass "
            f"global_size={nearest}."
        )
