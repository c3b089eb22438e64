"""What a loader can tell of a mix's parts: how far each has come, and what lies in a batch."""

from typing import Any

from feedline.pipeline.pipeline import Pipeline
from feedline.planning.plan import Plan, Position
from feedline.stages.origins import Origins
from feedline.stages.stage import Route
from feedline.storage.files import shown


def progress(plan: Plan, position: Position) -> dict[str, Any]:
    """For `stats`."""
    return {
        "parts": {
            name: {
                "samples": round(part.samples),
                "tokens": part.tokens if part.tokens is None else round(part.tokens),
                "passes": part.passes,
            }
            for name, part in plan.progress(position).items()
        },
        "too_long": plan.too_long(position),
    }


def described(pipeline: Pipeline, origins: Origins) -> list[dict[str, Any]]:
    return [
        {"part": _part(pipeline, route), "file": shown(path) if path else None, "record": index}
        for route, path, index in origins.records
    ]


def _part(pipeline: Pipeline, route: Route) -> str | None:
    """Its name in the outermost mix, or else its number there."""
    for depth, number in enumerate(route):
        if weights := pipeline.at(route[:depth]).weights:
            return weights.names[number] if weights.names else str(number)
    return None
