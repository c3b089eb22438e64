"""How a command that fails says so. Any of its words may be a file's name or a signed URL."""

import re
import sys
import traceback

import typer

from feedline.code.causes import without_signatures
from feedline.core.errors import FeedlineError, UsageError
from feedline.core.text import printable
from feedline.storage.names import shown


def report(error: Exception) -> int:
    """Returns the exit code."""
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)  # Only a misuse has one.
        hint = f"\nSee `{context.command_path} --help`." if context else ""
        message, code = without_signatures(error.format_message()) + hint, error.exit_code
    elif isinstance(error, FeedlineError):
        message, code = str(error), 2 if isinstance(error, UsageError) else 1
    else:
        message, code = without_signatures("".join(traceback.format_exception(error))), 1
    # Later lines are indented, so that no name in them can pass for a message.
    lines = printable(_without_secret_arguments(message)).rstrip().replace("\n", "\n  ")
    print(f"feedline: {lines}", file=sys.stderr)
    return code


def _without_secret_arguments(message: str) -> str:
    """A URL in the wrong place is quoted by whatever refuses it, which expects no secrets."""
    for word in sorted(sys.argv[1:], key=len, reverse=True):
        value = re.sub(r"^--[\w-]+=|^-\w", "", word)
        if (safe := shown(value)) != value:
            message = message.replace(value, safe).replace(repr(value)[1:-1], repr(safe)[1:-1])
    return message
