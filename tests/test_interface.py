"""The public names, arguments and flags. Programs rely on them, so a line may only be extended.

After an addition, `python tests/test_interface.py` writes interface.txt anew.
"""

import inspect
from pathlib import Path

import typer.main

import feedline
from feedline.cli.main import app

PINNED = Path(__file__).with_name("interface.txt")
PROTOCOLS = {"__enter__", "__iter__", "__len__", "__next__"}


def arguments(function):
    signature = inspect.signature(function)
    public = [p for name, p in signature.parameters.items() if name != "self" and name[0] != "_"]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in public]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(kind):
    for name, value in inspect.getmembers(kind):
        is_ours = any(name in vars(base) and "feedline" in base.__module__ for base in kind.__mro__)
        if is_ours and (name in PROTOCOLS or not name.startswith("_")):
            yield name + (arguments(value) if callable(value) else "")


def names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names(value)
            continue
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        yield path + ("" if is_error else arguments(value))
        # An op is only made and passed on.
        if inspect.isclass(value) and module is not feedline.image:
            yield from (f"{path}.{member}" for member in members(value))


def flags():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield " ".join(["feedline", name, *("/".join(p.opts) for p in command.params)])


def interface():
    return [*names(feedline), *flags()]


def test_the_public_interface_is_the_pinned_one():
    assert interface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join([*interface(), ""]))
