"""Where samples come from. For `records_at`, a stream's samples carry that in a field."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline.stages.bad_samples import StandIn
from feedline.stages.stage import Route

FIELD = "__origins__"


@dataclass(frozen=True)
class Origins:
    """For each record in a sample: its source, its file, and its index there."""

    records: tuple[tuple[Route, str, int], ...]


def tagged(sample: Any, origins: Origins) -> Any:
    return {**sample, FIELD: origins} if isinstance(sample, Mapping) else _Tagged(sample, origins)


def origins_of(sample: Any) -> Origins | None:
    if type(sample) is StandIn:
        return origins_of(sample.sample)
    return sample.origins if type(sample) is _Tagged else sample.get(FIELD)


class _Tagged(tuple[Any, ...]):
    """A tuple keeps its fields. Any other sample becomes the only field of one."""

    origins: Origins

    def __new__(cls, sample: Any, origins: Origins) -> "_Tagged":
        tagged = super().__new__(cls, sample if isinstance(sample, tuple) else (sample,))
        tagged.origins = origins
        return tagged
