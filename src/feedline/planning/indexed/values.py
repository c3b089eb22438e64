"""A field's values where the manifest has them, so that `sample` need read no record."""

from dataclasses import replace

import numpy as np

from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.source import Source
from feedline.planning.manifest import Manifest
from feedline.stages.measure import Keep
from feedline.stages.reorder import Order
from feedline.stages.stage import Route


def by_parts(
    pipeline: Pipeline, keep: Keep, before: Order, manifest: Manifest, route: Route
) -> Keep | None:
    """What measuring would find, if each part has a value of its own, as a class's folder has."""
    (*filters, (_, after)), source = keep.tests, pipeline.source
    if filters or not (keep.measurer.only_compares and isinstance(source, Source)):
        return None
    field = source.field_of_parts(manifest.parts[manifest.numbers_under(route)[0]])
    if field is None or field != keep.measurer.field:
        return None
    if not all(stage.keeps(field) for stage in pipeline.sample_transforms[:after]):
        return None
    parts = manifest.numbers_holding(before.records())
    positions = np.arange(len(parts), dtype=np.uint64)
    return replace(keep, positions=positions, lengths=parts.astype(float))
