"""The manual's examples run, its commands parse, its links lead somewhere, and its names exist."""

import ast
import functools
import re
import shlex
import tomllib
from urllib.parse import unquote, urlsplit

import pytest
import typer.main

import feedline as fl
import manual
from feedline.cli.main import app
from manual import PAGES, ROOT, blocks, inline
from manual_scenes import SCENES, write_files

WITH_TORCH = {
    "frameworks.md",
    "images.md",
    "language-models.md",
    "moving.md",
    "presets.md",
    "quickstart.md",
    "streams.md",
    "torch.md",
}
WITH_RAY = {"deployment.md"}  # test_ray.py runs it, on the cluster that it has.
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") and page not in WITH_RAY]

# test_interface.py keeps this equal to the code.
INTERFACE = (ROOT / "tests" / "interface.txt").read_text().splitlines()
SETTINGS = {line for line in INTERFACE if line.startswith("FEEDLINE_")}
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_a_pages_examples_run(page, files, service, start_with, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")  # One worker for a loader, on any machine.
    monkeypatch.chdir(files)
    if page in WITH_TORCH:
        program = start_with("torch", manual.__file__, page, service)
        output = program.communicate()[0]
        assert program.returncode == 0, output
    else:
        manual.run_page(page, service)


@pytest.mark.parametrize(
    "text",
    [
        "print(1 + 1)  # 3",
        "data = fl.source(range(8)).batch(4)  # int64 (8,)",
        "data = fl.arrays({'a': [1, 2]}).batch(2)  # b: int64 (2,)",
        "data = fl.jsonl('gs://bucket/')",
    ],
)
def test_a_wrong_example_is_caught(text):
    with pytest.raises(AssertionError):
        stage = manual.Stage({"fl": fl}, {}, [], None, None)
        manual.run_block(manual.Block("README.md#", 1, "python", text), stage)


def test_examples_that_are_not_run_compile_and_no_scene_is_left_over():
    examples = [block for page in PAGES for block in blocks(page, "python")]
    for block in examples:
        ast.parse(block.text, block.section)
    assert set(SCENES) <= {block.section for block in examples if block.is_run}


def command_lines(page):
    """Each use of the command, and whether it is whole. In a sentence it may be only named."""
    for block in blocks(page, "sh", "bash", "console"):
        start = r"^\$ " if block.language == "console" else r'(?:^|^\$ |"exec )'
        for line in re.findall(rf"{start}feedline ([^\"&\n]*)", block.text, re.MULTILINE):
            yield shlex.split(re.sub(r"\\?\$\w+", "1", line), comments=True), True
    for block in blocks(page, "yaml"):
        for words in re.findall(r"command: \[feedline, (.*)\]", block.text):
            yield words.replace('"', "").split(", "), True
    for code in inline(PAGES[page], "code_inline"):
        if code.content.startswith("feedline "):
            yield shlex.split(code.content)[1:], False


def test_every_command_line_parses():
    lines = [(page, *line) for page in PAGES for line in command_lines(page)]
    assert {words[0] for _, words, _ in lines} >= set(COMMANDS)
    for page, (name, *words), is_whole in lines:
        if name in ("--help", "--version"):
            continue
        try:
            COMMANDS[name].make_context(name, list(words))
        except Exception as error:
            is_only_short = not is_whole and type(error).__name__ == "MissingParameter"
            assert is_only_short, f"{page}: feedline {name} {shlex.join(words)}: {error!r}"


def test_every_relative_link_and_anchor_resolves():
    broken, linked = [], set()
    for page, path in PAGES.items():
        for link in inline(path, "link_open") + inline(path, "image"):
            url = urlsplit(link.attrs.get("href") or link.attrs["src"])
            if url.scheme:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
                broken.append((page, url.geturl()))
            if page == "README.md":
                linked.add(target)
    assert not broken
    assert set(PAGES.values()) - linked == {ROOT / "README.md"}


@functools.cache
def anchors(path):
    return {anchor for anchor, _ in manual.sections(path)}


def test_the_names_and_settings_that_pages_mention_exist():
    for page, path in PAGES.items():
        text = path.read_text()
        assert set(re.findall(r"\bFEEDLINE_[A-Z_]*[A-Z]\b", text)) <= SETTINGS, page
        for name in re.findall(r"\bfl\.(\w+(?:\.\w+)*)", text):
            functools.reduce(getattr, name.split("."), fl)


def test_the_site_lists_every_page():
    listed = re.findall(r"[\w/-]+\.md\b", (ROOT / "mkdocs.yml").read_text())
    assert {ROOT / name for name in listed} == {*PAGES.values(), *ROOT.glob("*.md")}


def test_every_flag_and_statistic_is_described():
    def mentioned(page):
        codes = inline(PAGES[page], "code_inline")
        return {word for code in codes for word in code.content.split()}

    flags = {flag for command in COMMANDS.values() for p in command.params for flag in p.opts}
    assert {flag for flag in flags if flag.startswith("-")} <= mentioned("commands.md")
    assert set(fl.Loader(fl.source([0]), workers=0).stats()) <= mentioned("profiling.md")


def test_the_extras_that_pages_and_errors_name_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(project["optional-dependencies"]) - {"dev", "docs", "test"}
    listed = re.search(r"with extras:[^.]*", PAGES["README.md"].read_text())[0]
    assert set(re.findall(r"`(\w+)`", listed)) == extras
    texts = [path.read_text() for path in [*PAGES.values(), *(ROOT / "src").rglob("*.py")]]
    assert set(re.findall(r"feedline\[(\w+)\]", "\n".join(texts))) <= extras
