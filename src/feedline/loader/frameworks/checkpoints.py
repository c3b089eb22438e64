"""Gets every rank's state into a framework's checkpoint, and all of them back to each rank.

A stream's state differs by rank, and frameworks keep only one. None of the ways here is a
collective, since programs also save on one rank alone, or from a signal's handler.

A state that holds the others has them under "ranks", by rank, as JSON text: tools that flatten or
shard a checkpoint leave text as it is. A distributed checkpoint also lists their "lanes" as keys,
which are in its metadata, so that a rank reads only the states that it needs.
"""

import contextlib
import functools
import json
import logging
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from feedline.core.callers import frames_of
from feedline.core.job_store import job_store, wait_for
from feedline.loader.ranks import Ranks
from feedline.loader.state import lanes_of, needed
from feedline.planning.plan import Plan

State = dict[str, Any]

_RANKS, _LANES, _FILES = "ranks", "lanes", "rank_files"
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_LIGHTNING_SAVES = ("dump_checkpoint", "_convert_stateful_objects_in_state")
_TIMEOUT_SECONDS = 30.0

log = logging.getLogger("feedline")


def to_save(state: State, plan: Plan, ranks: Ranks, uneven: bool) -> State:
    """This rank's state, with what the framework that is calling needs to keep all the ranks'."""
    if "stream" not in state:
        return state
    for frame in frames_of("torch", "accelerate", *_LIGHTNING):
        module, function = frame.f_globals["__name__"], frame.f_code.co_name
        if (module, function) == ("torch.distributed.checkpoint.state_dict_loader", "load"):
            return _to_be_filled(frame, state, plan)
        if ranks.world_size == 1:
            continue
        if module == "torch.distributed.checkpoint.state_dict_saver":  # It merges the ranks' keys.
            lanes = {f"{ranks.rank} {lanes_of(state)}": ""}
            return {**state, _RANKS: {str(ranks.rank): json.dumps(state)}, _LANES: lanes}
        if (module, function) == ("accelerate.checkpointing", "save_custom_state"):
            write_state(_file_beside(frame, state, ranks), state)
            return {**state, _FILES: ranks.world_size}
        if function in _LIGHTNING_SAVES and not uneven:  # Uneven ranks have no moment in common.
            return _gathered(state, ranks)
    return state


def to_load(given: Any, uneven: bool) -> Any:
    """The list of all the states that `to_save` has kept, or else what was given."""
    states = given if isinstance(given, list | tuple) else [given]
    try:
        found = [each for state in states for each in _held_by(state, uneven)]
    except (TypeError, ValueError, AttributeError, LookupError):
        return given  # It is judged as any other state is.
    return found if isinstance(given, list | tuple) or len(found) > 1 else found[0]


def write_state(file: Path, state: State) -> None:
    """Whole or not at all. Processes that share a model write the same file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(f".{os.urandom(8).hex()}.part")).write_text(json.dumps(state))
    draft.replace(file)


def read_states(files: Iterable[Path]) -> list[State]:
    """A file is missing if its rank was killed first, or wrote it to another host's disk."""
    return [json.loads(file.read_text()) for file in files if file.exists()]


def _held_by(state: Any, uneven: bool) -> list[Any]:
    if state.get(_RANKS):
        return [json.loads(text) for _, text in sorted(state[_RANKS].items(), key=_by_rank)]
    if not (count := state.get(_FILES)):
        return [state]
    frames = (f for f in frames_of("accelerate") if f.f_code.co_name == "load_custom_state")
    if not (frame := next(frames, None)):
        return [state]
    found = read_states(_file_beside(frame, state, Ranks(n, count)) for n in range(count))
    # A folder that is saved to again may have older files.
    return [each for each in found if uneven or _moment(each) == _moment(state)] or [state]


def _to_be_filled(load: FrameType, state: State, plan: Plan) -> State:
    """`dcp.load` reads only the keys that it is shown, and the saved ranks may be others."""
    paths: list[tuple[Any, ...]] = []
    with contextlib.suppress(Exception):  # It reports a checkpoint that cannot be read by itself.
        every = load.f_locals["storage_reader"].read_metadata().planner_data.values()
        paths = [path for path in every if path[0] == load.f_locals["key"]]
    starts = [path[:-2] for path in paths if path[-2:] == ("fingerprint", "seed")]
    loaders = [{path[len(at) :] for path in paths if path[: len(at)] == at} for at in starts]
    if len(loaders) > 1:  # One key's object holds several, and it is not known which this is.
        streams = [keys for keys in loaders if ("stream",) in keys] or [set()]
        ranks = [path[1] for path in set.intersection(*streams) if path[0] == _RANKS]
        return {**state, _RANKS: dict.fromkeys(ranks)}
    if not loaders:
        return state
    empty: State = {}
    for *outer, name in sorted(loaders[0], key=str):
        functools.reduce(lambda held, key: held.setdefault(key, {}), outer, empty)[name] = None
    if pairs := [key.split(" ") for key in empty.pop(_LANES, ())]:
        empty[_RANKS] = {pairs[n][0]: None for n in needed(plan, [lanes for _, lanes in pairs])}
    return empty


def _file_beside(call: FrameType, state: Mapping[str, Any], ranks: Ranks) -> Path:
    """One of accelerate's registered objects may hold several loaders."""
    owner = f"{call.f_locals['index']}_{_kind(state)}"
    return Path(call.f_locals["path"], f"loader_{owner}_{ranks.rank}_of_{ranks.world_size}.json")


def _gathered(state: State, ranks: Ranks) -> State:
    """On the first process, which writes the checkpoint. The others do not wait."""
    if not (store := job_store()) or store.size < ranks.world_size:
        return state
    name = f"state {_kind(state)} {_moment(state)} {ranks.world_size}"
    keys = {rank: store.key(f"{name} {rank}") for rank in range(ranks.world_size)}
    own = keys.pop(ranks.rank)
    if store.rank:
        store.values.set(own, json.dumps(state))
        return state
    texts = {str(ranks.rank): json.dumps(state)}
    arrived = wait_for(store, list(keys.values()), _TIMEOUT_SECONDS)
    texts |= {str(rank): arrived[key].decode() for rank, key in keys.items() if key in arrived}
    for key in arrived:
        store.values.delete_key(key)
    if missing := [rank for rank, key in keys.items() if key not in arrived]:
        log.warning(
            "Ranks %s did not save at this step, so on resuming they will read up to their place.",
            missing,
        )
    return {**state, _RANKS: texts}


def _by_rank(item: tuple[str, Any]) -> int:
    return int(item[0])


def _kind(state: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(state['fingerprint'], sort_keys=True).encode()):08x}"


def _moment(state: Mapping[str, Any]) -> tuple[int, int]:
    return state["epoch"], state["samples"]
