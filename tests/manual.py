"""Reads the manual's pages, and runs their Python examples. As a program, it runs one page.

A page's examples run in order and share their names, in a folder of small generated files. What an
example takes for granted comes from its section's entry in `manual_scenes.py`. Two kinds of comment
state a result, which is checked: one after `print(...)`, and one like `image: uint8 (64, 3)`.
"""

import ast
import contextlib
import functools
import io
import re
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

import feedline as fl
from manual_scenes import SCENES, STAND_INS, Stage

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_STATED_ARRAY = re.compile(r'(?:(\w+)"?: )?\b((?:u?int|float)\d+) (\([\d, ]*\))')
_STATED_OUTPUT = re.compile(r"^ *print\(.*\)  # (.*)$", re.MULTILINE)
_ELSEWHERE = re.compile(r"\w://(?!127\.0\.0\.1:)|:50050")


class Block(NamedTuple):
    section: str  # As in "loader.md#epochs".
    line: int
    language: str
    text: str

    @property
    def is_run(self):
        return not re.match(r"#.*\bNot run\b", self.text)


@functools.cache
def tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text())


def sections(path):
    """Each token, with the anchor that GitHub gives the heading above it."""
    anchor, seen, every = "", [], tokens(path)
    for number, token in enumerate(every):
        if token.type == "heading_open":
            name = re.sub(r"[^\w\- ]", "", every[number + 1].content.lower()).replace(" ", "-")
            anchor = f"{name}-{seen.count(name)}" if name in seen else name
            seen.append(name)
        yield anchor, token


def inline(path, kind):
    return [each for token in tokens(path) for each in token.children or () if each.type == kind]


def blocks(page, *languages):
    return [
        Block(f"{page}#{anchor}", token.map[0] + 1, token.info, token.content)
        for anchor, token in sections(PAGES[page])
        if token.type == "fence" and token.info in languages
    ]


def arrays_in(value, name=None):
    """The name, type and shape of each array, as a comment would state them."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in arrays_in(item, key)}
    if isinstance(value, tuple):
        return {found for item in value for found in arrays_in(item)}
    if isinstance(value, type) or not (hasattr(value, "dtype") and hasattr(value, "__len__")):
        return set()
    stated = (str(value.dtype).removeprefix("torch."), str(tuple(value.shape)))
    return {(name, *stated), ("", *stated)}


def execute(block, text, names):
    """Runs the text, and gives the values that it names or leaves unnamed."""
    tree = ast.increment_lineno(ast.parse(text), block.line)
    file, before, values = str(PAGES[block.section.partition("#")[0]]), dict(names), {}
    for statement in tree.body:
        if isinstance(statement, ast.Expr):
            code = compile(ast.Expression(statement.value), file, "eval")
            values[statement.lineno] = eval(code, names)
        else:
            exec(compile(ast.Module([statement], []), file, "exec"), names)
    return values | {name: new for name, new in names.items() if new is not before.get(name)}


def run_block(block, stage):
    """Gives the lines that it printed."""
    where, text = f"{block.section}, line {block.line}", block.text
    for old, new in {**STAND_INS, **stage.stand_ins}.items():
        text = text.replace(old, new)
    text = re.sub(r'"[\w.-]+:50050"', lambda _: repr(stage.service), text)
    assert not _ELSEWHERE.search(ast.unparse(ast.parse(text))), f"{where} would leave this host"

    with contextlib.redirect_stdout(io.StringIO()) as output:
        values = execute(block, text, stage.names)
    for name, value in values.items():
        if isinstance(value, fl.Dataset):  # Building one proves little, since it reads nothing.
            with fl.Loader(value, workers=0) as loader:
                values[name] = next(iter(loader))
        elif isinstance(value, fl.Loader):
            stage.enter(value)

    printed = _STATED_OUTPUT.findall(text)
    assert not printed or output.getvalue().splitlines() == printed, (where, output.getvalue())
    comments = " ".join(re.findall("#.*", text))
    found = arrays_in(values)
    for stated in _STATED_ARRAY.findall(comments):
        assert stated in found, f"{where} states {stated}, but has {found}"
    return output.getvalue().splitlines()


def run_page(page, service=None):
    """The working directory must hold `manual_scenes.write_files`'s files."""
    examples = [block for block in blocks(page, "python") if block.is_run]
    names = {"__name__": "example", "fl": fl}
    for section in dict.fromkeys(block.section for block in examples):
        with contextlib.ExitStack() as stack:
            commands = [b.text for b in blocks(page, "sh") if b.section == section]
            stage = Stage(names, {}, commands, service, stack.enter_context)
            with SCENES.get(section, contextlib.nullcontext)(stage):
                for block in examples:
                    if block.section == section:
                        stage.again = functools.partial(run_block, block, stage)
                        stage.again()


if __name__ == "__main__":
    run_page(*sys.argv[1:])
