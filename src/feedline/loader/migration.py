"""States of version 1 whose samples have since been corrected. They open at their epoch and step.

In version 1, each pass of a mix began its parts anew, and so never saw the rest of the large ones.
"""

from collections.abc import Mapping
from typing import Any

from feedline.pipeline.plan import Plan, Position
from feedline.pipeline.stream.planner import Layout, StreamPlan


def migrated(old: Mapping[Any, Any], ours: Mapping[str, Any], plan: Plan) -> dict[Any, Any]:
    """The fingerprint, with this loader's entries for those that only a correction has changed."""
    if _is_same_mix(str(old.get("order")), ours["order"], plan):
        return {**old, "order": ours["order"], "steps": old.get("steps") or ours["steps"]}
    return dict(old)


def has_other_samples(plan: StreamPlan, position: Position) -> bool:
    """Whether its cursors lie in a later pass of an indexed mix, and so no longer fit."""
    has_cursors = position.place and not isinstance(position.place, Layout)
    return bool(has_cursors and plan.survey.mixes and plan.last_pass(position))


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
