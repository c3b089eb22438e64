import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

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
