"""The name under which a cache or a filter keeps its results for later runs."""

from feedline.core.errors import UsageError
from feedline.core.likeness import outline
from feedline.pipeline.pipeline import Pipeline


def lasting_name(name: object, pipeline: Pipeline, *more: object) -> str | None:
    """The user vouches for their code. All else that decides the samples joins the name."""
    if name is None:
        return None
    if not (isinstance(name, str) and name):
        raise UsageError(
            f"name={name!r} is not allowed. Pass a string, and change it with your code."
        )
    return f"{name!a} {outline((pipeline, more))}"
