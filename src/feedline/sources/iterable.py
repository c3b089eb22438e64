"""Anything that can be iterated again and again, such as a torch or Hugging Face dataset."""

import argparse
import contextlib
import copy
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from feedline.code import bytecode, causes, inputs, seeding
from feedline.code.digest import mapping
from feedline.code.endless import is_endless
from feedline.code.generators import OwnGenerators, held_by, reached_from
from feedline.core.checksum import checksum, contents_of
from feedline.core.errors import FeedlineError, UsageError, whole_number
from feedline.core.limits import SHARD
from feedline.core.nested import is_instance
from feedline.core.timing import Kind
from feedline.dataset.dataset import Dataset
from feedline.pipeline.kinds import StreamPipeline
from feedline.pipeline.request import Part
from feedline.pipeline.source import Listed, Scanned, Streaming
from feedline.sources import hugging_face
from feedline.sources.names import streaming_of
from feedline.sources.shared_lists import SharedLists
from feedline.sources.single_rank import as_the_only_rank
from feedline.sources.yielded import Samples, Yielded, holds_samples

_MAX_SHARDS = 2**20
_OPEN_SHARDS = 32  # By default. Each may hold a whole file in memory.
_SHARED_BYTES = 16 << 20  # A larger array is not copied with the object that holds it.
_WORLD_SIZES = ("world_size", "num_replicas", "dp_world_size")
_RANKS = ("rank", "global_rank", "dp_rank", "process_index")
_FIX = (
    "Fix it, bearing in mind that it runs as the only process, with no process group and no "
    "get_worker_info()."
)


