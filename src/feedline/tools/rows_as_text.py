"""Shows rows of tokens: where each document lies, and what the loss ignores."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.core.buffers import Array
from feedline.core.padding import IGNORED_LABEL, VALID
from feedline.core.text import counted
from feedline.dataset.dataset import Dataset
from feedline.stages.tokenize import Tokenize
from feedline.text.encoder import decoder_of
from feedline.text.tokenizer import tokenizer_of
from feedline.tools.terminal import say, say_columns

Decode = Callable[[list[int]], str]
Sample = Mapping[str, Any]

_TOKENS = ("tokens", "input_ids", "inputs")
_HEAD, _TAIL, _NUMBERS, _LINES = 60, 30, 6, 24


def decoder(data: Dataset, name: str | None) -> Decode | None:
    """Of the tokenizer that is named, or else of the pipeline's own."""
    stages = (stage for _, inner in data._pipeline.walk() for stage in inner.sample_transforms)
    own = next((stage.tokenizer for stage in stages if isinstance(stage, Tokenize)), None)
    tokenizer = tokenizer_of(name) if name else own
    return decoder_of(tokenizer) if tokenizer else None


def can_show(sample: Sample, decode: Decode | None) -> bool:
    is_packed = "segment_ids" in sample or "position_ids" in sample
    return _tokens_field(sample) is not None and (is_packed or decode is not None)


def say_rows(samples: Sequence[Sample], decode: Decode | None, left: Sequence[str]) -> None:
    """`left` has the fields whose padding comes first."""
    for number, sample in enumerate(samples):
        name = _tokens_field(sample)
        assert name is not None
        tokens, learnt = sample[name], _learnt(sample, name)
        documents = _documents(sample, name, name in left, learnt)
        facts = [counted(len(set(documents.tolist()) - {0}), "document")]
        if learnt is not None:
            facts.append(f"loss on {learnt.sum():,} of {counted(len(tokens), 'token')}")
        say(f"Row {number}: {', '.join(facts)}{'' if sample.get(VALID, True) else ' (a filler)'}")
        lines = list(_lines(tokens, documents, learnt, decode))
        say_columns(lines[:_LINES], indent="  ")
        if len(lines) > _LINES:
            say(f"  and {counted(len(lines) - _LINES, 'more line')}")
    if decode is None:
        say("", "To see the tokens as text, pass --tokenizer NAME.")


def _tokens_field(sample: Sample) -> str | None:
    def is_row(value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"

    return next((name for name in _TOKENS if is_row(sample.get(name))), None)


def _beside(sample: Sample, field: str, name: str) -> Any:
    value = sample.get(field)
    return value if getattr(value, "shape", None) == sample[name].shape else None


def _learnt(sample: Sample, name: str) -> Array | None:
    """Whether the model is trained to predict each token."""
    if (targets := _beside(sample, "targets", name)) is not None:
        return np.append(False, targets[:-1] != IGNORED_LABEL)
    labels = _beside(sample, "labels", name)
    return None if labels is None else np.asarray(labels != IGNORED_LABEL)


def _documents(sample: Sample, name: str, is_left: bool, learnt: Array | None) -> Array:
    """Each token's, from 1. Padding has 0."""
    tokens = sample[name]
    if (segments := _beside(sample, "segment_ids", name)) is not None:
        return np.asarray(segments)
    if (positions := _beside(sample, "position_ids", name)) is not None:
        documents = np.cumsum(np.append(True, positions[1:] == 0))
        last = documents == documents[-1]  # causal_lm makes a document of the padding.
        if (
            learnt is not None
            and not learnt[last].any()
            and last.sum() > 1 == len(set(tokens[last]))
        ):
            documents[last] = 0
        return documents
    real = np.arange(len(tokens)) < sample.get(f"{name}_length", len(tokens))
    return np.asarray(real[::-1] if is_left else real, int)


def _lines(
    tokens: Array, documents: Array, learnt: Array | None, decode: Decode | None
) -> Iterator[tuple[str, ...]]:
    kinds = [""] * len(tokens) if learnt is None else np.where(learnt, "learnt", "ignored").tolist()
    start, before = 0, None
    for (document, kind), run in itertools.groupby(zip(documents.tolist(), kinds, strict=True)):
        stop = start + len(list(run))
        title = "" if document == before else f"document {document}" if document else "padding"
        text = _shown(tokens[start:stop].tolist(), decode) if document else ""
        yield title, f"{start}:{stop}", kind, text
        start, before = stop, document


def _shown(tokens: list[int], decode: Decode | None) -> str:
    if decode is None or not 0 <= min(tokens) <= max(tokens) < 2**31:
        ends = [*tokens[:_NUMBERS], "...", *tokens[-_NUMBERS:]]
        return f"[{' '.join(map(str, ends if len(ends) < len(tokens) else tokens))}]"
    if len(text := decode(tokens)) <= _HEAD + _TAIL:
        return repr(text)
    return f"{text[:_HEAD]!r} ... {text[-_TAIL:]!r}"
