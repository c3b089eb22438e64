"""What the results that a stage keeps are known by: a digest of all that decides them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from feedline.code import modules
from feedline.code.digest import digest_of
from feedline.code.versions import versions
from feedline.core.errors import UsageError
from feedline.pipeline.pipeline import Pipeline
from feedline.stages.measure import Keep
from feedline.stages.stage import Route


class Place(NamedTuple):
    """Where a `cache()` or a measuring pass stands."""

    route: Route
    stages: str  # The field of the pipeline that holds it.
    number: int

    def stage(self, pipeline: Pipeline) -> Any:
        return getattr(pipeline.at(self.route), self.stages)[self.number]

    @property
    def is_measure(self) -> bool:
        return self.stages == "sample_order"


def checked_name(name: object) -> str | None:
    if name is None or (isinstance(name, str) and name):
        return name
    raise UsageError(f"name={name!r} is not allowed. Pass a string that is not empty.")


class Digests:
    """Of the code and the values that lie before each such stage of a pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._before = pipeline, dict(_what_lies_before(pipeline))
        lasts = any(place.is_measure or place.stage(pipeline).name for place in self._before)
        self._installed = (versions(), modules.not_yet_imported(pipeline)) if lasts else None
        self._in_use = self._seen = self._now()

    def applied(self) -> Pipeline:
        pipeline = self._pipeline
        for (route, field, number), digest in self._in_use.items():
            stages = list(getattr(inner := pipeline.at(route), field))
            stages[number] = replace(stages[number], digest=digest)
            changes: dict[str, Any] = {field: tuple(stages)}
            pipeline = pipeline.with_at(route, replace(inner, **changes))
        return pipeline

    def of_measures(self) -> str:
        return " ".join(digest for place, digest in self._in_use.items() if place.is_measure)

    def renew(self) -> list[Place]:
        """The stages before which something has changed. They get new digests."""
        before, self._seen = self._seen, self._now()
        changed = dict(self._seen.items() - before.items())
        self._in_use = self._in_use | changed
        return list(changed)

    def settle(self) -> None:
        """Take the changes so far for the functions' own doing, as when one loads a table."""
        self._seen = self._now()

    def _now(self) -> dict[Place, str]:
        pipeline, setting = self._pipeline, (self._installed, self._pipeline.worker_init)
        return {
            place: digest_of(
                (before, setting),
                pipeline.run_name,
                by_date=True,
                wary=place.is_measure and not place.stage(pipeline).name,
            )
            for place, before in self._before.items()
        }


def _what_lies_before(pipeline: Pipeline) -> Iterator[tuple[Place, Any]]:
    """Results are kept by record, so the order in which those come does not count."""
    for route, inner in pipeline.walk():
        source, transforms = inner.source, inner.sample_transforms
        for n, keep in enumerate(inner.sample_order):
            if isinstance(keep, Keep):
                before = transforms[: keep.tests[-1][1]]
                yield Place(route, "sample_order", n), (source, before, keep.tests)
        for n, stage in enumerate(transforms):
            if stage.kept_under:
                yield Place(route, "sample_transforms", n), (source, transforms[:n])
        for n, stage in enumerate(inner.step_transforms):
            if stage.kept_under:
                before = (*transforms, *inner.step_transforms[:n])
                yield Place(route, "step_transforms", n), (source, before, inner.batch)
