"""A DataLoader's place. Samplers have no state to ask for, so a loop is replayed from its start.

That needs the generators as they were then, and a checksum tells whether the replay is true.
"""

import base64
import json
import random
from collections.abc import Container, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils import data

from feedline.code.generators import global_generators, held_by, is_generator
from feedline.core.errors import FeedlineError, UsageError

VERSION = 1
# This name is torchdata's. accelerate takes from it the batches that it has read ahead.
_TAKEN = "_num_yielded"

_TORCHS_OWN = (
    *(data.BatchSampler, data.DistributedSampler, data.RandomSampler, data.SequentialSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, list, tuple, range),
)


class Snapshot(msgspec.Struct):
    """All that is known to decide what a sampler does next."""

    generators: list[str]
    epochs: list[int]


class Place(msgspec.Struct):
    """How far one rank has got in a loop."""

    rank: int
    shape: str  # What must be the same for the loop to go on.
    initial_seed: int  # Ranks that have the same draw the same numbers.
    is_over: bool = True
    seed: int | None = None  # Torch's base seed.
    history: int = 0  # The loops before this one that had the same persistent workers.
    taken: int = 0
    drawn: int = 0  # How many of a sampler's draws a replay must make.
    # By how many draws, or batches of an iterable, each covers. A framework may have read ahead.
    checksums: dict[int, int] = {}
    starts: list[Snapshot] = []  # Before `iter` of the sampler, and before its first draw.
    now: Snapshot | None = None

    def note(self, count: int, checksum: int, kept: int = 1) -> None:
        self.checksums[count] = checksum
        self.checksums.pop(count - kept, None)

    def is_like(self, other: "Place") -> bool:
        """Whether the other's generators may be given this one's states."""
        return self.rank == other.rank or self.initial_seed == other.initial_seed


# The state that each generator was given since the latest load, and from which place. Loaders share
# the global generators, so this is the process's too.
_restored: dict[Any, tuple[str, Place]] = {}


class Causes:
    """The generators and the counts of epochs that a loader's order may rest on."""

    def __init__(self, loader: Any, runs_here: bool) -> None:
        self.main = loader.generator or torch.default_generator
        dataset = loader.dataset
        if isinstance(dataset, data.IterableDataset):
            self._owners = list(_chain(dataset, "dataset"))
            found = [] if loader.num_workers else global_generators()
            own = _generators_of(dataset, None) if runs_here else []
        else:
            self._owners = list(_chain(loader._index_sampler, "batch_sampler", "sampler"))
            is_known = all(type(each) in _TORCHS_OWN for each in self._owners)
            found = [torch.default_generator] if is_known else global_generators()
            own = _generators_of(loader._index_sampler, dataset)
            # Then its first draw decides all the others, so it does not matter when those are made.
            self.draws_at_once = is_known and not own
        self._shared = list(dict.fromkeys([self.main, *found]))
        self._generators = list(dict.fromkeys([*self._shared, *own]))
        self._owners = [each for each in self._owners if type(_epoch(each)) is int]

    def snapshot(self) -> Snapshot:
        return Snapshot([*map(_state, self._generators)], [*map(_epoch, self._owners)])

    def set_generators(self, snapshot: Snapshot, left: Container[Any] = ()) -> None:
        """All but those in `left`."""
        if len(snapshot.generators) != len(self._generators):
            raise other_loader_error("its sampler or dataset holds other random generators")
        for generator, state in zip(self._generators, snapshot.generators, strict=True):
            try:
                if generator not in left:
                    _set_state(generator, state)
            except (TypeError, ValueError, LookupError, RuntimeError):
                raise other_loader_error("its random generators are of other kinds") from None

    def go_on_from(self, saved: Place) -> None:
        """Put the generators as they were at the save.

        If another loader of the same checkpoint has done that, the program has run on since, and
        the next loop of this one must not rewind it. Within a loop, the replay has moved the
        sampler's own generators to their places.
        """
        assert saved.now
        states = dict(zip(self._generators, saved.now.generators, strict=False))
        if saved.is_over:
            left = {
                generator
                for generator, (state, by) in _restored.items()
                if by is not saved and states.get(generator) == state
            }
        else:
            left = states.keys() - self._shared
        self.set_generators(saved.now, left)
        _restored.update({each: (states[each], saved) for each in states.keys() - left})

    def set_epochs(self, snapshot: Snapshot) -> None:
        for owner, epoch in zip(self._owners, snapshot.epochs, strict=False):
            owner.epoch = epoch


def _chain(start: Any, *names: str) -> Iterator[Any]:
    """An object, and those that it wraps."""
    found = [start]
    for each in found:
        yield each
        inner = (getattr(each, "__dict__", {}).get(name) for name in names)
        found += (new for new in inner if new is not None and all(new is not old for old in found))


def _epoch(owner: Any) -> Any:
    return getattr(owner, "__dict__", {}).get("epoch")


def _generators_of(owner: Any, unsearched: Any) -> list[Any]:
    found = held_by(owner, lambda value: value is unsearched or is_generator(type(value)))
    return [each for each in found if each is not unsearched]


def _state(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return base64.b64encode(generator.get_state().numpy()).decode()
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    is_old = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_old else generator.state
    return json.dumps(state, default=np.ndarray.tolist)


def _set_state(generator: Any, state: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, gauss = json.loads(state)
        generator.setstate((version, tuple(words), gauss))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state))
    else:
        generator.state = json.loads(state)


def save(places: list[Place]) -> dict[str, Any]:
    """Its keys are always the same, as `torch.distributed.checkpoint` needs."""
    text = msgspec.json.encode(places).decode()
    return {"version": VERSION, _TAKEN: places[0].taken, "places": text}


def load(state: Any, rank: int) -> Place:
    """This rank's place, or else another's."""
    if isinstance(state, Mapping) and "places" in state and state.get("version") != VERSION:
        raise FeedlineError(
            f"This state has version {state.get('version')!r}, and this release reads version "
            f"{VERSION}. Load it with the release that saved it, or a later one."
        )
    try:
        places = msgspec.json.decode(state["places"], type=list[Place])
        place = next((each for each in places if each.rank == rank), places[0])
        if place is places[0]:
            place.taken = msgspec.convert(state[_TAKEN], int)
        if place.now is None or place.taken < 0 or not (place.is_over or place.starts):
            raise ValueError
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            "This is not the state of a DataLoader. Pass what fl.DataLoader.state_dict() returned, "
            "unchanged."
        ) from None
    _restored.clear()
    return place


def other_loader_error(how: str) -> FeedlineError:
    return FeedlineError(
        f"This state was saved within an epoch of another DataLoader: {how}. Build the loader as "
        "it was, or resume from a state that was saved between epochs."
    )
