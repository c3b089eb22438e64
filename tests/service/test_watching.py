"""`feedline status`, metrics, health checks, and a worker's signals."""

import contextlib
import http.client
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import feedline as fl
from feedline.service.dispatcher import Dispatcher
from feedline.service.net.listener import Address
from feedline.service.net.metrics import dispatcher_metrics
from feedline.service.net.monitoring import MetricsPort
from feedline.service.net.network import connect
from feedline.tools.status import fetch_status
from feedline.workers.wire.messages import Ready
from feedline.workers.wire.reports import Directory, Offer, Progress, Report
from feedline.workers.wire.trust import Role, load_token
from services import held_port, said
from support import ids, is_alive, numbers, wait_until, worker_processes

ODD_NAME = '\x1b[2J[red]"é"\n.py on c, process 3'


def get(address, path):
    with contextlib.closing(http.client.HTTPConnection(str(address), timeout=30)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def scrape(address):
    families = text_string_to_metric_families(get(address, "/metrics")[1])
    return {
        (sample.name, *(text for name, text in sample.labels.items() if name != "loader")): (
            sample.value
        )
        for family in families
        for sample in family.samples
    }


@pytest.fixture
def feedline(launch):
    def outcome(*arguments, code=0, **options):
        process = launch(*arguments, **options)
        output = process.communicate()[0]
        assert process.returncode == code and "Traceback" not in output, output
        return output

    return outcome


@pytest.fixture
def server(launch):
    """Starts a command with a port for metrics, and gives its process and that address."""

    def start_server(*arguments):
        process = launch(*arguments, "--metrics-port", 0)
        return process, said(process, "http://(.*)/metrics")[1]

    return start_server


@pytest.fixture
def address():
    with held_port() as port:
        yield Address("127.0.0.1", port)


@pytest.fixture
def staged(monkeypatch):
    """A dispatcher whose peers say set things."""
    monkeypatch.setattr("feedline.service.dispatcher.SILENCE_SECONDS", 300)
    with contextlib.ExitStack() as stack:
        dispatcher = stack.enter_context(contextlib.closing(Dispatcher(Address("127.0.0.1", 0))))

        def peer():
            return stack.enter_context(connect(dispatcher.address, Role.DISPATCHER, load_token()))

        for port, running, is_draining in ((1, 4, False), (2, 0, False), (3, 1, True)):
            (worker := peer()).send(Report(Offer(str(port), "", port, 4), running, is_draining))
            worker.expect(Ready)
        for number, (name, rank, world_size, waited) in enumerate(
            [
                ("train.py on b, process 2", 1, 2, 1.0),
                ("train.py on a, process 1", 0, 2, 0.2),
                ("train.py on a, process 9", 0, 2, 0.0),
                (ODD_NAME, 0, 1, 0.0),
            ]
        ):
            trainer, who = peer(), (str(number), name, None, rank, world_size, 2)
            for totals in ((0, 0, 0, 10.0, 5.0, 0.0), (40, 8_000_000, 1, 14.0, 5 + waited, 3.0)):
                trainer.send(Progress(*who, *totals))
                trainer.expect(Directory)
        yield dispatcher


def test_piped_status_is_one_plain_table(staged, feedline):
    output = feedline("status", staged.address)
    assert [" ".join(line.split()) for line in output.splitlines()] == [
        f"{staged.address}: 3 jobs, 3 workers",
        "",
        "Job Ranks Workers Answers/s Rate Waiting Lost",
        "train.py on a, process 1 2 of 2 4 20.0 4 MB/s 25% 2",
        "train.py on a, process 9 1 of 2 2 10.0 2 MB/s 0% 1",
        r'\x1b[2J[red]"é"\n.py on c, process 3 1 of 1 2 10.0 2 MB/s 0% 1',
        "",
        "Worker State Processes Running",
        "127.0.0.1:1 serving 4 4",
        "127.0.0.1:2 idle 4 0",
        "127.0.0.1:3 draining 4 1",
    ]


def test_status_as_json(staged, feedline):
    status = json.loads(feedline("status", staged.address, "--json"))
    assert [worker["state"] for worker in status["workers"]] == ["serving", "idle", "draining"]
    assert [rank["waiting"] for rank in status["jobs"][0]["ranks"]] == [0.05, 0.25]
    assert status["jobs"][2]["name"] == ODD_NAME


def test_status_on_a_terminal_is_live_and_outlasts_the_dispatcher(staged):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "feedline", "status", str(staged.address)]
    settings = {**os.environ, "TERM": "xterm", "COLUMNS": "400"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=settings) as process:
        os.close(terminal)
        shown = b""
        try:
            while b"Ctrl-C stops watching" not in shown:
                shown += os.read(screen, 65536)
            staged.close()
            while not re.search(rb"(?s)Cannot reach the dispatcher at 127.*Trying again", shown):
                shown += os.read(screen, 65536)
        finally:
            process.send_signal(signal.SIGINT)
    os.close(screen)
    assert process.returncode == 0
    assert rb"\x1b[2J[red]" in shown and b"\x1b[2J" not in shown


