"""Trainers whose worker has other files than they do: a stale copy of their code, or none."""

import contextlib
import io
import os
import subprocess
import sys
import textwrap
import zipfile

import numpy as np
import pytest

import feedline as fl
from services import said
from support import frozen, python, run, write_tar

PRELUDE = """
import importlib, logging, os, pathlib, sys
import feedline as fl
logging.disable()

def remote(function, **options):
    options = options or {"service": os.environ["SERVICE"]}
    try:
        with fl.Loader(fl.source([1]).map(function), **options) as loader:
            return next(iter(loader))
    except fl.FeedlineError as error:
        return str(error)

"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.fixture(scope="module")
def seeing(program):
    """`seeing(a, at=b)` prefixes a command, which then finds the folder `a` in place of `b`."""
    unshare, mount = program("unshare"), program("mount")
    if subprocess.run([unshare, "--mount", "true"], capture_output=True).returncode:
        pytest.skip("Making mount namespaces is not allowed")
    script = f'{mount} --bind "$1" "$2" && cd "$2" && shift 2 && exec "$@"'
    return lambda folder, at: [unshare, "--mount", "sh", "-c", script, "sh", folder, at]


class Hosts:
    """The worker runs in `here` too, but what it finds there is what the test puts in `there`."""

    def __init__(self, folder, address):
        self.here, self.there = folder / "here", folder / "there"
        self.address = address
        self.environment = {"SERVICE": self.address, "PYTHONDONTWRITEBYTECODE": ""}

    def give(self, files, stale=True):
        """The worker's copies say 'stale' where the trainer's say 'fresh'."""
        write(self.here, files)
        if stale:
            write(
                self.there, {name: text.replace("fresh", "stale") for name, text in files.items()}
            )

    def train(self, script, *, how=("-c",), **settings):
        script, options = PRELUDE + textwrap.dedent(script), {"stdin": subprocess.PIPE}
        arguments = [*how, script] if how == ("-c",) else how
        trainer = python(*arguments, env={**self.environment, **settings}, cwd=self.here, **options)
        try:
            return trainer.communicate(script)[0]
        finally:
            trainer.kill()


@pytest.fixture(scope="module")
def running_hosts(seeing, tmp_path_factory):
    servers = [python("-m", "feedline", "dispatcher", "--port=0")]
    hosts = Hosts(tmp_path_factory.mktemp("hosts"), said(servers[0], r"listening on (\S+)")[1])
    hosts.here.mkdir(), hosts.there.mkdir()
    worker = ["worker", hosts.address, "--processes=1"]
    servers.append(python("-m", "feedline", *worker, prefix=seeing(hosts.there, at=hosts.here)))
    yield hosts
    for server in servers:
        server.kill()
        server.communicate()


@pytest.fixture
def hosts(running_hosts):
    yield running_hosts
    for folder in (running_hosts.here, running_hosts.there):
        for path in sorted(folder.rglob("*"), reverse=True):
            path.rmdir() if path.is_dir() else path.unlink()


PROJECT = {
    "app/__init__.py": "from .words import WORD as _word",
    "app/words.py": "WORD = 'fresh'",
    "app/steps/__init__.py": "",
    "app/steps/text.py": """
        from .. import _word
        def step(_):
            from . import (  # As a formatter leaves them.
                first,
                second as other,
            )
            import os, plain.deeper.leaf as leaf
            return _word, first.word(), other.word(), leaf.word()
        """,
    "app/steps/first.py": "def word(): return 'fresh'",
    "app/steps/second.py": "def word():\n    from ..third import word\n    return word()",
    "app/third.py": "def word(): return 'fresh'",
    "plain/deeper/leaf.py": "def word(): return 'fresh'",
    "lone.py": "def word(): return 'fresh'",
}


@pytest.mark.parametrize("worker_has", ["stale copies", "nothing"])
def test_packages_and_modules_that_only_functions_import(hosts, worker_has):
    hosts.give(PROJECT, stale=worker_has != "nothing")
    if worker_has != "nothing":
        write(hosts.there, {"plain/__init__.py": "raise SystemExit('deleted long ago')"})
    output = hosts.train("""
        import gc
        from app.steps.text import step
        def both(sample):
            from lone import word
            return (*step(sample), word(), sorted(os.listdir()) != [])
        gc.freeze()  # As trainers do before they fork. It hides `both` from the collector.
        print(*remote(both), {"lone", "plain", "app.third"} & set(sys.modules))
    """)
    assert output == f"{'fresh ' * 5}{worker_has != 'nothing'} set()\n"


def test_a_script_in_a_package_and_one_at_the_prompt(hosts):
    main = "def step(_):\n    from .third import word\n    return word()\n\nprint(remote(step))\n"
    hosts.give({**PROJECT, "app/train.py": PRELUDE + main})
    assert hosts.train("", how=("-m", "app.train")) == "fresh\n"
    assert " fresh\n" in hosts.train(main.replace(".third", "lone"), how=("-i",))


def test_a_computed_import_never_gets_a_stale_copy(hosts):
    hosts.give(PROJECT)
    script = """
        def step(_):
            try:
                return importlib.import_module("plain.deeper." + "leaf").word()
            except ImportError:
                return "swallowed"
        print(remote(step, service=os.environ["SERVICE"], on_error="replace").splitlines()[0])
        sys.path[0] = os.environ["THERE"]  # This worker sees the files, but would look elsewhere.
        with fl.Service(workers=1) as service:
            sys.path[0] = ""
            print(remote(step, service=service.address))
        step(0)
        print(remote(step))
    """
    refusal, beside, once_imported = hosts.train(script, THERE=str(hosts.there)).splitlines()
    assert "did not send the module plain.deeper.leaf" in refusal and "Import it" in refusal
    assert refusal.startswith("In sample 0:"), "It must not count as a bad sample."
    assert beside == once_imported == "fresh"


EDITED = """
    import functools
    _WORD = "fresh"
    class Step:
        @functools.cache
        def __call__(self, _):
            return _WORD + " fresh"
