"""The commands `dispatcher` and `worker`, as separate processes over TCP."""

import os
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.loader.ranks import Ranks
from feedline.workers import job
from feedline.workers.wire.channel import hang_up
from services import PATIENCE, held_port, network_namespace, said, shorten_waits
from support import frozen, ids, numbers, run, wait_until, worker_processes


def slowly(sample):
    time.sleep(0.001)
    return {**sample, "noise": np.random.rand(3000)}


@pytest.fixture
def cluster(launch):
    class Cluster:
        def __init__(self, port):
            self.port, self.address = port, f"127.0.0.1:{port}"

        def dispatcher(self):
            process = launch("dispatcher", "--port", self.port)
            # A worker that was waiting may join, and be logged, before the address is printed.
            assert said(process, r"listening on (\S+)")[1] == self.address
            return process

        def worker(self, *arguments, **options):
            process = launch("worker", self.address, "--processes", 1, *arguments, **options)
            said(process, r"with (1 process|[2-9] processes), joined")
            return process

    with held_port() as port:
        yield Cluster(port)


def test_workers_come_and_go_and_the_dispatcher_restarts(cluster):
    dispatcher, first = cluster.dispatcher(), cluster.worker()
    data, batches = numbers(1000).shuffle().map(slowly).batch(10), []
    with fl.Loader(data, service=cluster.address) as loader:
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step == 10:
                second = cluster.worker("--host", "127.0.0.2")
            elif step == 30:
                first.kill()
            elif step == 50:
                dispatcher.kill(), dispatcher.wait()
            elif step == 70:
                cluster.dispatcher()
                cluster.worker()
                second.kill(signal.SIGTERM)
    assert frozen(batches) == frozen(run(data))
    assert second.wait() == 0


def test_a_trainer_says_what_it_waits_for_and_gives_up(cluster, caplog, monkeypatch):
    monkeypatch.setattr("feedline.workers.pool.waiting._OUTAGE_NOTICE_SECONDS", 0.5)
    for name in PATIENCE:
        monkeypatch.setattr(name, 300)
    cluster.dispatcher()
    with fl.Loader(numbers(4), service=cluster.address, service_timeout=2) as loader:
        pool = loader._runner.workers(Ranks(0, 1))
        wait_until(lambda: "no workers" in pool.outage)
        message = f"no workers.*worker {cluster.address}.*2 s"
        with monkeypatch.context() as patch, pytest.raises(fl.FeedlineError, match=message):
            shorten_waits(patch)
            len(loader)
        assert "has no workers" in caplog.text
        cluster.worker()
        assert ids(loader) == [0, 1, 2, 3]


def test_a_worker_may_start_before_its_dispatcher(cluster, launch):
    worker = launch("worker", cluster.address, "--processes", 1)
    assert "Trying again" in worker.stdout.readline()
    cluster.dispatcher()
    assert ids(run(numbers(2), service=cluster.address)) == [0, 1]


def test_ranks_divide_a_services_processes():
    data = numbers(40).map(lambda _: os.getpid()).batch(1)
    with fl.Service(workers=2) as service:
        loaders = [fl.Loader(data, service=service.address, rank=r, world_size=2) for r in (0, 1)]
        assert [len(np.unique(list(loader))) for loader in loaders] == [1, 1]
        assert len(worker_processes()) == 2
        for loader in loaders:
            loader.close()


def test_a_failing_job_does_not_disturb_another(service):
    with fl.Loader(numbers(100).batch(1), service=service) as steady:
        batches = iter(steady)
        next(batches)
        with pytest.raises(fl.FeedlineError, match="ZeroDivisionError"):
            run(numbers(2).map(lambda _: 1 / 0), service=service)
        assert ids(batches) == [[n] for n in range(1, 100)]


def test_the_trainers_modules_run_and_never_a_workers_stale_copy(cluster, start, tmp_path):
    for place, factor in (("trainer", 10), ("worker", -1)):
        (tmp_path / place / "project").mkdir(parents=True)
        (tmp_path / place / "factors.py").write_text(f"FACTOR = {factor}")
    steps = "import factors\ndef scale(i): return i * factors.FACTOR"
    (tmp_path / "trainer" / "project" / "steps.py").write_text(steps)
    (tmp_path / "trainer" / "train.py").write_text(
        "import feedline as fl\nfrom project.steps import scale\n"
        "data = fl.source(range(3)).map(scale).map(lambda i: i + 1)\n"
        f"print(list(fl.Loader(data, service='{cluster.address}')), list(fl.Loader(data)))"
    )
    (tmp_path / "worker" / "project").rmdir()
    cluster.dispatcher(), cluster.worker(env={"PYTHONPATH": str(tmp_path / "worker")})
    assert start(tmp_path / "trainer" / "train.py").communicate()[0] == "[1, 11, 21] [1, 11, 21]\n"


