"""`Service.on_ray`. Ray is imported only in a subprocess, set up to send nothing off this host."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import feedline as fl
from services import network_namespace
from support import python

# By default Ray asks the clouds' metadata addresses where it runs, looks for its public address,
# and reports on its use. These stop that, along with an empty ray_bootstrap_config.yaml at home.
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture
def loopback_only():
    """The prefix that runs a command in a network of its own, where making one is allowed."""
    with network_namespace(ip := shutil.which("ip")) as name:
        yield [ip, "netns", "exec", name] if name else []


@pytest.mark.slow
def test_on_a_cluster_of_several_nodes(loopback_only, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("RAY_", "XDG_"))]:
        monkeypatch.delenv(name)
    with tempfile.TemporaryDirectory() as home:  # Not `tmp_path`: too long for Ray's sockets.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {**QUIET_RAY, "HOME": home, "RAY_TMPDIR": home}
        story = Path(__file__).parents[1] / "ray_story.py"
        with python(story, f"{home}/ray", env=settings, prefix=loopback_only) as driver:
            try:
                output = driver.communicate()[0]
            finally:
                if driver.poll() is None:
                    for process in psutil.Process(driver.pid).children(recursive=True):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
                    driver.kill()
        for log in Path(home).glob("ray/session_latest/logs/raylet*.err"):
            output += log.read_text()[-2000:]  # Only this says why a node did not start.
    print(output)
    assert driver.returncode == 0


def test_mistakes_are_refused_before_ray_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fl.FeedlineError, match=r"pip install 'feedline\[ray\]'"):
        fl.Service.on_ray(1, 2)
    for bounds, fault in [((-1, 2), "min_workers=-1"), ((3, 2), "at least 3"), ((0, 0), "max_")]:
        with pytest.raises(fl.FeedlineError, match=fault):
            fl.Service.on_ray(*bounds)


def test_importing_feedline_loads_neither_ray_nor_prometheus(start):
    script = "import sys, feedline; print({'ray', 'prometheus_client'} & set(sys.modules))"
    assert start("-c", script).communicate()[0] == "set()\n"
