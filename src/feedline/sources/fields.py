"""The `fields` option, which several sources share."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.core.errors import UsageError

Fields = Mapping[str, str] | Sequence[str] | None


def stored_names(fields: Any, noun: str, example: Mapping[str, str]) -> dict[str, str] | None:
    """For each of a sample's fields, what it is called in the files; or None for all of them."""
    if fields is None:
        return None
    if isinstance(fields, list | tuple) and all(isinstance(field, str) for field in fields):
        fields = {field: field for field in fields}
    if not (
        isinstance(fields, Mapping)
        and fields
        and all(isinstance(text, str) and text for pair in fields.items() for text in pair)
    ):
        raise UsageError(
            f"fields={fields!r} is not allowed. Pass a list of {noun}, or a dict such as {example}."
        )
    return dict(fields)
