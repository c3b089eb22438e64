"""The saved state: a position, and a fingerprint of what gives that position its meaning."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from feedline.core.errors import FeedlineError
from feedline.loader import remix
from feedline.loader.migration import has_other_samples, migrated
from feedline.pipeline.source import MAX_LANES
from feedline.planning.plan import Plan, Position
from feedline.planning.stream.planner import Layout, StreamPlan
from feedline.planning.stream.shape import Unknown
from feedline.planning.stream.steps import joined_place, lanes_in

FORMAT_VERSION = 2
MAX_EPOCH = MAX_PASSES = 2**32 - 1

_Lanes = Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]  # Or ranks.
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**62)]

_MIXED = ("length", "data", "order")  # What a remix may change in the fingerprint.
_HEAD = re.compile(r"\w+ \[(\d+,\[[\d,]*)\]")  # A stream's seal, lanes and own lanes.

_SAME_STAGES = "Use the same stages and Streaming settings, and filters that keep the same samples."
_FIXES = {
    "seed": "Pass the same seed.",
    "length": "Use the same data; it may have moved.",
    "data": "Use the same files in the same order; they may have moved.",
    "order": _SAME_STAGES,
    "steps": "Use the same stages after batch. Steps are counted, so keep its global_size too.",
}


class _Stream(msgspec.Struct, array_like=True):
    """What a stream adds to a state."""

    lanes: _Lanes  # On all ranks together.
    own_lanes: list[int]
    layout: tuple[_Lanes, _Size]
    place: list[Any] | None
    rank: int | None = None
    stands_alone: bool = True  # Whether another rank can find its own place from this one.


class _State(NamedTuple):
    """One rank's state, once it has been checked."""

    position: Position
    lanes: int = 0
    own_lanes: Sequence[int] = ()
    layout: Layout = Layout(1, 1)
    rank: int | None = None
    stands_alone: bool = True


def save(plan: Plan, position: Position, passes: int | None) -> dict[str, Any]:
    epoch, samples, _ = position
    state: dict[str, Any] = {"version": FORMAT_VERSION, "epoch": epoch, "samples": samples}
    if passes is not None:
        state["passes"] = passes
    if entries := plan.saved_place(position):
        # As text, since tools that convert, flatten or shard a checkpoint leave that as it is.
        text = json.dumps(entries, separators=(",", ":"))
        state["stream"] = f"{_seal(epoch, samples, text)} {text}"
    return {**state, **remix.entry(plan, position), "fingerprint": _fingerprint(plan)}


def listed(given: Any) -> Sequence[Any]:
    """One state, or all ranks', as a list."""
    return given if isinstance(given, list | tuple) and given else [given]


def saved_passes(given: Any) -> int | None:
    state = listed(given)[0]
    passes = state.get("passes") if isinstance(state, Mapping) else None
    return passes if isinstance(passes, int) and 0 < passes <= MAX_PASSES else None


def restore(plan: Plan, given: Any, is_remix: bool = False) -> tuple[Plan, Position]:
    """From one state or all ranks': the position, and the plan with the lanes that it had."""
    try:  # Any part of it may be anything.
        return _restored(plan, given, is_remix)
    except FeedlineError:
        raise
    except (TypeError, ValueError, LookupError, RuntimeError, AttributeError) as error:
        raise _malformed(given) from error


def _restored(plan: Plan, given: Any, is_remix: bool) -> tuple[Plan, Position]:
    several, ours = _needed(listed(given), plan), _fingerprint(plan)
    # A program that always passes remix=True gets a plain resume while nothing has changed.
    is_remix = is_remix and any(several[0]["fingerprint"][name] != ours[name] for name in _MIXED)
    history = remix.history_of(plan, several[0], True) if is_remix else None
    states = [_parse(state, plan, dict(ours), is_remix) for state in several]
    history = history or remix.history_of(plan, several[0], False)
    if isinstance(plan, StreamPlan):
        plan = _with_their_lanes(plan, states)
        position = _stream_position(plan, states, several[0]["version"])
        plan.history, plan.restored = history, position
    else:
        position = _agreed([state.position for state in states])
    plan.check_resumable(position)
    plan.go_on(history, position, is_remix)
    return plan, position


def lanes_of(state: Mapping[str, Any]) -> str:
    """In a few characters: how many lanes its run has, and which of them its rank."""
    return head[1] if (head := _HEAD.match(state.get("stream", ""))) else ""


