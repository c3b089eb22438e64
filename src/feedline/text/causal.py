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
    """Return a function that turns a packed batch into the arguments of a causal language model.

    Pass it to `map` after `pack` and `batch`. The batch then has `input_ids`, `labels`,
    `position_ids` and the documents' bounds for flash attention. With a transformers model such as
    Llama, `model(**batch)` lets no document attend to another or be trained to predict it.

    Args:
        shift: If true, the batch has `inputs` and `targets` in place of `input_ids` and `labels`,
            for a model that does not shift its labels itself.
    """
    one_of("shift", shift, (True, False))

    def causal_lm(batch: Any) -> dict[str, Any]:
        name = _tokens_field(batch)
        batch.pop(VALID, None)  # Such rows have no segments, and so no loss.
        rest = {n: v for n, v in batch.items() if n not in (name, "positions")}
        tokens, segments = np.asarray(batch[name], np.int64), np.asarray(rest.pop("segment_ids"))
        # With any mask, transformers stops looking for documents in the positions.
        mask = rest.pop("attention_mask", None)
        if mask is not None and not np.asarray(mask)[segments > 0].all():
            raise ValueError(
                "attention_mask shows padding within the documents. Tokenize them without padding"
            )
        is_first = np.ones(segments.shape, bool)
        np.not_equal(segments[:, 1:], segments[:, :-1], out=is_first[:, 1:])
        starts = np.flatnonzero(is_first)
        # With one more, so that the targets are the same array, one place on.
        flat = np.append(np.asarray(rest.pop("labels", tokens), np.int64), IGNORED_LABEL)
        flat[starts] = IGNORED_LABEL
        labels = flat[:-1].reshape(tokens.shape)
        if not segments.ravel()[starts].all():
            labels[segments == 0] = IGNORED_LABEL
        rest |= _boundaries(starts, tokens.shape)
        if shift:  # A row's first label is ignored, and so suits the last token of the row before.
            return {"inputs": tokens, "targets": flat[1:].reshape(tokens.shape), **rest}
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


def _boundaries(starts: Array, shape: tuple[int, ...]) -> dict[str, Any]:
    """Positions, which most kinds of attention go by, and the offsets that flash kernels need."""
    bounds = np.append(starts, shape[0] * shape[1]).astype(np.int32)
    lengths, counting = np.diff(bounds), np.arange(shape[1])
    positions = np.concatenate([counting[:length] for length in lengths.tolist()])
    return {
        "position_ids": positions.reshape(shape),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
    }
