"""The saved state: a position, and a fingerprint of what gives that position its meaning."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.core.errors import FeedlineError
from feedline.pipeline.manifest import Manifest
from feedline.pipeline.pipeline import Pipeline

FORMAT_VERSION = 1
MAX_EPOCH = 2**32 - 1

_SAME_STAGES = "Use the same shuffle, repeat, take, skip and split."
_FIXES = {
    "seed": "Pass the same seed.",
    "length": "Use the same data; it may have moved.",
    "data": "Use the same files in the same order; they may have moved.",
    "order": _SAME_STAGES,
    "steps": f"{_SAME_STAGES} After batch they count steps, so keep batch's global_size too.",
}


class Position(NamedTuple):
    epoch: int
    samples: int  # Taken in this epoch by all ranks together.


def fingerprint(
    pipeline: Pipeline, manifest: Manifest, seed: int, global_size: int
) -> dict[str, Any]:
    # How samples are cut into batches has no effect on their order, unless steps are reordered.
    steps = ""
    if (batch := pipeline.batch) and pipeline.step_order:
        remainder = batch.remainder or "keep"
        cut = f"batch(global_size={global_size}, {remainder}, multiple_of={batch.multiple_of})"
        steps = ".".join([cut, *map(str, pipeline.step_order)])
    return {
        "seed": seed,
        "length": manifest.length,
        "data": manifest.digest,
        "order": ".".join(map(str, pipeline.sample_order)),
        "steps": steps,
    }


def save(position: Position, ours: dict[str, Any]) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, **position._asdict(), "fingerprint": ours}


def restore(state: Any, ours: dict[str, Any]) -> Position:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FeedlineError(
            f"This state has format version {version}, and this Feedline reads up to "
            f"{FORMAT_VERSION}. Upgrade Feedline."
        )
    match state:
        case {"version": 1, "epoch": int(epoch), "samples": int(samples), "fingerprint": {**old}}:
            _compare(old, ours)
            if 0 <= epoch <= MAX_EPOCH and 0 <= samples < 2**63:
                return Position(epoch, samples)
    raise FeedlineError(
        f"This is not a loader's state: {state!r:.200}. Pass what state_dict() returned, unchanged."
    )


def _compare(theirs: Mapping[Any, Any], ours: dict[str, Any]) -> None:
    differences = [
        f"Its {name} is {theirs.get(name)!r}, and this loader's is {value!r}. {_FIXES[name]}"
        for name, value in ours.items()
        if theirs.get(name) != value
    ]
    if differences:
        raise FeedlineError(" ".join(["This state was saved by another loader.", *differences]))
