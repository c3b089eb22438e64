"""The public names, arguments, flags and settings. Programs rely on them, so they may only grow.

After an addition, `python tests/project/test_interface.py` writes interface.txt anew.
"""

import dataclasses
import importlib.util
import inspect
import re
from pathlib import Path

import typer.main

import feedline
from feedline.cli.main import app

PINNED = Path(__file__).parents[1] / "interface.txt"
PROTOCOLS = {"__enter__", "__iter__", "__len__", "__next__"}

MADE_BY_FEEDLINE = {"Dataset", "Preset"}  # Their constructors are private.
OPS = {*feedline.audio.__all__, *feedline.image.__all__}
ONLY_PASSED_ON = {"Recipe", "Streaming", "TrainerMixin", *OPS}
FOR_FRAMEWORKS = {"batch_sampler"}  # It may go when they no longer ask for it.
ABSENT = () if importlib.util.find_spec("torch") else ("feedline.DataLoader",)


def arguments(function):
    signature = inspect.signature(function)
    public = [p for name, p in signature.parameters.items() if name != "self" and name[0] != "_"]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in public]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(kind):
    found = set()
    for base in (base for base in kind.__mro__ if "feedline" in base.__module__):
        found |= {*vars(base), *re.findall(r"\bself\.(\w+)(?:,|:| =)", inspect.getsource(base))}
    if dataclasses.is_dataclass(kind):
        found |= {field.name for field in dataclasses.fields(kind)}
    for name in sorted(found - FOR_FRAMEWORKS):
        if name in PROTOCOLS or not name.startswith("_"):
            value = getattr(kind, name, None)
            yield name + (arguments(value) if callable(value) else "")


def names(module):
    for name in module.__all__:
        if f"{module.__name__}.{name}" in ABSENT:
            continue
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names(value)
            continue
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        yield path + ("" if is_error or name in MADE_BY_FEEDLINE else arguments(value))
        if inspect.isclass(value) and name not in ONLY_PASSED_ON:
            yield from (f"{path}.{member}" for member in members(value))


def statistics():
    stats = feedline.Loader(feedline.source([0]), workers=0).stats()
    return [f"feedline.Loader.stats()[{name!r}]" for name in stats]


def flags():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield " ".join(["feedline", name, *("/".join(p.opts) for p in command.params)])


def settings():
    texts = (path.read_text() for path in Path(feedline.__file__).parent.rglob("*.py"))
    return sorted({name for text in texts for name in re.findall(r"\bFEEDLINE_[A-Z_]+", text)})


def interface():
    return [*names(feedline), "feedline.__version__", *statistics(), *flags(), *settings()]


def test_the_public_interface_is_the_pinned_one():
    pinned = PINNED.read_text().splitlines()
    assert interface() == [line for line in pinned if not line.startswith(ABSENT)]


if __name__ == "__main__":
    PINNED.write_text("\n".join([*interface(), ""]))
