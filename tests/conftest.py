import contextlib
import functools
import gc
import os
import signal
import sys
from pathlib import Path

import cloudpickle
import psutil
import pytest
from hypothesis import settings

import feedline as fl
import launchers
import servers
import warm
from support import python, wait_until, worker_processes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# The frameworks are installed without bytecode, since the tests import little of them. What they
# do import must be kept, or each of many hundred processes would compile it again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# These start first, so that the run ends with short files and no core waits for the other.
SLOW_FOLDERS = ["service", "workers", "planning", "image", "execution", "tools", "user_code"]

# Their functions go to workers as a script's do. A worker that imports a test file imports pytest
# too, and often hypothesis, which slows its start. The other tests' functions go by name.
BY_VALUE = (
    *("text/test_tokenize", "loader/", "planning/", "stages/", "execution/test_batches"),
    *("service/", "workers/test_crashes", "user_code/test_changes"),
)


def pytest_sessionstart():
    # A shell has its background jobs, and so all that they start, ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the marks.
def pytest_collection_modifyitems(config, items):
    """A file stays in one process. So do all that use `warm`, to import each framework once."""
    if not hasattr(config, "workerinput"):
        return
    warm_files = {item.path for item in items if "warm_server" in item.fixturenames}
    for item in items:
        group = "warm" if item.path in warm_files else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
    ranks = {folder: rank for rank, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda i: (i.path not in warm_files, ranks.get(i.path.parent.name, len(ranks))))


def pytest_collection_finish():
    gc.freeze()  # The frameworks make the heap large, and each full collection slow.
    # Each loader packs all of the user's modules for its workers, and every test file would be one.
    for name in [name for name in sys.modules if name.startswith("tests.") and ".test_" in name]:
        del sys.modules[name]


@pytest.fixture(scope="module", autouse=True)
def importable(request):
    """A test file is among the imported modules only while its tests run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, request.module.__name__, request.module)
        if f"{request.path.parent.name}/{request.path.name}".startswith(BY_VALUE):
            cloudpickle.register_pickle_by_value(request.module)
        yield


def missing(what):
    """Skip for want of data or a program, except in CI, where nothing may go unchecked."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is missing")