def needed(plan: Plan, lanes: Sequence[str]) -> Sequence[int]:
    """The numbers of the states that this rank must read, going by each one's `lanes_of`."""
    every = range(len(lanes))
    heads = [text.partition(",[") for text in lanes]
    counts = {int(count or 0) for count, _, _ in heads}
    if len(counts) != 1 or not 0 < min(counts) <= MAX_LANES:
        return every
    own = set(map(str, plan.lanes_needed(min(counts))))
    return [n for n in every if not own.isdisjoint(heads[n][2].split(","))] or every


def _needed(several: Sequence[Any], plan: Plan) -> Sequence[Any]:
    """Of a large job's states, those with this rank's lanes. Reading them all would cost much."""
    if len(several) == 1 or len(some := needed(plan, list(map(lanes_of, several)))) == len(several):
        return several
    _agreed([Position(state["epoch"], state["samples"]) for state in several])
    return [several[number] for number in some]


def _stream_position(plan: StreamPlan, states: list[_State], version: int) -> Position:
    old, position = states[0].layout, _joined(states, plan)
    is_uneven = plan.world_size > 1 and not plan.pipeline.endless
    if plan.steps is None and (is_uneven if position.samples else position.epoch):
        _refuse_other_ranks(version, states, plan)
    stand_alone = all(state.stands_alone for state in states)
    if not (stand_alone or _own(states, plan) or len({s.rank for s in states}) == old.world_size):
        raise FeedlineError(
            "This is another rank's state, and it does not say how far this rank had got, since "
            "the stream's lanes end, and its ranks have changed or share lanes. Pass a list of all "
            "ranks' states. With .repeat() before batch, and no take between, one is enough."
        )
    if version == 1:
        # It did not note how much of each lane a group of steps had used.
        is_in_group = old != plan.layout and position.samples // old.global_size % plan.group
        if is_in_group or has_other_samples(plan, position):
            position = position._replace(place=old)
        plan.first_layout = old
    # Lanes of known lengths give the same rows to the same global batches, whatever the ranks.
    is_alike = isinstance(plan.lane_length, int) and old.global_size == plan.global_size
    has_moved = position.place and not (stand_alone and (is_alike or old == plan.layout))
    plan.moved_in = position.epoch if has_moved else None
    plan.reached = plan.resized(position, old)
    return plan.reached


def _fingerprint(plan: Plan) -> dict[str, Any]:
    manifest, (order, steps) = plan.survey.manifest, plan.describe_order()
    data = {"length": manifest.length, "data": manifest.digest}
    return {"seed": plan.survey.seed, **data, "order": order, "steps": steps}


def _seal(epoch: int, samples: int, text: str) -> str:
    return f"{zlib.crc32(f'{epoch} {samples} {text}'.encode()):08x}"


def _parse(state: Any, plan: Plan, ours: dict[str, Any], is_remix: bool) -> _State:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FeedlineError(
            f"This state has format version {_shown(version)}, and this Feedline reads up to "
            f"{FORMAT_VERSION}. Upgrade Feedline."
        )
    match state:
        case {"epoch": int(epoch), "samples": int(samples), "fingerprint": {**old}} if (
            version in range(1, FORMAT_VERSION + 1)
        ):
            stream = _stream(state, epoch, samples)
            old |= {name: ours[name] for name in _MIXED if is_remix}
            if stream and isinstance(plan, StreamPlan):
                ours["steps"] = _on_layout(ours["steps"], plan, Layout(*stream.layout))
            theirs = migrated(old, ours, plan) if version == 1 else old
            _compare(theirs, ours, remix.KEY in state)
            is_within = 0 <= epoch <= MAX_EPOCH and 0 <= samples < 2**63
            is_over = plan.steps is not None and samples >= plan.steps * plan.global_size
            if is_over and theirs["length"] != old["length"]:  # The epoch has become shorter.
                epoch, samples = epoch + 1, 0
            if is_within and theirs != old and isinstance(plan, StreamPlan):
                # Any cursors are those of another order, so the stream is read up to that step.
                layout = Layout(*stream.layout) if stream and plan.counts_steps else plan.layout
                return _State(Position(epoch, samples), plan.lanes, plan.own_lanes, layout)
            if is_within and "stream" not in state:
                return _State(Position(epoch, samples))
            if is_within and stream:
                lanes, own_lanes, layout, place, *rest = msgspec.structs.astuple(stream)
                position = Position(epoch, samples, place)
                return _State(position, lanes, own_lanes, Layout(*layout), *rest)
    raise _malformed(state)


def _stream(state: Mapping[str, Any], epoch: int, samples: int) -> _Stream | None:
    """None if that entry is absent or damaged."""
    seal, _, text = str(state.get("stream")).partition(" ")
    if seal != _seal(epoch, samples, text):
        return None
    stream = msgspec.convert(json.loads(text), _Stream)
    return None if stream.layout[1] % stream.layout[0] else stream


