"""`tokenize`: text or a conversation becomes tokens, with one call for a whole block of texts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from feedline.core import nested
from feedline.core.buffers import Allocate, Array
from feedline.core.errors import SampleError, UsageError
from feedline.core.nested import Columns
from feedline.core.timing import Kind
from feedline.stages.stage import Stage
from feedline.text.encoder import encoder_of, end_token, valid_text
from feedline.text.tokenizer import Tokenizer, tokenizer_of


@dataclass(frozen=True)
class Tokenize(Stage):
    """Replaces a field by `tokens`, and a conversation by `labels` too."""

    tokenizer: Tokenizer
    field: str
    end: int | None  # The token that it appends to a text.
    is_open: bool  # Whether a conversation is left for the assistant to go on with.
    prefix: str
    identity: str  # Of the tokens that it gives, for saved states.

    @classmethod
    def of(cls, given: Any, field: str, eos: Any, prefix: str) -> "Tokenize":
        for name, value in ("field", field), ("prefix", prefix):
            if not isinstance(value, str):
                raise UsageError(f"tokenize got {name}={value!r:.80}. Pass a string.")
        tokenizer = tokenizer_of(given)
        end = end_token(tokenizer, eos)
        terms = (encoder_of(tokenizer).behaviour, end, eos is False, tokenizer.template)
        identity = xxhash.xxh3_64_hexdigest(ascii(terms).encode())
        return cls(tokenizer, field, end, eos is False, prefix, identity)

    def __str__(self) -> str:
        return f"tokenize({self.field!r}, {self.identity})"

    @property
    def needs(self) -> str:
        return self.field

    def keeps(self, field: str | int) -> bool:
        return field not in (self.field, f"{self.prefix}tokens", f"{self.prefix}labels")

    def purpose(self) -> tuple[Kind, str]:
        return "decoding", f"tokenize({self.field!r})"

    def apply(self, columns: Columns, keys: list[int], allocate: Allocate) -> Columns:
        if isinstance(columns, list) and nested.are_alike_dicts(columns):
            columns = nested.by_field(columns)
        values = columns.get(self.field) if isinstance(columns, dict) else None
        if isinstance(values, list) and set(map(type, values)) == {str}:
            return self._replaced(columns, tokens=self._encoded(values))
        return nested.each_row(self._one, nested.rows(columns, len(keys)))

    def _one(self, sample: Any) -> Any:
        value = nested.field_of(sample, self.field)
        if isinstance(value, str | bytes):
            return self._replaced(sample, tokens=self._encoded([valid_text(value)])[0])
        if not isinstance(value, list | tuple | np.ndarray):
            raise SampleError(
                f"field {self.field!r} is {nested.describe(value)}, which cannot be tokenised. Map "
                "it to a text or a list of messages, or leave the sample out with filter."
            )
        from feedline.text.chat import chat_of  # Plain text has no need of Jinja.

        try:
            tokens, labels = chat_of(self.tokenizer).encode(
                value, sample.get("tools"), self.is_open
            )
        except SampleError as error:
            raise SampleError(f"field {self.field!r}: {error}") from None
        return self._replaced(sample, tokens=tokens, labels=labels)

    def _encoded(self, texts: list[Any]) -> list[Array]:
        encoder = encoder_of(self.tokenizer)
        try:
            return encoder.encode(texts, framed=True, end=self.end)
        except MemoryError:
            raise
        except Exception as error:  # The library raises no narrower type, and names no text.
            if len(texts) > 1:
                return nested.each_row(lambda text: self._encoded([text])[0], texts)
            valid_text(texts[0])
            raise SampleError(
                f"field {self.field!r} cannot be tokenised ({error}). Leave it out with filter."
            ) from None

    def _replaced(self, fields: Any, **made: Any) -> dict[Any, Any]:
        result = {name: value for name, value in fields.items() if name != self.field}
        for name, value in made.items():
            if (name := self.prefix + name) in result:
                raise SampleError(
                    f"tokenize adds {name!r}, which the sample has already. Drop that with map, or "
                    f"pass prefix='{self.field}_'."
                )
            result[name] = value
        return result
