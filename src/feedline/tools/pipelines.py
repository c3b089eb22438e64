"""Finds the pipeline that a command names as `train.py:data` or `package.module:data`."""

import contextlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from feedline.code.causes import without_signatures
from feedline.core.errors import FeedlineError, UsageError
from feedline.dataset.dataset import Dataset

_SCRIPT = "__pipeline__"  # Not "__main__", so that a script's guard keeps it from training.


def load_pipeline(reference: str) -> Dataset:
    """The name may be dotted, and may be that of a function that needs no arguments."""
    place, _, name = reference.rpartition(":")
    is_script = place.endswith(".py")
    if not (_is_dotted_name(name) and (is_script or _is_dotted_name(place))):
        raise UsageError(
            f"{reference!r} names no pipeline. Give a file or a module, and a variable in it, as "
            "in train.py:data or package.module:data."
        )
    found: Any = _run_script(place) if is_script else _import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{place} has no {name}. {_suggestion(found)}")
        found = getattr(found, part)
    if callable(found) and _needs_no_arguments(found):
        with _users_code(place, f"Calling {name}"):
            found = found()
    if not isinstance(found, Dataset):
        raise UsageError(
            f"{reference} gives a {type(found).__name__}. Name a Dataset, or a function that needs "
            "no arguments and returns one."
        )
    return found


def _run_script(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {place}: {error.strerror}. Check the path.") from None
    sys.path.insert(0, str(path.parent))
    module = sys.modules[_SCRIPT] = ModuleType(_SCRIPT)
    module.__file__ = str(path)
    try:
        with _users_code(place, f"Running {place}"):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        # Its functions then travel by value, as a main script's do, and no worker runs it again.
        del sys.modules[_SCRIPT]
    return module


def _import_module(place: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    with _users_code(place, f"Importing {place}"):
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
    raise UsageError(
        f"There is no module {place}. Run this in the folder that holds it, or name its .py file."
    )


@contextlib.contextmanager
def _users_code(place: str, doing: str) -> Iterator[None]:
    arguments, sys.argv = sys.argv, [place]  # Its own parser must not see this command's options.
    try:
        yield
    except SystemExit as error:
        raise FeedlineError(
            f"{doing} ended with exit({error.code!r}). It gets no arguments here: build the "
            "pipeline in a function, and put the rest under `if __name__ == '__main__':`."
        ) from None
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        ours = (__file__, contextlib.__file__, importlib.__file__, "<frozen ")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        text = without_signatures("".join(report.format())).rstrip()
        raise FeedlineError(f"{doing} failed.\n{text}") from None
    finally:
        sys.argv = arguments


def _suggestion(owner: object) -> str:
    variables = getattr(owner, "__dict__", {})
    if names := [name for name, value in variables.items() if isinstance(value, Dataset)]:
        return f"Its datasets are: {', '.join(names)}."
    return "Define it outside any function and outside `if __name__ == '__main__':`."


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _needs_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True
