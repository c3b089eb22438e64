"""States of version 1 whose samples have since been corrected. They open at their epoch and step.

In version 1, each pass of a mix began its parts anew, and so never saw the rest of the large ones.
A tar's files were not joined by key, its symbolic links were lost, and llm.c's header was tokens.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from feedline.planning.indexed.buckets import BucketPlan
from feedline.planning.manifest import Manifest
from feedline.planning.plan import Plan, Position
from feedline.planning.stream.planner import Layout, StreamPlan
from feedline.planning.stream.shape import IN_LANES

# What an order's text says of the data: how long each part is, and what a filter kept.
_MEASURES = re.compile(r"\d+:|(?<=filter)\(\d+ kept, \w+\)")


def migrated(old: Mapping[Any, Any], ours: Mapping[str, Any], plan: Plan) -> dict[Any, Any]:
    """The fingerprint, with this loader's entries for those that only a correction has changed."""
    if (old.get("length"), old.get("data")) == _former(plan.survey.manifest):
        old = {**old, "length": ours["length"], "data": ours["data"]}
        if _has_same_stages(str(old.get("order")), ours["order"]):
            return {**old, "order": ours["order"]}
    if _is_same_mix(str(old.get("order")), ours["order"], plan):
        return {**old, "order": ours["order"], "steps": old.get("steps") or ours["steps"]}
    return dict(old)


def measured_otherwise(state: Any, plan: Plan) -> bool:
    """Whether a state may come from a `bucket` that left out the bad samples of later stages.

    Version 1 ran those stages to measure, and a run that has gone on from it still does.
    """
    fingerprint = state.get("fingerprint") if isinstance(state, Mapping) else None
    if not (isinstance(fingerprint, Mapping) and isinstance(plan, BucketPlan)):
        return False
    theirs, ours = str(fingerprint.get("order")), plan.describe_order()[0]
    is_alike = theirs != ours and _has_same_stages(theirs, ours)
    is_same_data = fingerprint.get("data") == plan.survey.manifest.digest
    return is_alike and is_same_data and plan.survey.policy.tolerant


def is_of_measured_pack(state: Any) -> bool:
    """Whether it was saved by a run that does not pack in lanes, and so must go on that way."""
    fingerprint = state.get("fingerprint") if isinstance(state, Mapping) else None
    order = fingerprint.get("order") if isinstance(fingerprint, Mapping) else None
    return isinstance(order, str) and ".pack(" in order and IN_LANES not in order


def has_other_samples(plan: StreamPlan, position: Position) -> bool:
    """Whether its cursors lie in a later pass of an indexed mix, and so no longer fit."""
    has_cursors = position.place and not isinstance(position.place, Layout)
    return bool(has_cursors and plan.survey.mixes and plan.last_pass(position))


def _has_same_stages(theirs: str, ours: str) -> bool:
    return _MEASURES.sub("", theirs) == _MEASURES.sub("", ours)


def _former(manifest: Manifest) -> tuple[int, str] | None:
    """The length and the digest that it had in version 1, if those were others."""
    if not any(manifest.former):
        return None
    pairs = zip(manifest.former, manifest.parts, strict=True)
    each = [former or b"%d:%b" % (part.count, part.digest) for former, part in pairs]
    length = sum(int(text.partition(b":")[0]) for text in each)
    return length, hashlib.sha256(b"".join(each)).hexdigest()[:32]


def _is_same_mix(theirs: str, ours: str, plan: Plan) -> bool:
    """A later shuffle now reaches the parts, and `split` or `skip` needs a `take` of the whole mix.

    What measured a mix is now a stream, of which only the stages up to the mix can be compared.
    """
    before = ours
    for mix in reversed(plan.survey.mixes):  # From the outside in.
        text = str(mix)
        if text not in theirs:
            text = text.replace(".shuffle()", "").replace(":shuffle().", ":")
            text = text.replace(":shuffle()", ":")
        if isinstance(plan, StreamPlan) and ".stream(" not in theirs:
            return text in theirs and ".filter(" in theirs.partition(text)[2]
        before = before.replace(f"{mix}.take({mix.length})", str(mix)).replace(str(mix), text)
    return ours != theirs == before