def test_status_says_what_is_wrong(staged, feedline, address):
    assert "Cannot reach the dispatcher" in feedline("status", address, code=1)
    assert "HOST:PORT" in feedline("status", "localhost", code=2)
    output = feedline("status", staged.address, code=1, env={"FEEDLINE_TOKEN": "another"})
    assert "another token" in output


def test_the_dispatchers_metrics_while_a_client_stalls(staged):
    port = MetricsPort(Address("127.0.0.1", 0), lambda: dispatcher_metrics(staged.overview()))
    with contextlib.closing(port), socket.create_connection(address := port.address):
        metrics = scrape(address)
        assert get(address, "/healthz") == get(address, "/readyz") == (200, "ok\n")
        assert get(address, "/")[0] == 404
    assert [metrics["feedline_workers", s] for s in ("serving", "idle", "draining")] == [1, 1, 1]
    assert metrics["feedline_processes_offered",] == 8
    assert metrics["feedline_rank_waited_seconds_total", "1", "train.py on b, process 2"] == 6
    assert metrics["feedline_rank_answers_total", "0", ODD_NAME.replace("\x1b", r"\x1b")] == 40


def test_idle_clients_do_not_lock_a_health_check_out():
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(contextlib.closing(MetricsPort(Address("127.0.0.1", 0), list)))
        idle = [stack.enter_context(socket.create_connection(port.address, 4)) for _ in range(70)]
        assert get(port.address, "/healthz") == (200, "ok\n")
        assert idle[0].recv(1) == b""


def test_a_real_job_shows_and_is_known_again_after_a_restart(server, feedline, address):
    worker, worker_port = server("worker", address, "--processes", 1)
    assert get(worker_port, "/healthz")[0] == 200
    assert get(worker_port, "/readyz") == (503, f"No answer from the dispatcher at {address}.\n")
    dispatcher, port = server("dispatcher", "--port", address.port)
    wait_until(lambda: get(worker_port, "/readyz")[0] == 200)
    assert scrape(port)["feedline_workers", "idle"] == 1
    for process in (dispatcher, worker):
        sockets = psutil.Process(process.pid).net_connections()
        assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"] * 2
    taken = port.rpartition(":")[2]
    output = feedline("dispatcher", "--port", 0, "--metrics-port", taken, code=1)
    assert f"Cannot serve metrics on {port}" in output

    def is_shown():
        status = fetch_status(address)
        states = [worker["state"] for worker in status["workers"]]
        return states == ["serving"] and [job["answers"] >= 10 for job in status["jobs"]] == [True]

    with fl.Loader(numbers(10).batch(1), service=str(address)) as loader:
        list(loader)
        wait_until(is_shown)
        assert scrape(worker_port)["feedline_worker_processes_running",] == 1
        dispatcher.kill()
        dispatcher.wait()
        wait_until(lambda: get(worker_port, "/readyz")[0] == 503)
        server("dispatcher", "--port", address.port)
        wait_until(is_shown)
    wait_until(lambda: not fetch_status(address)["jobs"])


@pytest.mark.parametrize("then", [None, signal.SIGTERM, signal.SIGINT])
def test_sigterm_drains_a_worker_and_another_signal_stops_it(server, tmp_path, then):
    def held(sample):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("call\n")
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        return sample

    with contextlib.closing(Dispatcher(Address("127.0.0.1", 0))) as dispatcher:
        worker, port = server("worker", dispatcher.address, "--processes", 1, "--max-jobs", 2)
        with fl.Loader(numbers(1).map(held), service=str(dispatcher.address)) as loader:
            samples = []

            def train():
                with contextlib.suppress(fl.FeedlineError):  # Closed, with its worker stopped.
                    samples.append(next(iter(loader)))

            (trainer := threading.Thread(target=train)).start()
            wait_until((tmp_path / "calls").exists)
            processes = worker_processes(worker.pid)
            worker.kill(signal.SIGTERM)
            wait_until(lambda: [w.state for w in dispatcher.overview().workers] == ["draining"])
            assert get(port, "/readyz") == (503, "Draining.\n")
            assert get(port, "/healthz")[0] == 200
            assert scrape(port)["feedline_worker_draining",] == 1
            if then:
                worker.kill(then)
            else:
                (tmp_path / "go").touch()
                trainer.join()
                assert ids(samples) == [0]
            assert worker.wait() == 0
            wait_until(lambda: not any(map(is_alive, processes)))
        trainer.join()