def _on_layout(steps: str, plan: StreamPlan, old: Layout) -> str:
    """With a size for each rank, other ranks count the same steps, unless samples count too."""
    is_same_size = old.global_size * plan.world_size == plan.global_size * old.world_size
    if not is_same_size or plan.lane_length not in (None, Unknown.FINITE):
        return steps
    return steps.replace(f"global_size={plan.global_size},", f"global_size={old.global_size},")


def _malformed(state: Any) -> FeedlineError:
    return FeedlineError(
        f"This is not a loader's state: {_shown(state):.200}. Pass what state_dict() returned, "
        "unchanged."
    )


def _shown(value: Any) -> str:
    try:
        return f"{value!r:.2000}"
    except (ValueError, RecursionError):  # Too many digits, or too deep.
        return f"a huge {type(value).__name__}"


def _compare(theirs: Mapping[Any, Any], ours: dict[str, Any], has_parts: bool) -> None:
    differences = [
        f"Its {name} is {_shown(theirs.get(name))}, and this loader's is {_shown(value)}. "
        + _FIXES[name]
        for name, value in ours.items()
        if theirs.get(name) != value
    ]
    if has_parts and any(theirs.get(name) != ours[name] for name in _MIXED):
        differences.append("To go on with other weights, parts or rows, pass remix=True.")
    if differences:
        raise FeedlineError(" ".join(["This state was saved by another loader.", *differences]))


def _refuse_other_ranks(version: int, states: list[_State], plan: StreamPlan) -> None:
    """Of a stream that ends, one rank's place does not tell the others'.

    Version 1 took it so, and its states go on as they did.
    """
    known = {lane for state in states for lane in state.own_lanes}
    if version > 1 and len(known) < states[0].lanes and not known >= set(plan.own_lanes):
        raise FeedlineError(
            "This is another rank's state, and with uneven=True it does not say how far this rank "
            "had got. Pass a list of all ranks' states. If all stood at the start of an epoch, "
            f"call set_epoch({states[0].position.epoch}) in place of load_state_dict."
        )


def _with_their_lanes(plan: StreamPlan, states: list[_State]) -> StreamPlan:
    counts = {state.lanes for state in states}
    if 0 in counts:
        raise _malformed("a stream's has the key 'stream'")
    if len(every := counts | {plan.pipeline.streaming.lanes or min(counts)}) > 1:
        raise FeedlineError(
            f"The states and this stream have different numbers of lanes: {sorted(every)}. Pass "
            "the states of one run, and the same Streaming(lanes=)."
        )
    # Between two epochs that share no cursors, the lanes are free to change with the ranks.
    is_free = all(state.position[1:] == (0, None) for state in states)
    return plan if is_free and min(counts) % plan.world_size else plan.with_lanes(min(counts))


def _agreed(positions: list[Position]) -> Position:
    if len(moments := {position[:2] for position in positions}) > 1:
        raise FeedlineError(
            f"These states were saved at different moments: (epoch, samples) is {sorted(moments)}. "
            "Save all ranks' states after the same step."
        )
    return positions[0]


def _own(states: list[_State], plan: StreamPlan) -> list[_State]:
    return [state for state in states if (state.layout, state.rank) == (plan.layout, plan.rank)]


def _joined(states: list[_State], plan: StreamPlan) -> Position:
    """This rank's lanes, from whichever ranks had them. If one is lacking, a replay."""
    epoch, own_lanes = min(state.position.epoch for state in states), plan.own_lanes
    # Of an uneven stream's ranks, some may have finished the epoch while others go on.
    going = [state for state in states if state.position[:2] != (epoch + 1, 0)]
    position = _agreed([state.position for state in going])
    if len(states) > len(own := _own(states, plan)) > 0:
        return _joined(own, plan)
    done = [state for state in states if state not in going]
    ended: dict[int, Any] = {lane: None for state in done for lane in state.own_lanes}
    ended |= {n: at for state in done if state.position.place for n, at in state.position.place[-1]}
    for lane in (lane for state in going for lane in state.own_lanes):
        ended.pop(lane, None)
    if ended.keys() >= set(own_lanes):
        return _joined(done, plan)
    places = [state.position.place for state in going if state.position.place]
    if not places and not position.samples:
        return position
    place = joined_place(places, own_lanes, ended)
    is_enough = place and (plan.lane_length is None or lanes_in(place) >= set(own_lanes))
    return position._replace(place=place if is_enough else states[0].layout)
