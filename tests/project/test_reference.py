"""Every public name has a docstring, and the reference is made from those.

On that page, a comment names what the section below it describes, and the rest is written by hand.
After a docstring has changed, `make reference` fills the sections in again.
"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

import feedline as fl

ROOT = Path(__file__).resolve().parents[2]
(PAGE,) = ROOT.glob("docs/**/reference.md")
SECTION = re.compile(r"(<!-- From the docstrings of (.*?) -->\n).*?(<!-- End -->)", re.DOTALL)

# test_interface.py keeps this equal to the code.
INTERFACE = (ROOT / "tests" / "interface.txt").read_text().splitlines()
PUBLIC = {
    line.removeprefix("feedline.").partition("(")[0]: "(" in line
    for line in [*INTERFACE, "feedline.presets.Recipe.__call__()"]
    if line.startswith("feedline.") and "()[" not in line and "__version__" not in line
}
PROTOCOLS = {
    "__call__": "{}(...)",
    "__enter__": "with {}:",
    "__iter__": "iter({})",
    "__len__": "len({})",
    "__next__": "next({})",
}


class Docstring(NamedTuple):
    text: str
    arguments: dict[str, str]
    attributes: dict[str, str]


def find(name):
    """None for an attribute, which only an instance has."""
    value = fl
    for part in name.split("."):
        value = getattr(value, part, None)
    return value


def docstring(name):
    value = find(name)
    whole = inspect.cleandoc(value.__doc__ or "")  # Not an inherited one.
    if isinstance(value, fl.presets.Recipe):  # Each ends with the one that they have in common.
        whole = whole.removesuffix(inspect.getdoc(value.__call__))
    text, *rest = re.split(r"\n\n(Args|Attributes):\n", whole)
    lists = {
        title: dict(line.split(": ", 1) for line in re.sub(r"\n +", " ", body).splitlines())
        for title, body in zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True)
    }
    return Docstring(text.strip(), lists.get("Args", {}), lists.get("Attributes", {}))


def parameters(name):
    found = inspect.signature(find(name)).parameters.values() if PUBLIC[name] else ()
    return [p.replace(annotation=p.empty) for p in found if p.name != "self" and p.name[0] != "_"]


def spelling(name):
    """As a program would write it, such as `fl.mix`, `data.shuffle` or `len(data)`."""
    owner, _, member = name.rpartition(".")
    if owner not in PUBLIC or inspect.ismethod(find(name)):
        return f"fl.{name}"
    instance = "data" if owner == "Dataset" else owner.rpartition(".")[2].lower()
    return PROTOCOLS.get(member, f"{{}}.{member}").format(instance)


def signature(name):
    arguments = str(inspect.Signature(parameters(name))).replace("'", '"')
    arguments = arguments.replace("<factory>", "...").replace(f"(0.75, {4 / 3})", "(3/4, 4/3)")
    call = spelling(name).removesuffix("(...)") + arguments
    return textwrap.fill(call, 88, subsequent_indent="    ", break_long_words=False)


def table(titles, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [titles, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---|---|", *(f"| {line} |" for line in lines[1:])])


def entry(name):
    text, arguments, attributes = docstring(name)
    yield f"### `{spelling(name)}`"
    if arguments:
        yield f"```py\n{signature(name)}\n```"
    yield text
    for title, meanings in (("Argument", arguments), ("Attribute", attributes)):
        if meanings:
            yield table((title, "Meaning"), [(f"`{n}`", said) for n, said in meanings.items()])


def overview(names):
    for name in names:
        anchor = re.sub(r"[^\w ]", "", spelling(name)).lower().replace(" ", "-")
        yield f"[`{spelling(name)}`](#{anchor})", docstring(name).text.partition("\n")[0]


def below(owner):
    """A name, and all that the class or module of that name holds, in the order of the code."""

    def line(name):
        value = find(name)
        function = getattr(value, "fget", None) or getattr(value, "func", value)  # Of a property.
        return function.__code__.co_firstlineno

    inside = [name for name in PUBLIC if name.rpartition(".")[0] == owner and find(name)]
    inside = sorted(inside, key=line) if owner in PUBLIC else inside
    return [owner] * (owner in PUBLIC) + [each for name in inside for each in below(name)]


def described(listed):
    return [name for owner in listed.split() for name in below(owner)]


def filled(page):
    def section(match):
        names = described(match[2])
        parts = [table(("Name", "What it does"), overview(names))] * (len(names) > 8)
        parts += [part for name in names for part in entry(name)]
        return "\n".join([match[1], *(f"{part}\n" for part in parts), match[3]])

    return SECTION.sub(section, page)


@pytest.fixture(autouse=True, scope="module")
def with_every_name():
    pytest.importorskip("torch")  # For DataLoader.


def test_every_public_name_and_argument_is_described_in_sentences():
    for name in PUBLIC:
        owner, _, member = name.rpartition(".")
        if find(name) is None:
            assert member in docstring(owner).attributes, name
            continue
        text, arguments, attributes = docstring(name)
        if not isinstance(find(name), fl.presets.Recipe):
            assert list(arguments) == [parameter.name for parameter in parameters(name)], name
        for said in (text.partition("\n")[0], text, *arguments.values(), *attributes.values()):
            assert said.endswith("."), (name, said)


def test_the_reference_has_each_name_and_setting_once_and_is_up_to_date():
    page = PAGE.read_text()
    names = [name for _, listed, _ in SECTION.findall(page) for name in described(listed)]
    assert sorted(names) == sorted(name for name in PUBLIC if find(name))
    settings = set(re.findall(r"\bFEEDLINE_\w+", page))
    assert settings == {line for line in INTERFACE if line.startswith("FEEDLINE_")}
    assert filled(page) == page, "Run `make reference`."


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
