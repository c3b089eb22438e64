"""What a state says of a mix's parts, so that a run can go on with other weights or parts."""

import hashlib
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from feedline.core.errors import FeedlineError, UsageError
from feedline.pipeline.pipeline import Packed
from feedline.pipeline.request import Part
from feedline.planning.plan import History, Plan, Position
from feedline.planning.survey import Survey
from feedline.stages.stage import Route

KEY = "parts"
_IN_MEMORY = "-"  # Before the mark of a part whose contents are not known, but only its length.


class _Outline(NamedTuple):
    """A pipeline's order, apart from what a remix may change."""

    marks: dict[str, str]  # For each part, a digest of its data and its own order.
    rest: str
    row_length: int


class _Saved(msgspec.Struct, array_like=True):
    """The entry in a state. It keeps the parts that a remix has left out, too."""

    marks: dict[str, str]
    rest: str
    row_length: int
    given: list[int]  # Of indexed data: by each part so far. A stream's lanes count for themselves.
    start: int  # Of indexed data: the position of the last remix.
    is_remixed: bool


_outlines: WeakKeyDictionary[Survey, _Outline | None] = WeakKeyDictionary()


def entry(plan: Plan, position: Position) -> dict[str, str]:
    if not (outline := _outline(plan)):
        return {}
    history = plan.history or History(outline.marks)
    given = {**history.given, **dict(zip(outline.marks, plan.given(position), strict=False))}
    counts = [given.get(name, 0) for name in history.marks] if given else []
    saved = _Saved(history.marks, *outline[1:], counts, history.start, history.is_remixed)
    text = msgspec.json.encode(saved).decode()
    return {KEY: f"{zlib.crc32(text.encode()):08x} {text}"}


def history_of(plan: Plan, state: Mapping[str, Any], is_remix: bool) -> History | None:
    """Refuses a remix that would move a part's place. `start` and `given` are left as saved."""
    outline = _outline(plan)
    if is_remix and not (outline and KEY in state):
        raise UsageError(
            "remix=True needs an endless mix whose parts have names, as in fl.mix({'web': web, "
            "'code': code}, weights).repeat(), or a pack after repeat(). That goes for the run "
            "that saved the state too. Stages between the mix and batch must keep its order."
        )
    if not (outline and KEY in state):
        return None
    seal, _, text = state[KEY].partition(" ")
    if seal != f"{zlib.crc32(text.encode()):08x}":
        raise ValueError("the parts are damaged")
    old = msgspec.json.decode(text.encode(), type=_Saved)
    if is_remix:
        _check(old, outline, plan)
    given = dict(zip(old.marks, old.given, strict=False))
    return History(old.marks | outline.marks, given, old.start, old.is_remixed or is_remix)


def _check(old: _Saved, new: _Outline, plan: Plan) -> None:
    if old.rest != new.rest:
        raise FeedlineError(
            "remix=True lets the weights, the named parts and the row length change, but this "
            "state's other stages were not this loader's. Keep by=, whole=, too_long= and the "
            "stages after the mix as they were."
        )
    names = {mark: name for name, mark in old.marks.items() if name not in new.marks}
    for name, mark in new.marks.items():
        if old.marks.get(name, mark) != mark:
            what = f"The part {name!r}" if name else "The dataset"
            fix = "give it a new name" if name else "leave out the state"
            raise FeedlineError(
                f"{what} has other files or stages than in this state, so its place would mean "
                f"other samples. Undo that, or {fix} to start it anew."
            )
        if name not in old.marks and mark in names and not mark.startswith(_IN_MEMORY):
            raise FeedlineError(
                f"The part {name!r} has the data of this state's {names[mark]!r}, and would give "
                "its samples again. Keep its old name."
            )
    source = plan.pipeline.source
    if isinstance(source, Packed) and source.pack.whole and new.row_length < old.row_length:
        raise FeedlineError(
            f"This state's rows have {old.row_length} tokens, and with whole=True some documents "
            f"that wait may not fit in {new.row_length}. Rows can only grow longer."
        )


def _outline(plan: Plan) -> _Outline | None:
    if plan.survey not in _outlines:
        _outlines[plan.survey] = _outlined(plan)
    return _outlines[plan.survey]


def _outlined(plan: Plan) -> _Outline | None:
    survey, pipeline, route = plan.survey, plan.pipeline, plan.pipeline.main_mix
    source, text = pipeline.source, plan.describe_order()[0]
    is_in_lanes = isinstance(source, Packed) and source.in_lanes
    row_length = source.pack.length if isinstance(source, Packed) and is_in_lanes else 0
    weights = None if route is None else pipeline.at(route).weights
    parts: dict[str, Route] = {"": ()}
    whole, texts = "", [""]
    if route is not None and weights and weights.names:
        if not (described := plan.describe_mix(route)):
            return None
        whole, *texts = described
        parts = {name: (*route, n) for n, name in enumerate(weights.names)}
    elif not is_in_lanes:
        return None
    text = text.replace(whole, f"mix by {weights and weights.field}") if whole else text
    text = re.sub(r"\.pack\(\d+", ".pack(", text) if row_length else text
    files: dict[Route, list[Part]] = {part: [] for part in parts.values()}
    for file in survey.manifest.parts:
        files[file.source[: len(next(iter(files)))]].append(file)
    marks = dict(zip(parts, map(_mark, texts, files.values()), strict=True))
    return _Outline(marks, _digest(text), row_length)


def _mark(order: str, files: list[Part]) -> str:
    digest = _digest(order, [(file.count, file.digest) for file in files])
    return digest if all(file.path for file in files) else _IN_MEMORY + digest


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
