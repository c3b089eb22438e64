"""JSON lines: an object on each line."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from feedline.core.errors import FeedlineError, SampleError
from feedline.core.limits import NESTING
from feedline.core.nested import Columns, each_row
from feedline.formats.lines import Record, TextLines, decode_line
from feedline.formats.nesting import refuse_deep, too_deep
from feedline.formats.refusals import URL_LIST, PastLimitError, wrong_kind
from feedline.formats.slices import Slices
from feedline.storage.compression import SUFFIXES, with_compressed

_ARRAY = re.compile(rb"\[\s*([{\[\]\"\d]|$)")
_decode_object = msgspec.json.Decoder(dict).decode


class JsonLines(TextLines):
    name = "jsonl"
    # A plain `.json` in a folder is more often a description of the data than a part of it.
    suffixes = (
        *with_compressed(".jsonl", ".ndjson", ".jsonlines"),
        *(".json" + end for end in SUFFIXES),
        *("part-*.json", "*-of-*[0-9].json"),
    )
    skips_blanks = True

    def parse(self, records: Sequence[Record] | Slices) -> Columns:
        if isinstance(records, Slices):
            lines, longest = records.strings(), (records.stops - records.starts).max(initial=0)
        else:
            lines = [line for _, line in records]
            longest = max(map(len, lines), default=0)
        deepest = NESTING.value
        with contextlib.suppress(ValueError, RecursionError):
            samples = list(map(_decode_object, lines))
            if longest > 2 * deepest:  # A level takes two brackets.
                refuse_deep(samples, deepest)
            return samples
        return each_row(functools.partial(_sample, deepest), lines)

    def check_head(self, head: bytes, path: str) -> None:
        super().check_head(head, path)
        first, _, rest = head.strip().partition(b"\n")
        first = first.rstrip()
        if first.startswith(b"<") or URL_LIST.match(first):
            raise wrong_kind(path, "JSON lines", head, "Name only the files of data.")
        if _ARRAY.match(first) and not (rest and first.endswith(b"]")):
            raise FeedlineError(
                f"{path} is one JSON array, not an object on each line. Convert it with "
                "`jq -c '.[]'`."
            )
        if first == b"{":
            raise FeedlineError(
                f"{path} is JSON that spreads an object over many lines. Put each on one line "
                "with `jq -c .`, or leave the file out if it only describes the data."
            )


def _sample(deepest: int, line: bytes) -> dict[str, Any]:
    try:
        value = _decode(line)
        refuse_deep([value], deepest)
    except (PastLimitError, RecursionError):
        raise SampleError(f"the line {too_deep()}") from None
    if not isinstance(value, dict):
        raise SampleError(
            f"the line holds {line.strip()[:40]!r}, which is not a JSON object. Write each as "
            '{"name": value}, or read the file with fl.text_lines and map.'
        )
    return value


def _decode(line: bytes) -> Any:
    with contextlib.suppress(ValueError):
        return _decode_object(line)
    # Python writes NaN, Infinity and half a surrogate pair, which strict JSON lacks.
    text = decode_line(line)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}, near {near!r}"
    except ValueError as error:  # Thousands of digits.
        cause = str(error)
    raise SampleError(f"the line is not JSON ({cause}). Write one whole object on each line.")