def test_a_worker_with_another_decoder_is_refused_by_name(service, monkeypatch):
    theirs = job.versions()
    monkeypatch.setattr(job, "versions", lambda: {**theirs, "simplejpeg": "0.1"})
    with pytest.raises(fl.FeedlineError, match=r"worker at 127.*simplejpeg.*trainer has 0\.1"):
        run(numbers(2), service=service)


def test_servers_listen_on_loopback_only_and_stop_cleanly(cluster):
    servers = [cluster.dispatcher(), cluster.worker()]
    for server in reversed(servers):
        connections = psutil.Process(server.pid).net_connections()
        assert [c.laddr.ip for c in connections if c.status == "LISTEN"] == ["127.0.0.1"]
        server.kill(signal.SIGINT)
        assert "Traceback" not in server.communicate()[0]
        assert server.returncode == 0


def test_the_commands_fail_with_one_line_and_the_right_code(cluster, launch):
    def outcome(*arguments, **options):
        process = launch(*arguments, **options)
        output = process.communicate()[0]
        assert "Traceback" not in output
        return process.returncode, output.splitlines()[-1]

    code, line = outcome("worker", cluster.address, "--timeout", 0)
    assert code == 1 and f"Cannot reach the dispatcher at {cluster.address}" in line
    cluster.dispatcher()
    code, line = outcome("dispatcher", "--port", cluster.port)
    assert code == 1 and f"Cannot listen on {cluster.address}" in line
    code, line = outcome("worker", cluster.address, env={"FEEDLINE_TOKEN": "another"})
    assert code == 1 and "another token" in line
    code, line = outcome("worker", "localhost")
    assert code == 2 and "HOST:PORT" in line


@pytest.fixture
def two_hosts(program):
    """Two network namespaces, joined to each other and to nothing else."""
    ip = program("ip")
    with network_namespace(ip) as first, network_namespace(ip) as second:
        if not first:
            pytest.skip("Making network namespaces is not allowed")
        commands = [f"-n {first} link add wire type veth peer name wire netns {second}"]
        for number, name in enumerate((first, second), 1):
            commands.append(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            commands.append(f"-n {name} link set wire up")
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in (first, second)]


@pytest.mark.parametrize("beside_dispatcher", [True, False])
def test_a_trainer_on_another_host(two_hosts, start, beside_dispatcher):
    server, trainer = two_hosts
    start("-m", "feedline", "dispatcher", "--host", "0.0.0.0", prefix=server)
    where = ["localhost:50050", "--host", "0.0.0.0"] if beside_dispatcher else ["192.0.2.1:50050"]
    start("-m", "feedline", "worker", *where, "--processes=1", prefix=server)
    script = """
import numpy as np, feedline as fl
data = fl.source(range(20)).map(lambda _: np.random.rand(50_000)).batch(4)
remote = fl.Loader(data, service="192.0.2.1:50050", service_timeout=120)
print(np.array_equal(list(remote), list(fl.Loader(data, workers=0))))
"""
    assert start("-c", script, prefix=trainer).communicate()[0].splitlines()[-1] == "True"


def test_a_trainer_whose_workers_are_all_frozen_gives_up(monkeypatch):
    with fl.Service(workers=1) as service:
        data = numbers(10).repeat().batch(1)
        with fl.Loader(data, service=service.address, service_timeout=2) as loader:
            for name in PATIENCE:
                monkeypatch.setattr(name, 300)
            next(batches := iter(loader))
            monkeypatch.setattr("feedline.workers.pool.pool._FROZEN_SECONDS", 0.5)
            worker_processes()[0].suspend()
            shorten_waits(monkeypatch)
            with pytest.raises(fl.FeedlineError, match=r"frozen.*Gave up after 2 s"):
                list(batches)


def test_what_the_trainer_set_in_its_modules_reaches_the_workers(start, tmp_path):
    (tmp_path / "settings.py").write_text("SCALE = 1\nARGS = None\nNAMES = []")
    (tmp_path / "late.py").write_text("SHIFT = 0")
    (tmp_path / "steps.py").write_text("""
import settings
settings.NAMES.append("registered")
def step(i):
    import late
    return i * settings.SCALE + late.SHIFT, settings.ARGS.folder.name, settings.NAMES
""")
    (tmp_path / "train.py").write_text("""
import argparse, pathlib, feedline as fl, late, settings, steps
settings.SCALE, late.SHIFT = 100, 5
settings.ARGS = argparse.Namespace(folder=pathlib.Path("/data"))
print(list(fl.Loader(fl.source([2]).map(steps.step), workers=1)))
""")
    assert start(tmp_path / "train.py").communicate()[0] == "[(205, 'data', ['registered'])]\n"


def test_a_service_whose_worker_fails_later_says_so(caplog):
    with fl.Service(workers=1) as service:
        service._worker._dispatcher = None  # The fault, which it meets when it connects again.
        hang_up(service._worker._reporting)
        wait_until(lambda: "The service's worker has stopped" in caplog.text)
