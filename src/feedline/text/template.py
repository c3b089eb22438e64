"""Compiles a chat template, in the dialect of Jinja that models on the hub are written in."""

import datetime
import json
import re
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Marks within a rendered text. They are lone surrogates, which valid text never has.
PLAIN, ANSWER, OPEN, CLOSE = "\ud800", "\ud801", "\ud802", "\ud803"
_NOT_ASCII = re.compile(f"[^\0-~{PLAIN}-{CLOSE}]+")

# Today's date would change the tokens from run to run. Llama's templates default to this one.
_TODAY = datetime.datetime(2024, 7, 26)


class _Generation(Extension):
    """`{% generation %}`, with which a template says what the assistant writes."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_marked"), [], [], body, lineno=line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return OPEN + caller() + CLOSE


def compiled(source: str) -> jinja2.Template:
    """It runs in a sandbox, since it comes with a model."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _date}
    return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent, **options)
    # Escaped here, so that the marks stay as they are.
    return _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text) if ensure_ascii else text


def _date(pattern: str) -> str:
    return _TODAY.strftime(pattern)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
