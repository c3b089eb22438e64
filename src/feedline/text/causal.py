"""From packed rows to what a causal language model takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.errors import one_of
from feedline.core.nested import describe
from feedline.core.padding import IGNORED_LABEL, VALID

_TOKENS = ("input_ids", "tokens")


def causal_lm(shift: bool = False) -> Callable[[Any], dict[str, Any]]:
    """A function to `map` over packed batches, so that documents stay apart in `model(**batch)`.

    No document attends to another, or is trained to predict it. With `shift`, the batch has
    `inputs` and `targets`, for a model that does not shift its labels itself.
    """
    one_of("shift", shift, (True, False))

    def causal_lm(batch: Any) -> dict[str, Any]:
        name = _tokens_field(batch)
        batch.pop(VALID, None)  # Such rows have no segments, and so no loss.
        rest = {n: v for n, v in batch.items() if n not in (name, "positions")}
        tokens, segments = np.asarray(batch[name], np.int64), np.asarray(rest.pop("segment_ids"))
        # With any mask, transformers stops looking for documents in the positions.
        if not np.asarray(rest.pop("attention_mask", segments))[segments > 0].all():
            raise ValueError(
                "attention_mask shows padding within the documents. Tokenize them without padding"
            )
        is_first = np.diff(segments, prepend=-1) != 0
        labels = np.asarray(rest.pop("labels", tokens), np.int64)
        labels = np.where(is_first | (segments == 0), IGNORED_LABEL, labels)
        rest |= _boundaries(is_first)
        if shift:  # A row's first label is ignored, and so suits its last token too.
            return {"inputs": tokens, "targets": np.roll(labels, -1, axis=1), **rest}
        # A cache would have the same effect as a mask.
        return {"input_ids": tokens, "labels": labels, **rest, "use_cache": False}

    return causal_lm


def _tokens_field(batch: Any) -> str:
    fields = batch if isinstance(batch, Mapping) else {}
    if np.ndim(fields.get("segment_ids", 0)) != 2:
        raise ValueError(
            f"it needs a batch of packed rows, and got {describe(batch)}. Call it after pack and "
            "batch"
        )
    if len(names := [name for name in _TOKENS if name in fields]) != 1:
        raise ValueError(
            f"it needs the tokens in one of the fields {_TOKENS}, and got {describe(batch)}. "
            "Rename or drop a field with map"
        )
    return names[0]


def _boundaries(is_first: Array) -> dict[str, Any]:
    """Positions, which most kinds of attention go by, and the offsets that flash kernels need."""
    starts = np.flatnonzero(is_first)
    bounds = np.append(starts, is_first.size).astype(np.int32)
    lengths = np.diff(bounds)
    positions = np.arange(is_first.size) - starts.repeat(lengths)
    return {
        "position_ids": positions.reshape(is_first.shape),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
    }