"""
EDIT = """
def edit(old, new, name="steps.py"):
    pathlib.Path(name).write_text(pathlib.Path(name).read_text().replace(old, new))
"""


def test_an_edit_after_the_import_does_not_reach_workers(hosts):
    hosts.give({f"{name}.py": EDITED for name in ("function", "constant", "half_done", "deleted")})
    script = """
import function, constant, half_done, deleted
edit(" fresh", " edited", "function.py")
edit('"fresh', '"edited', "constant.py")
edit(":", "", "half_done.py")
os.remove("deleted.py")
steps = [module.Step() for module in (function, constant, half_done, deleted)]
print(*remote(lambda sample: tuple(step(sample) for step in steps)))
"""
    assert hosts.train(EDIT + script).split() == ["fresh"] * 8


def test_without_bytecode_an_edit_is_refused_until_a_reload_and_later_ones_do_no_harm(hosts):
    hosts.give({"steps.py": EDITED, "unused.py": "def word(): return 1"})
    script = """
import steps, unused
pathlib.Path("unused.py").write_text("def word(): return 2")
edit("fresh", "edited")
print(remote(steps.Step()).splitlines()[0])
importlib.reload(steps)
edit("class", "# A comment is no change.\\nclass")
print(remote(steps.Step()))
edit("edited", "edited again")
print(remote(steps.Step()))
"""
    refusal, *rest = hosts.train(EDIT + script, PYTHONDONTWRITEBYTECODE="1").splitlines()
    assert "steps.py has changed since the trainer imported it" in refusal
    assert rest == ["edited edited"] * 2


def test_a_traceback_quotes_the_trainers_copy(hosts):
    hosts.give({"steps.py": "def step(_):\n    return 1 / 0  # fresh\n"})
    assert "1 / 0  # fresh" in hosts.train("import steps\nprint(remote(steps.step))")


def test_editable_installs_and_archives(hosts, tmp_path):
    settings = """
        [project]
        name = "tool"
        version = "1"
        [tool.setuptools]
        package-dir = { tool = "code" }
    """
    step = "def step(_):\n    from . import late\n    return late.word()"
    files = {
        "pyproject.toml": settings,
        "code/__init__.py": step,
        "code/late.py": PROJECT["lone.py"],
    }
    hosts.give({f"checkout/{name}": text for name, text in files.items()})
    build = f"import setuptools.build_meta as b; b.build_editable({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=hosts.here / "checkout", check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site-packages")
    with zipfile.ZipFile(hosts.here / "code.zip", "w") as archive:
        archive.writestr("zipped.py", PROJECT["lone.py"])
    output = hosts.train(f"""
        import site
        site.addsitedir({str(tmp_path / "site-packages")!r})
        sys.path.append("code.zip")
        import zipped
        def step(sample):
            import tool
            return tool.step(sample), zipped.word()
        print(*remote(step))
    """)
    assert output == "fresh fresh\n"


@contextlib.contextmanager
def notebook(hosts, folder):
    """A real kernel, as a function that runs a cell and returns what it printed."""
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", connection_file=str(folder / "kernel.json"))
    settings = {**os.environ, **hosts.environment, "IPYTHONDIR": str(folder)}
    manager.start_kernel(cwd=hosts.here, env=settings)
    client = manager.client()

    def run_cell(code):
        printed = io.StringIO()
        reply = client.execute_interactive(
            textwrap.dedent(code),
            output_hook=lambda message: printed.write(message["content"].get("text", "")),
            timeout=60,
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return printed.getvalue()

    try:
        client.start_channels()
        client.wait_for_ready(60)
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_with_cells_that_are_run_again_and_autoreload(hosts, tmp_path_factory):
    hosts.give({**PROJECT, "steps.py": "def word():\n    return 'fresh'\n"})
    with notebook(hosts, tmp_path_factory.mktemp("k")) as cell:
        cell(PRELUDE + "import dataclasses, steps")
        step = """
            @dataclasses.dataclass
            class Step:
                factor: int
                def __call__(self, sample):
                    import lone
                    return sample * self.factor + shift, lone.word(), steps.word()
        """
        cell(step), cell("shift = 1")
        assert cell("print(*remote(lambda sample: Step(10)(sample)))") == "11 fresh fresh\n"
        cell(step.replace("+", "-")), cell("shift = 2\n%load_ext autoreload\n%autoreload 2")
        write(hosts.here, {"steps.py": "def word():\n    return 'edited'\n"})
        assert cell("print(*remote(Step(10)), steps.word())") == "8 fresh edited edited\n"


def test_a_trainer_that_cannot_see_the_files_trains_from_workers_that_can(
    seeing, service, start, tmp_path
):
    (data := tmp_path / "data").mkdir(), (tmp_path / "empty").mkdir()
    for shard in range(3):
        write_tar(data / f"{shard}.tar", {f"{shard}{n}.txt": b"text %d" % n for n in range(10)})
        (data / f"{shard}.bin").write_bytes(np.random.default_rng(shard).bytes(200))
    (data / "list.txt").write_text("200 0.bin\n200 1.bin\n200 2.bin\n")
    sources = f"""[
        fl.webdataset("{data}/*.tar").shuffle().batch(4),
        fl.webdataset("{data}/*.tar", stream=True).shuffle().batch(4),
        fl.byte_windows(fl.file_list("{data}/list.txt"), 16).batch(4),
    ]"""
    script = f"""
