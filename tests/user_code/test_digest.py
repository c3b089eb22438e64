"""Which pipelines count as the same. Wrongly alike, one job would get another's samples."""

import sys
import types

import pytest

from feedline.code.digest import digest_of

SETTINGS = """
import argparse
SCALE, RATE = {scale}, {rate}
args = argparse.Namespace(SCALE=SCALE, RATE=RATE)
"""
WRAPPED = """
import functools, textwrap
def scaled(function, by):
    return functools.wraps(function)(lambda x: by * function(x))
step = scaled(textwrap.dedent, {scale})
"""
ATTRIBUTE = """
class Step:
    def __call__(self, x): return self.data * x
step, data = Step(), {rate}
step.data = {scale}
"""


def digest(source, monkeypatch, **values):
    modules = {name: types.ModuleType(name) for name in ("project", "project.cfg", "project.job")}
    for name, module in modules.items():
        module.__package__, module.__file__ = "project", f"/{name}.py"
        monkeypatch.setitem(sys.modules, name, module)
    modules["project"].cfg = modules["project.cfg"]
    exec(SETTINGS.format(**values), vars(modules["project.cfg"]))
    exec(source.format(**values), vars(modules["project.job"]))
    return digest_of(modules["project.job"].step, "run")


@pytest.mark.parametrize(
    ("source", "sees_the_rate"),
    [
        ("from . import cfg\nstep = lambda x: cfg.SCALE * x", False),
        ("from .cfg import args\nstep = lambda x: args.SCALE * x", False),
        (WRAPPED, False),
        (ATTRIBUTE, False),
        (
            "import types\nt = types.MappingProxyType({{1: {scale}}})\nstep = lambda x: t[x]",
            False,
        ),
        ("from . import cfg\nuse = lambda c: c.SCALE\nstep = lambda x: use(cfg) * x", True),
        ("from . import cfg\nstep = lambda x: getattr(cfg, x)", True),
        ("def step(x):\n    from .cfg import SCALE\n    return SCALE * x", True),
    ],
)
def test_what_the_code_can_reach_counts(source, sees_the_rate, monkeypatch):
    first = digest(source, monkeypatch, scale=1, rate=1)
    assert digest(source, monkeypatch, scale=1, rate=1) == first
    assert digest(source, monkeypatch, scale=2, rate=1) != first
    assert (digest(source, monkeypatch, scale=1, rate=2) != first) == sees_the_rate


def test_what_cannot_be_looked_into_never_counts_as_the_same():
    generator = (n for n in range(3))
    assert digest_of(generator, "one run") != digest_of(generator, "another")
