"""The commit at which a loader reads each of the hub's repositories. It is part of the state."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from feedline.core.errors import FeedlineError
from feedline.core.job_store import job_store
from feedline.pipeline.pipeline import Pipeline
from feedline.storage import hub_names

Commits = dict[str, str]  # By `HubName.branch`.

_KEY = "commits"


def names_in(pipeline: Pipeline) -> list[str]:
    """Those on the hub that the program gives: to a source, as a `root`, or in any argument."""
    return list(filter(hub_names.is_hub, _texts(pipeline)))


def agreed(found: Commits) -> Commits:
    """A branch may move while the ranks start. What the first of them found holds for the job."""
    if not (job := job_store()):
        return found
    first = job.values.compare_set
    return {branch: first(job.key(branch), "", commit).decode() for branch, commit in found.items()}


def to_state(commits: Commits) -> dict[str, str]:
    # As text, since tools that flatten a checkpoint would take a dict's keys apart.
    return {_KEY: json.dumps(commits, sort_keys=True)} if commits else {}


def from_states(states: Sequence[Any]) -> Commits:
    texts = {str(state.get(_KEY, "{}")) for state in states if isinstance(state, Mapping)}
    if len(texts) > 1:
        raise FeedlineError(
            "These states are of different commits on the hub: "
            f"{' and '.join(sorted(texts)):.600}. Pass the states of one run."
        )
    try:
        commits = msgspec.json.decode(text := texts.pop() if texts else "{}", type=Commits)
        if all(map(hub_names.COMMIT.fullmatch, commits.values())):
            return commits
    except msgspec.DecodeError:
        pass
    raise FeedlineError(
        f"This is not a loader's state: its commits are {text:.200}. Pass what state_dict() "
        "returned, unchanged."
    )


def _texts(value: Any) -> Iterator[str]:
    """The strings in Feedline's own descriptions. The user's objects and data are not searched."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        if value and (isinstance(value[0], str) or _is_description(value[0])):
            for each in value:
                yield from _texts(each)
    elif _is_description(value):
        for field in dataclasses.fields(value):
            yield from _texts(getattr(value, field.name, None))


def _is_description(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and type(value).__module__.startswith("feedline.")
