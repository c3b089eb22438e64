import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import feedline as fl
from support import python, wait_until, worker_processes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def missing(what):
    """Skip for want of data or a program, except in CI, where nothing may go unchecked."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is missing")


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FEEDLINE_TOKEN", "the tests' own token")
        for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            patch.delenv(name, raising=False)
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
    return lambda name: shutil.which(name) or missing(f"The program {name}")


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
def service():
    with fl.Service(workers=2) as running:
        yield running.address


@pytest.fixture(params=["workers=0", "workers=2", "service"])
def anywhere(request):
    """Loader options for each of the three places where batches can be made."""
    if request.param == "service":
        return {"service": request.getfixturevalue("service")}
    return {"workers": int(request.param[-1])}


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


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    wait_until(lambda: not worker_processes())