@pytest.fixture(scope="session")
def cloud_ports():
    """One for S3 and one for the other clouds. Workers learn them before any server is up."""
    with servers.reserve_port() as for_s3, servers.reserve_port() as for_others:
        yield for_s3, for_others


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory, cloud_ports):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith((*servers.CLOUD_PREFIXES, *launchers.PREFIXES, "FEEDLINE_")):
                patch.delenv(name)
        ports = [holder.getsockname()[1] for holder in cloud_ports]
        for name, value in servers.cloud_settings(*ports).items():
            patch.setenv(name, value)
        patch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FEEDLINE_TOKEN", "the tests' own token")
        # Or in each program that imports NumPy, a thread for each other core spins for 0.1 s.
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not DATA.is_dir():
        missing("The test data in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def photographs(shared_data):
    return sorted((shared_data / "imagenet" / "images").glob("*/*.JPEG"))


@pytest.fixture(scope="session")
def program():
    return lambda name: servers.find_program(name) or missing(f"The program {name}")


@pytest.fixture(scope="session")
def nginx(program, tmp_path_factory):
    program("nginx")
    with servers.Nginx(tmp_path_factory.mktemp("nginx")) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def starting_s3(request, private_settings, cloud_ports, tmp_path_factory):
    """SeaweedFS is slow to warm up, so it does that while the first tests run."""
    users = {"s3", "publish", "proxied"}
    is_wanted = any(users.intersection(item.fixturenames) for item in request.session.items)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def started():
            port = cloud_ports[0].getsockname()[1]
            cloud_ports[0].close()
            server = servers.SeaweedFS(tmp_path_factory.mktemp("s3"), port, wait=False)
            return stack.enter_context(server)

        if is_wanted and servers.find_program("weed"):
            started()
        yield started


@pytest.fixture(scope="session")
def s3(program, starting_s3):
    program("weed")
    starting_s3().wait()
    return starting_s3()


@pytest.fixture(scope="session")
def publish(request):
    """`publish(scheme, path)` is the name of a file or folder on "disk", "http" or "s3"."""

    def name_there(scheme, path):
        if scheme == "disk":
            return str(path)
        return request.getfixturevalue({"http": "nginx", "s3": "s3"}[scheme]).publish(path)

    return name_there


@pytest.fixture
def proxied(request, monkeypatch):
    """`proxied(scheme, path)` is a URL on "http" or "s3", and the `Proxy` that it passes."""
    with contextlib.ExitStack() as stack:

        def name_and_proxy(scheme, path):
            server = request.getfixturevalue({"http": "nginx", "s3": "s3"}[scheme])
            proxy = stack.enter_context(servers.Proxy(server.url))
            if scheme == "s3":
                monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
            return proxy.through(server.publish(path)), proxy

        yield name_and_proxy


@pytest.fixture(scope="session")
def shards(photographs, shared_data, tmp_path_factory):
    """The photographs as the real WebDataset writer packs them, named by a brace pattern."""
    import webdataset

    lines = (shared_data / "imagenet" / "labels.tsv").read_text().splitlines()
    labels = dict(line.split("\t")[:2] for line in lines)
    folder = tmp_path_factory.mktemp("shards")
    with webdataset.ShardWriter(f"{folder}/train-%04d.tar", maxcount=70, verbose=0) as writer:
        for path in photographs:
            label = int(labels[path.parent.name])
            writer.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": label})
    return f"{folder}/train-{{0000..0003}}.tar"


@pytest.fixture(scope="session")
def service(private_settings):
    with fl.Service(workers=2) as running:
        yield running.address


@pytest.fixture(params=["workers=0", "workers=2", "service"])
def anywhere(request):
    """Loader options for each of the three places where batches can be made."""
    if request.param == "service":
        return {"service": request.getfixturevalue("service")}
    return {"workers": int(request.param[-1])}


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `feedline ...` in this process, checks its exit code, and returns all that it said."""
    from feedline.cli.main import main

    def run(*arguments, code=0):
        monkeypatch.setattr("sys.argv", ["feedline", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        said = capsys.readouterr()
        assert raised.value.code == code, said
        return said.out + said.err

    return run


@pytest.fixture
def start():
    """Starts Python processes that are ended with the test."""
    started = []

    def start_python(*arguments, **options):
        started.append(python(*arguments, **options))
        return started[-1]

    yield start_python
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture(scope="session")
def warm_server(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server_for(framework):
            server = warm.Server(framework, tmp_path_factory.mktemp(framework))
            return stack.enter_context(contextlib.closing(server))

        yield server_for


@pytest.fixture
def start_with(warm_server):
    """As `start`, but the first argument names a framework, which is imported already."""
    with contextlib.ExitStack() as stack:

        def start_program(framework, *arguments, **options):
            program = warm_server(framework).start(*arguments, **options)
            return stack.enter_context(contextlib.closing(program))

        yield start_program


@pytest.fixture(scope="session")
def feedline_server(tmp_path_factory):
    with contextlib.closing(warm.Server("feedline", tmp_path_factory.mktemp("home"))) as server:
        yield server


@pytest.fixture
def start_warm(feedline_server, tmp_path_factory):
    """As `start("-c", ...)`, with Feedline imported already, and no standard input."""
    with contextlib.ExitStack() as stack:

        def start_program(code, *arguments, **options):
            (script := tmp_path_factory.mktemp("program") / "program.py").write_text(code)
            program = feedline_server.start(script, *arguments, **options)
            stack.callback(program.close), stack.callback(program.kill)
            return program

        yield start_program


@pytest.fixture
def launch(start_warm):
    """Starts `feedline ...` in a process of its own. A worker reports and retries sooner."""
    code = (
        "from feedline.service import worker\n"
        "worker._HEARTBEAT_SECONDS = worker._RETRY_SECONDS = 0.1\n"
        "import feedline.__main__"
    )
    return functools.partial(start_warm, code)


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    before = set(psutil.pids())
    yield
    if set(psutil.pids()) - before:  # The search would be much of a short test's time.
        wait_until(lambda: not worker_processes())
