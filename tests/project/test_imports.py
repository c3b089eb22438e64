"""What an import loads. Every worker's start pays for it."""

import ast
from pathlib import Path

import pytest

import feedline as fl

LARGE = "PIL simplejpeg rich typer obstore fsspec pyarrow zmq ray torch jax tensorflow keras"


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import feedline", f"{LARGE} numpy msgspec cloudpickle feedline.pipeline"),
        ("from feedline import Loader, image, image_folder, webdataset", LARGE),
        ("import feedline.workers.process.forker", f"{LARGE} feedline.loader feedline.sources"),
    ],
)
def test_an_import_leaves_heavy_modules_unloaded(statement, unwanted, start):
    loaded = start("-c", f"{statement}; import sys; print(*sys.modules)").communicate()[0].split()
    assert "feedline" in loaded
    assert not set(loaded) & set(unwanted.split())


def test_type_checkers_and_programs_see_the_same_names():
    pytest.importorskip("torch")  # For DataLoader.
    tree = ast.parse(Path(fl.__file__).read_text())
    (for_checkers,) = (node.body for node in tree.body if isinstance(node, ast.If))
    seen = {}
    exec(compile(ast.Module(for_checkers, []), "", "exec"), {}, seen)
    assert seen == {name: getattr(fl, name) for name in fl.__all__}
    assert set(seen) < set(dir(fl))
    assert not hasattr(fl, "no_such_name")


def test_help_works_without_torch(start):
    script = "import sys; sys.modules['torch'] = None; import feedline; help(feedline)"
    assert "Read samples from WebDataset" in start("-c", script).communicate()[0]
