"""From a conversation to its tokens, and labels that keep only what the assistant writes.

The text is tokenised whole, so the tokens are those that the model meets in use. Only the template
makes special tokens: one that a message spells is marked PLAIN before the template sees it.

Few templates mark the assistant's turns. In the others, a turn is what changes in the text when
that message is exchanged for another, together with what closes it. This holds for tool calls too,
and for templates that write the last turn differently from the earlier ones.
"""

import bisect
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from feedline.core import nested
from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, SampleError
from feedline.core.padding import IGNORED_LABEL
from feedline.text.encoder import Encoder, valid_text
from feedline.text.template import ANSWER, CLOSE, OPEN, PLAIN, compiled
from feedline.text.tokenizer import Tokenizer

Message = dict[str, Any]
Span = tuple[int, int]

_OTHER_ROLES = {"system", "developer", "user", "tool", "ipython", "function"}
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": ANSWER}
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Chat:
    """A tokenizer with its template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.template:
            raise FeedlineError(
                "tokenize got a list of messages, but the tokenizer has no chat template. Pass a "
                "chat model's name or folder, or a transformers tokenizer with its chat_template."
            )
        try:
            self._template = compiled(tokenizer.template)
        except Exception as error:
            raise FeedlineError(f"The chat template is not valid: {error}. Fix it.") from None
        self._encoder, self._names = Encoder(tokenizer, has_gap=True), dict(tokenizer.names)
        specials = sorted(self._encoder.specials, key=len, reverse=True)
        self._any = "|".join(map(re.escape, specials)) or "(?!)"
        self._spelt, self._special = (
            re.compile(self._any),
            re.compile(f"(?<!{PLAIN})(?:{self._any})"),
        )
        self._beginnings = {name[:n] for name in specials for n in range(1, len(name))}
        self._longest = len(specials[0]) if specials else 0
        self._is_marked = bool(_GENERATION.search(tokenizer.template))

    def encode(self, given: Any, tools: Any, is_open: bool) -> tuple[Array, Array]:
        """If it `is_open` and the assistant is next, the tokens end with the start of its turn."""
        messages, tools = self._messages(given), self._plain(_tools(tools))
        text = self._render(messages, tools, is_open and messages[-1]["role"] != "assistant")
        if self._is_marked:
            text, spans = _without_marks(text)
        else:
            spans = list(self._turns(text, messages, tools))
        return self._labelled(text, spans)

    def _messages(self, given: Any) -> list[Message]:
        messages: list[Any] = self._plain(given)
        for message in messages or [None]:
            if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
                found = nested.describe(message) if messages else "missing"
                raise SampleError(
                    f"a message is {found}. Map it to a text, or to a list of dicts that have "
                    "'role' and 'content'."
                )
            if not message.keys() & {"content", "tool_calls"}:
                raise SampleError(f"a message is {nested.describe(message)}. Give it a 'content'.")
        roles = {message["role"] for message in messages}
        if "assistant" not in roles and not (self._is_marked or roles <= _OTHER_ROLES):
            raise SampleError(
                f"the roles are {sorted(roles)}, so no token would get a label. "
                "Map the model's role to 'assistant', and the person's to 'user'."
            )
        return messages

    def _plain(self, value: Any, key: Any = None, depth: int = 0) -> Any:
        """Only JSON's types reach the template. Parquet has None for other rows' keys."""
        if isinstance(value, str):
            return self._marked_plain(str(valid_text(value)), is_part=key == "text")
        if isinstance(value, Mapping):
            is_data = key == "arguments"  # There, None may be meant.
            return {
                self._plain(name): self._plain(item, key if is_data else name, nested.deeper(depth))
                for name, item in value.items()
                if item is not None or is_data
            }
        if isinstance(value, np.ndarray | np.generic):
            return self._plain(value.tolist(), key, depth)
        if isinstance(value, list | tuple):
            return [self._plain(item, key, nested.deeper(depth)) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise SampleError(f"a message holds a {type(value).__name__}. Map it to text, or drop it.")

    def _marked_plain(self, text: str, is_part: bool) -> str:
        if self._spelt.search(text):
            text = re.sub(f"(?={self._any})", PLAIN, text)
        # The next part of the message might complete a special token.
        for size in range(min(len(text), self._longest), 0, -1) if is_part else ():
            if text[-size:] in self._beginnings:
                return text[:-size] + PLAIN + text[-size:]
        return text

    def _render(self, messages: list[Any], tools: Any = None, is_open: bool = False) -> str:
        try:
            return self._template.render(
                self._names, messages=messages, tools=tools, add_generation_prompt=is_open
            )
        except MemoryError:
            raise
        except Exception as error:  # A template may raise anything that Python does.
            raise SampleError(
                f"the chat template refuses this conversation: {error}. Fix it with map, or leave "
                "it out with filter."
            ) from None

    @functools.cached_property
    def _opening(self) -> str:
        """What the template adds to make the model answer."""
        closed, opened = (self._render([_QUESTION], None, is_open) for is_open in (False, True))
        return opened[_common(closed, opened) :]

    @functools.cached_property
    def _closing(self) -> re.Pattern[str]:
        """What follows an answer, up to the special token at which the model is to stop."""
        after = self._render([_QUESTION, _ANSWER]).rpartition(ANSWER)[2]
        if stop := self._special.search(after):
            return re.compile(f"{re.escape(after[: stop.start()])}(?:{self._any})")
        return re.compile(re.escape(after))

    def _turns(self, text: str, messages: list[Message], tools: Any) -> Iterator[Span]:
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            span = None
            if message.get("tool_calls"):  # How their results are written may depend on them.
                head = self._render(messages[: number + 1], tools)
                span = self._written(head, messages[: number + 1], number, tools)
                span = span if text.startswith(head[: span[1]]) else None
            start, stop = span or self._written(text, messages, number, tools)
            if number and self._opening and not text.endswith(self._opening, 0, start):
                # The model also writes what the template puts between the opening and the answer.
                prompt = self._render(messages[:number], tools, is_open=True)
                start = min(start, len(prompt)) if text.startswith(prompt) else start
            closing = self._closing.match(text, stop)
            yield start, closing.end() if closing else stop

    def _written(self, text: str, messages: list[Message], number: int, tools: Any) -> Span:
        """What changes in these messages' text if one of them is exchanged."""
        is_in_parts = isinstance(messages[number].get("content"), list)
        content = [{"type": "text", "text": ANSWER}] if is_in_parts else ANSWER
        exchanged = [*messages[:number], {**_ANSWER, "content": content}, *messages[number + 1 :]]
        if ANSWER not in (other := self._render(exchanged, tools)):
            raise SampleError(
                f"the chat template leaves out message {number}, the assistant's. Fix the "
                "conversation, or mark the turns in the template with {% generation %}."
            )
        start = _common(text, other)
        return start, len(text) - _common(text[start:][::-1], other[start:][::-1])

    def _labelled(self, text: str, spans: list[Span]) -> tuple[Array, Array]:
        encoder, found = self._encoder, list(self._special.finditer(text))
        specials = [encoder.specials[match[0]] for match in found]
        starts, stops = [0, *(m.end() for m in found)], [*(m.start() for m in found), len(text)]

        def stretch(number: int, stop: int) -> str:
            """Of the text that follows so many special tokens, as the tokenizer is to see it."""
            piece = text[starts[number] : stop].replace(PLAIN, "")
            if stop >= stops[number] and number < len(found) and specials[number].lstrip:
                piece = piece.rstrip()
            if not number:
                return piece
            return encoder.gap + (piece.lstrip() if specials[number - 1].rstrip else piece)

        # A place in the text is found among the tokens by tokenising its stretch up to there.
        edges = [(bisect.bisect_right(starts, at) - 1, at) for span in spans for at in span]
        whole = "".join(stretch(number, stop) for number, stop in enumerate(stops))
        heads = [stretch(number, min(at, stops[number])) for number, at in edges]
        tokens, *encoded = encoder.encode([whole, *heads], framed=False)
        gaps = np.flatnonzero(tokens == encoder.gap_id).tolist()
        if len(gaps) != len(found):
            raise SampleError(f"a message holds {encoder.gap}, which is reserved. Take it out.")
        firsts, lasts = [0, *gaps], [*gaps, len(tokens)]
        places: list[int] = []
        for (number, at), head in zip(edges, encoded, strict=True):
            if len(places) % 2 == 0:  # A token that lies across an edge belongs to the turn.
                size = _common(head.tobytes(), tokens[firsts[number] :][: len(head)].tobytes()) // 4
                places.append(firsts[number] + size)
            else:
                places.append(min(firsts[number] + len(head), lasts[number]) + (at > stops[number]))
        tokens[gaps] = [special.id for special in specials]
        labels = np.full_like(tokens, IGNORED_LABEL)
        for start, stop in zip(places[::2], places[1::2], strict=True):
            labels[start:stop] = tokens[start:stop]
        return tokens, labels


chat_of = functools.lru_cache(maxsize=8)(Chat)


def _tools(tools: Any) -> Any:
    """Tables often hold them as JSON text, since their schemas differ."""
    try:
        return msgspec.json.decode(tools) if tools and isinstance(tools, str) else tools
    except (msgspec.DecodeError, UnicodeError):
        raise SampleError("its 'tools' are not JSON. Map them to a list, or drop them.") from None


def _without_marks(text: str) -> tuple[str, list[Span]]:
    pieces = re.split(f"[{OPEN}{CLOSE}]", text)
    ends = np.cumsum([len(piece) for piece in pieces]).tolist()
    return "".join(pieces), list(zip(ends[:-1:2], ends[1::2], strict=True))


def _common(first: Any, second: Any) -> int:
    """How far two strings are the same."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
