"""Runs a tokenizer on text in which nothing counts as a special token.

Release 0.x of tokenizers, which transformers needs, and the much faster 1.x are called differently.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from feedline.core.buffers import Array
from feedline.core.errors import SampleError, UsageError
from feedline.text.tokenizer import Tokenizer

_GROUP = 1 << 20  # Characters in one call, since the library holds 100 bytes for each token.
_USUAL_ENDS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "<EOS>"}
_PROBE = " The naïve CAFÉ's 12345 ﬁsh,\tdon't\n\n  swim: 你好 🙂 x_y=f(z); "


class Special(NamedTuple):
    id: int
    lstrip: bool  # Whether it takes the white space before it.
    rstrip: bool


class Encoder:
    """With `has_gap`, the text `gap` becomes the token `gap_id`, to hold a special one's place."""

    def __init__(self, tokenizer: Tokenizer, has_gap: bool = False) -> None:
        import tokenizers

        definition = msgspec.json.decode(tokenizer.definition)
        self.specials = {
            each["content"]: Special(each["id"], each["lstrip"], each["rstrip"])
            for each in definition.get("added_tokens") or ()
            if each["special"]
        }
        self.gap = f"<{xxhash.xxh3_64_hexdigest(tokenizer.definition)}>"
        _hide_specials(definition, self.specials, self.gap)
        library: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
        if has_gap:
            library.add_tokens([tokenizers.AddedToken(self.gap, normalized=False, special=False)])
        self._is_compiled = hasattr(library, "compile")
        if self._is_compiled:
            library = library.compile()
            self._encode = functools.partial(library.encode_batch, encode_special_tokens=True)
        else:
            library.encode_special_tokens = True
            self._encode = library.encode_batch_fast
        self._library, self.gap_id = library, library.token_to_id(self.gap)

    def encode(self, texts: Sequence[str], framed: bool, end: int | None = None) -> list[Array]:
        """If `framed`, with the tokens that the tokenizer puts around a text. Then comes `end`."""
        results = []
        for group in _groups(texts):
            for each in self._encode(group, add_special_tokens=framed):
                ids = np.from_dlpack(each.ids_dlpack) if self._is_compiled else each.ids
                tokens = np.empty(len(ids) + (end is not None), np.int32)
                tokens[: len(ids)] = ids
                if end is not None:
                    tokens[-1] = end
                results.append(tokens)
        return results

    def id_of(self, token: str) -> int | None:
        special = self.specials.get(token)
        return special.id if special else self._library.token_to_id(token)

    def has(self, token: int) -> bool:
        return 0 <= token < 2**31 and self._library.id_to_token(token) is not None

    @functools.cached_property
    def behaviour(self) -> bytes:
        """A digest that, unlike the definition's text, stays the same in the library's releases."""
        hidden = _hidden_names(self.specials, self.gap).values()
        vocabulary = self._library.get_vocab()
        for name in hidden:
            vocabulary.pop(name, None)
        vocabulary |= {name: special.id for name, special in self.specials.items()}
        known = [word for word in sorted(vocabulary)[::97] if word.isalnum()]
        try:
            (tokens,) = self.encode([" ".join([_PROBE, *known])], framed=True)
        except Exception:  # It has no token for unknown text.
            tokens = np.empty(0)
        return xxhash.xxh3_128_digest(
            msgspec.json.encode((vocabulary, tokens.tolist()), order="sorted")
        )


@functools.lru_cache(maxsize=8)
def encoder_of(tokenizer: Tokenizer) -> Encoder:
    """One for a process, since it is slow to load, and learns the words that it meets."""
    try:
        return Encoder(tokenizer)
    except ImportError:
        raise
    except Exception as error:  # The library raises no narrower type.
        raise UsageError(
            f"The tokenizer cannot be loaded ({error}). Check its file, and that every machine "
            "has the same release of tokenizers."
        ) from None


def decoder_of(tokenizer: Tokenizer) -> Callable[[list[int]], str]:
    """From tokens back to text, with the special ones spelt out."""
    import tokenizers

    library: Any = tokenizers.Tokenizer.from_str(tokenizer.definition.decode())
    library = library.compile() if hasattr(library, "compile") else library
    return functools.partial(library.decode, skip_special_tokens=False)


def end_token(tokenizer: Tokenizer, eos: Any) -> int | None:
    """The token to append for an argument `eos`, unless the tokenizer appends it by itself."""
    if eos is False:
        return None
    encoder, name = encoder_of(tokenizer), dict(tokenizer.names).get("eos_token")
    own = _own_end(encoder)
    if eos is True and not name:
        known = encoder.specials or [
            name for name in _USUAL_ENDS if encoder.id_of(name) is not None
        ]
        usual = [name for name in known if name in _USUAL_ENDS]
        if own is not None:
            return None
        if len(usual) != 1:
            raise UsageError(
                "The tokenizer does not say which token ends a document. Its special tokens start "
                f"with {list(encoder.specials)[:8]}. Pass that token or its id as eos=, or pass "
                "eos=False."
            )
        (name,) = usual
    wanted = name if eos is True else eos
    found = encoder.id_of(wanted) if isinstance(wanted, str) else wanted
    if not isinstance(found, int | np.integer) or not encoder.has(int(found)):
        raise UsageError(
            f"eos={wanted!r} is not a token of this tokenizer. Pass True, False, a token or its id."
        )
    return None if found == own else int(found)


def _own_end(encoder: Encoder) -> int | None:
    """What the tokenizer puts after a text, as T5's and BERT's do."""
    text = next((word for word in ("a", "0") if encoder.id_of(word) is not None), "a")
    try:
        (bare,), (framed,) = (encoder.encode([text], framed) for framed in (False, True))
    except Exception:  # It has no token for unknown text.
        return None
    return int(framed[-1]) if len(bare) and framed[-1] != bare[-1] else None


def _hidden_names(specials: dict[str, Special], gap: str) -> dict[str, str]:
    return {name: f"{gap[:-1]}:{each.id}>" for name, each in specials.items() if len(name) > 1}


def _hide_specials(definition: dict[str, Any], specials: dict[str, Special], gap: str) -> None:
    """Models other than BPE look text up in their vocabulary, and would find them there too."""
    model, names = definition["model"], _hidden_names(specials, gap)
    if "merges" in model:
        return
    if isinstance(vocabulary := model["vocab"], dict):
        model["vocab"] = {names.get(word, word): number for word, number in vocabulary.items()}
    else:
        model["vocab"] = [(names.get(word, word), score) for word, score in vocabulary]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    for each in definition.get("added_tokens") or ():
        each["content"] = names.get(each["content"], each["content"])


def _groups(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    start = size = 0
    for stop, text in enumerate(texts, 1):
        if (size := size + len(text)) >= _GROUP or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0


def valid_text(text: str | bytes) -> str:
    try:
        if isinstance(text, bytes):
            return text.decode("utf-8-sig")
        if not text.isascii():
            text.encode()
    except UnicodeError as error:
        raise SampleError(
            f"the text is not valid Unicode ({error}). Fix it with map, or leave it out."
        ) from None
    return text