import json, os, feedline as fl
from support import frozen
assert os.listdir("{data}") == []
for number, data in enumerate({sources}):
    with fl.Loader(data, service="{service}") as loader:
        length = None if number == 1 else len(loader)
        batches = iter(loader)
        taken, state = [next(batches) for _ in range(3)], json.dumps(loader.state_dict())
    with fl.Loader(data, service="{service}") as loader:
        loader.load_state_dict(json.loads(state))
        print(length, frozen(taken + list(loader)))
"""
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "FEEDLINE_CACHE": str(tmp_path / "cache")}
    trainer = start("-c", script, prefix=seeing(tmp_path / "empty", at=data), env=settings)
    output = trainer.communicate()[0].splitlines()
    expected = zip((8, None, 10), eval(sources, {"fl": fl}), strict=True)
    assert output == [f"{length} {frozen(run(data))}" for length, data in expected]


def test_a_package_may_import_another_module_of_its_own_name(tmp_path):
    """OpenCV does, and on PYTHONPATH it counts as the user's own code."""
    swap = """
        import importlib, sys
        assert __path__[0] not in sys.path
        sys.path.insert(0, __path__[0])
        package = sys.modules.pop(__name__)
        VALUE = importlib.import_module(__name__).VALUE
        sys.modules[__name__] = package
        del sys.path[0]
    """
    write(tmp_path, {"twice/__init__.py": swap, "twice/twice.py": "VALUE = 7"})
    script = PRELUDE + "import twice; print(remote(lambda _: twice.VALUE, workers=1))"
    assert python("-c", script, cwd=tmp_path).communicate()[0].strip() == "7"