def iterable(obj: Any, shards: int | None = None, *, stream: bool | Streaming = True) -> Dataset:
    """Make a stream of what a torch or Hugging Face `IterableDataset`, or a generator, yields.

    Args:
        obj: A generator function, or an object that can be iterated again and again. After a fault
            or a resume it runs again, and must then yield the same samples.
        shards: If given, `obj(shard)` is called for each shard from 0 to `shards - 1`. Shards are
            divided among ranks and workers as files are, so give at least one for each rank.
        stream: A `Streaming`, to set how the shards are read. The result is always a stream.
    """
    if (streaming := streaming_of(stream)) is None:
        raise UsageError("iterable is always a stream. For a map-style dataset, use fl.source.")
    if shards is not None:
        shards = whole_number("shards", shards, 1, _MAX_SHARDS)
    if is_called := callable(obj) and (shards is not None or not holds_samples(obj)):
        _check_function(obj, shards)
        if stream is True and shards and shards > streaming.open_files:
            # A shard may be endless, so few should wait for one. A round keeps its size.
            count = min(shards, _OPEN_SHARDS)
            streaming = Streaming(count, streaming.open_files * streaming.block_size // count)
    else:
        _check_object(obj, shards)
        shards = hugging_face.shard_count(obj) if hugging_face.is_dataset(obj) else None
    return Dataset(StreamPipeline(_Iterable(obj, is_called, shards, streaming)))


def _check_function(function: Callable[..., Any], shards: int | None) -> None:
    name = seeding.function_name(function)
    try:
        with contextlib.suppress(ValueError):  # A compiled function may have no signature.
            inspect.signature(function).bind(*([] if shards is None else [0]))
    except TypeError as error:
        raise UsageError(
            f"iterable cannot call {name} with shards={shards}: {error}. With shards=n it must "
            "take the shard's number, and without it no argument."
        ) from None
    for variable, value in _variables(function).items():
        if issubclass(type(value), Iterator) and type(value).__module__ == "builtins":
            raise UsageError(
                f"{name} uses {variable}, a {type(value).__name__} that can be read only once, "
                "but it runs again for each epoch, lane and resume. Make that inside the function."
            )


def _check_object(obj: Any, shards: int | None) -> None:
    kind = type(obj).__name__
    if isinstance(obj, Dataset):
        raise UsageError("iterable got a Dataset of Feedline's own. Use that as it is.")
    # A torch dataset that is its own iterator starts anew, since each run has a copy.
    if isinstance(obj, Iterator) and not is_instance(obj, "torch.utils.data", "IterableDataset"):
        raise UsageError(
            f"iterable got a {kind}, which can be read only once, but each epoch, lane and resume "
            "starts anew. Pass the function that makes it: fl.iterable(f), not fl.iterable(f())."
        )
    if is_instance(obj, "pandas", "DataFrame"):
        raise UsageError("A loop over a DataFrame gives its columns' names. Use fl.arrays.")
    if isinstance(obj, set | frozenset):
        raise UsageError("A set has another order in each process. Pass sorted(...) of it.")
    if not holds_samples(obj):
        raise UsageError(
            f"iterable needs an IterableDataset or a generator function, not a {kind}. Of several "
            "splits, pass one; for files, use fl.files."
        )
    if shards is not None:
        raise UsageError(
            f"shards={shards} needs a function of the shard's number, and a {kind} cannot be "
            "called. Pass one, or leave shards out. Hugging Face's own shards are used without it."
        )


def _variables(obj: Any) -> dict[str, Any]:
    """An object's attributes, or the values that a function names or has been given."""
    if isinstance(obj, functools.partial):
        given = {f"argument {number}": value for number, value in enumerate(obj.args)}
        return _variables(obj.func) | given | obj.keywords
    if inspect.ismethod(obj):
        return _variables(obj.__self__)
    if not inspect.isfunction(obj):
        return dict(getattr(obj, "__dict__", {}))
    with contextlib.suppress(ValueError):  # One of them has no value yet.
        used = inspect.getclosurevars(obj)
        return {**used.globals, **used.nonlocals}
    return {}


def _arguments_used(obj: Any) -> list[tuple[str, Any]]:
    """Those of parsed arguments that its code names."""
    names = {name for code in reached_from(obj)[0] for name in bytecode.names(code)}
    spaces = held_by(obj, lambda value: type(value) in (argparse.Namespace, SimpleNamespace))
    return [pair for space in spaces for pair in vars(space).items() if pair[0] in names]


@dataclass(frozen=True, eq=False)
class _Iterable(Yielded):
    """Each shard is a part. Without shards there is one, of which each lane keeps a share."""

    obj: Any
    is_called: bool
    shards: int | None
    streaming: Streaming
    epoch: int | None = None  # For `set_epoch`, if that is to be called.
    generators: OwnGenerators = field(default_factory=OwnGenerators)

    is_users_object = True

    def list_parts(self) -> list[Listed]:
        if self.shards is None:
            return [Listed("the iterable")]
        return [Listed(f"shard {number} of the iterable") for number in range(self.shards)]

    def scan(self, parts: Sequence[Part], *, costly: bool) -> list[Scanned | int]:
        """Only the first block of each, for ranks to compare."""
        return [Scanned(0, b"%d" % self._first_checksum(part)) for part in parts]

    def in_epoch(self, epoch: int) -> "_Iterable":
        return replace(self, epoch=epoch)

    def records(self, part: Part, key: int) -> Samples:
        if self.is_called or self.shards:
            obj, own = self.obj, self.generators
        else:
            obj, own = self._copy(), OwnGenerators()
        if not own.are_known:
            own.find(obj, is_final=True)
        start, lists = functools.partial(self._start, obj, part), SharedLists(self.obj)
        setters: list[Callable[[], None]] = [
            functools.partial(seed, key) for seed in (seeding.seed_globals, own.seed)
        ]

        # Generators go on from block to block, since the iterable may have seeded them itself.
        @contextlib.contextmanager
        def around(block: int) -> Iterator[None]:
            with seeding.globals_restored(), own.restored(), as_the_only_rank(), inputs.watched():
                for set_state in setters:
                    set_state()
                yield
                setters[:] = [own.saved()]
            lists.refuse_changes(self._name)

        yield from self.in_blocks(part, self.copies(part, start, self._name, _FIX), around)

    def refuse_ranks(self, rank: int) -> None:
        for dataset in held_by(self.obj, hugging_face.is_dataset):
            hugging_face.refuse_ranks(dataset)
        for name, value in (*_variables(self.obj).items(), *_arguments_used(self.obj)):
            word = name.lower().lstrip("_") if isinstance(value, int) else ""
            if (word in _WORLD_SIZES and value > 1) or (word in _RANKS and value == rank > 0):
                raise UsageError(
                    f"{self._name} has {name}={value}, so it seems to yield one rank's share, and "
                    "the loader would divide that again. Build it as rank 0 of 1; or if it is to "
                    "divide itself, give the loader rank=0 and world_size=1."
                )

    def refuse_endless(self, part: Part, records: int, files: int) -> None:
        if not (self.is_called and self.shards):
            return
        fix = f"Open them all at once, with stream=fl.Streaming(open_files={files})"
        if not records and is_endless(self.obj):
            raise UsageError(
                f"{self._name} never ends, so only {self.streaming.open_files} of a lane's {files} "
                f"shards would ever be read. {fix}; or let each shard end, and call repeat()."
            )
        if records > SHARD.value:
            raise FeedlineError(
                f"If {part.path} is endless, the shards that wait for it would never be read. "
                f"{fix}. It has given {SHARD.refusal()}"
            )

    def purpose(self) -> tuple[Kind, str]:
        return "function", f"the iterable {self._name}, with its reads"

    @property
    def _name(self) -> str:
        return seeding.function_name(self.obj)

    def _first_checksum(self, part: Part) -> int:
        with contextlib.closing(self.records(part, 0)) as records:
            return checksum(contents_of(list(itertools.islice(records, self.streaming.block_size))))

    def _copy(self) -> Any:
        """A process may run an object for several lanes at once, and it may change itself."""
        shared = {id(value): _lent(value) for value in held_by(self.obj, _is_shared)}
        try:
            return copy.deepcopy(self.obj, shared)
        except Exception as error:
            raise FeedlineError(
                f"Each run of {self._name} needs a copy of it, but copying raised "
                f"{causes.summary(error)}. Make its files, locks and generators in __iter__."
            ) from causes.redacted(error)

    def _start(self, obj: Any, part: Part) -> object:
        if self.is_called:
            obj = obj() if self.shards is None else obj(part.number)
        elif self.shards:
            obj = hugging_face.shard(obj, self.shards, part.number)
        if self.epoch is not None and hasattr(obj, "set_epoch"):
            datasets = held_by(obj, hugging_face.is_dataset)
            if not any(map(hugging_face.holds_out, datasets)):
                obj.set_epoch(self.epoch)
        return obj


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return value.nbytes > _SHARED_BYTES or mapping(value) is not None
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return bool(value.numel() * value.element_size() > _SHARED_BYTES)
    return issubclass(kind, ModuleType)


def _lent(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False  # A change would reach the other runs.
    return value
