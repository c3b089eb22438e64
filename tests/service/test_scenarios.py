"""Faults that users of other loaders and services have met, with real processes."""

import contextlib
import itertools
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline.service import remote
from feedline.service.dispatcher import Dispatcher
from feedline.service.net.listener import Address
from feedline.service.worker import Worker
from feedline.workers.wire.channel import hang_up
from feedline.workers.wire.reports import Directory, Offer
from services import hurry, in_dev_shm
from support import (
    frozen,
    ids,
    is_alive,
    number_files,
    number_stream,
    numbers,
    run,
    wait_until,
    worker_processes,
)


class Relay:
    """Passes TCP on to a port of loopback, until its connections are cut or lose their replies."""

    def __init__(self, port):
        self.connections, self._budgets, self._deaf = [], {}, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def cut_after(self, size):
        """Cut each present connection once so many more bytes have come back through it."""
        self._budgets = dict.fromkeys(self.connections, size)

    def drop_replies(self):
        self._deaf = set(self.connections)

    def close(self):
        for connection in (self._listener, *self.connections):
            hang_up(connection)
        self._listener.close()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[client, port], daemon=True).start()

    def _serve(self, client, port):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", port)) as server,
        ):
            self.connections.append(client)
            (forth := threading.Thread(target=self._pass, args=[client, server])).start()
            self._pass(server, client)
            forth.join()

    def _pass(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if target in self._deaf:
                    continue
                left = self._budgets.get(target)
                target.sendall(data[:left])
                if left is not None:
                    if left <= len(data):
                        break
                    self._budgets[target] = left - len(data)
        hang_up(source), hang_up(target)


class Cluster(contextlib.ExitStack):
    """A dispatcher and workers in threads. Each worker gives a job one real process."""

    def __init__(self):
        super().__init__()
        self.dispatcher = Dispatcher(Address("127.0.0.1", 0))
        self.address = str(self.dispatcher.address)
        self.callback(lambda: self.dispatcher.close())

    def worker(self):
        worker = Worker(self.dispatcher.address, 1)
        (thread := threading.Thread(target=worker.run, args=[10])).start()
        self.callback(thread.join), self.callback(worker.stop)
        wait_until(lambda: worker.is_registered)
        return worker

    def restart_dispatcher(self):
        self.dispatcher.close()
        self.dispatcher = Dispatcher(self.dispatcher.address)

    def states(self):
        return sorted(report.state for report in self.dispatcher.overview().workers)


@pytest.fixture
def cluster(monkeypatch):
    for name in ("remote._POLL_SECONDS", "worker._HEARTBEAT_SECONDS", "worker._RETRY_SECONDS"):
        monkeypatch.setattr(f"feedline.service.{name}", 0.05)
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def relays(cluster, monkeypatch):
    """By a server's port, the relay through which this process's loaders reach it."""
    made, connect = {}, remote.connect

    def connect_by_relay(address, *arguments):
        if address.port not in made:
            made[address.port] = cluster.enter_context(contextlib.closing(Relay(address.port)))
        return connect(Address(address.host, made[address.port].port), *arguments)

    monkeypatch.setattr(remote, "connect", connect_by_relay)
    return made


def process_of(worker):
    (pid,) = wait_until(lambda: worker.process_ids)
    return psutil.Process(pid)


def noisy(sample):
    return {**sample, "noise": np.random.rand(3000)}


def signed(sample):
    time.sleep(0.002)
    return {**noisy(sample), "by": os.getpid()}


class Trainer:
    """Takes the batches of an endless pipeline, and notes who made them."""

    def __init__(self, loader):
        self._batches, self.taken = iter(loader), []

    def take(self, count):
        """Returns the processes that made them."""
        batches = list(itertools.islice(self._batches, count))
        makers = {pid for batch in batches for pid in batch.pop("by").tolist()}
        self.taken += map(frozen, batches)
        return makers

    def take_until(self, process):
        wait_until(lambda: process.pid in self.take(5))

    def has_what_is_made_here(self, data, **options):
        with fl.Loader(data, workers=0, **options) as loader:
            return self.taken == list(map(frozen, itertools.islice(loader, len(self.taken))))


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_kill_a_pause_and_a_newcomer_change_nothing(kind, cluster, tmp_path, monkeypatch):
    data = numbers(1000) if kind == "indexed" else number_stream(number_files(tmp_path, [125] * 8))
    data = data.shuffle().repeat()
    first, second = cluster.worker(), cluster.worker()
    with fl.Loader(data.map(signed).batch(10), service=cluster.address) as loader:
        trainer = Trainer(loader)
        trainer.take(1)
        trainer.take_until(process_of(first)), trainer.take_until(paused := process_of(second))
        first.stop()
        paused.suspend()
        hurry(monkeypatch)
        third = cluster.worker()
        trainer.take_until(process_of(third))
        trainer.take(20)
        paused.resume()  # It now answers what others have answered since.
        trainer.take(20)
        third.stop()
        trainer.take_until(paused)
        trainer.take(max(20, 100 - len(trainer.taken)))
    assert trainer.has_what_is_made_here(data.map(noisy).batch(10))


def test_ranks_spread_over_the_workers_that_join(cluster, monkeypatch):
    monkeypatch.setattr(remote, "_SETTLE_SECONDS", 0.3)
    data, workers = numbers(1000).shuffle().repeat(), [cluster.worker()]
    with contextlib.ExitStack() as stack:
        ranks = [{"rank": rank, "world_size": 2} for rank in (0, 1)]
        loaders = [
            fl.Loader(data.map(signed).batch(2), service=cluster.address, **r) for r in ranks
        ]
        trainers = [Trainer(stack.enter_context(loader)) for loader in loaders]
        assert set().union(*(each.take(1) for each in trainers)) == workers[0].process_ids
        workers.append(cluster.worker())

        def each_has_its_own():
            makers = set().union(*(trainer.take(5) for trainer in trainers))
            offered = [worker.process_ids for worker in workers]
            return list(map(len, offered)) == [1, 1] and makers == set().union(*offered)

        wait_until(each_has_its_own)
    for trainer, rank in zip(trainers, ranks, strict=True):
        assert trainer.has_what_is_made_here(data.map(noisy).batch(2), **rank)


@pytest.mark.parametrize("first", [0, 2, 5])
def test_slots_are_counted_across_the_workers_whatever_their_sizes(first):
    a, b, c = Offer("a", "", 1, 1), Offer("b", "", 2, 3), Offer("c", "", 3, 2)
    places = [(a, 0), (b, 0), (c, 0), (b, 1), (c, 1), (b, 2)]
    assert list(remote._Ring([c, a, b]).around(first)) == places[first:] + places[:first]


def test_a_closed_loader_asks_for_no_more_processes(cluster):
    cluster.worker()
    with fl.Loader(numbers(1), service=cluster.address) as loader:
        len(loader)
        pool = loader._runner._started
    client = remote.ServiceClient(pool, cluster.dispatcher.address, 0, 1, None, None)
    client.follow(Directory([report.offer for report in cluster.dispatcher.overview().workers]))
    assert not client._slots


def test_a_rank_borrows_a_slot_only_while_its_own_is_frozen(cluster, monkeypatch):
    monkeypatch.setattr(remote, "_SETTLE_SECONDS", 0)
    data, rank = numbers(1000).repeat(), {"rank": 0, "world_size": 2}
    workers = [cluster.worker(), cluster.worker()]
    with fl.Loader(data.map(signed).batch(2), service=cluster.address, **rank) as loader:
        trainer = Trainer(loader)
        own = psutil.Process(*trainer.take(1))
        own.suspend()
        hurry(monkeypatch)
        trainer.take(10)
        assert len(trainer.take(150) - {own.pid}) == 1
        own.resume()
        wait_until(lambda: set().union(*(w.process_ids for w in workers)) == {own.pid})
        trainer.take_until(own)
    assert trainer.has_what_is_made_here(data.map(noisy).batch(2), **rank)


def test_connections_that_break_inside_a_batch_change_nothing(cluster, relays, caplog):
    data, worker = numbers(1000).shuffle().repeat(), cluster.worker()
    with fl.Loader(data.map(signed).batch(4), service=cluster.address) as loader:
        trainer = Trainer(loader)
        trainer.take(1)
        for size in (3, 50_000):  # Within a frame's first part, and within an array.
            before = process_of(worker)
            for relay in relays.values():
                relay.cut_after(size)
            wait_until(lambda before=before: trainer.take(5) - {before.pid})
            wait_until(lambda before=before: before.pid not in worker.process_ids)
    assert caplog.text.count("goes to another") == 2
    assert trainer.has_what_is_made_here(data.map(noisy).batch(4))


def test_dropped_replies_and_a_restart_need_no_help(cluster, relays, monkeypatch):
    data, workers = numbers(1000).shuffle().repeat(), [cluster.worker(), cluster.worker()]
    with fl.Loader(data.map(signed).batch(4), service=cluster.address) as loader:
        trainer = Trainer(loader)
        trainer.take(1)
        for worker in workers:
            trainer.take_until(process_of(worker))
        unheard = relays[cluster.dispatcher.overview().workers[0].offer.port]
        unheard.drop_replies()
        hurry(monkeypatch)
        cluster.restart_dispatcher()
        trainer.take(20)
        assert len(trainer.take(20)) == 1
        hang_up(unheard.connections[0])  # As TCP does after a minute.
        makers = set()
        wait_until(lambda: makers.update(trainer.take(5)) or len(makers) == 2)
        wait_until(lambda: cluster.states() == ["serving"] * 2)
    wait_until(lambda: cluster.states() == ["idle"] * 2)
    assert trainer.has_what_is_made_here(data.map(noisy).batch(4))


RANK = """
import sys, numpy as np, feedline as fl

def prepare(n):
    with open(notes, "a") as file:
        file.write("x")
    return np.full(1_000_000, n)

notes = sys.argv[2]
data = fl.source(range(10**6)).map(prepare).batch(1)
batches = iter(fl.Loader(data, service=sys.argv[1], rank=1, world_size=4))
print(next(batches)[0, 0], flush=True)
sys.stdin.read()
"""


def test_ranks_go_on_when_one_stalls_or_vanishes_and_one_never_comes(cluster, start, tmp_path):
    worker, notes = cluster.worker(), tmp_path / "notes"
    stalled = start("-c", RANK, cluster.address, notes, stdin=subprocess.PIPE)
    assert stalled.stdout.readline() == "1\n"
    its_process = process_of(worker)
    psutil.Process(stalled.pid).suspend()
    options = {"service": cluster.address, "world_size": 4}
    assert ids(run(numbers(400), rank=0, **options)) == list(range(0, 400, 4))
    assert len(notes.read_text()) <= 4  # No more is made for it than its window holds.
    with fl.Loader(numbers(400).batch(1), rank=2, **options) as loader:
        batches = iter(loader)
        next(batches)
        stalled.kill()
        wait_until(lambda: not is_alive(its_process))
        wait_until(
            lambda: [rank.latest.rank for rank in cluster.dispatcher.overview().ranks] == [2]
        )
        assert ids(batches) == [[n] for n in range(6, 400, 4)]
    stalled.stdin.close()


@pytest.mark.parametrize("stick", [lambda: time.sleep(600), lambda: sum(range(10**15))])
def test_a_job_that_hangs_or_spins_holds_up_no_other(stick, cluster, tmp_path):
    def stuck(sample):
        (tmp_path / "stuck").touch()
        stick()

    def train():
        with contextlib.suppress(fl.FeedlineError):  # It is closed while it waits.
            list(loader)

    worker = cluster.worker()
    with fl.Loader(numbers(4).map(stuck), service=cluster.address) as loader:
        (thread := threading.Thread(target=train)).start()
        wait_until((tmp_path / "stuck").exists)
        assert ids(run(numbers(100), service=cluster.address)) == list(range(100))
    thread.join()
    wait_until(lambda: not worker.process_ids)


def test_a_map_style_dataset_moves_to_a_service_by_one_argument(service):
    class Noisy:
        def __len__(self):
            return 50

        def __getitem__(self, index):
            return np.random.rand(3), 49 // (49 - index)

    data = fl.source(Noisy())
    good = data.take(49).shuffle().batch(8)
    assert frozen(run(good, service=service)) == frozen(run(good))
    with pytest.raises(fl.FeedlineError, match=r"(?s)sample 49.*test_scenarios.py.*in __getitem__"):
        run(data, service=service)


def test_large_batches_need_no_room_in_dev_shm(program, start):
    prefix = [program("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    prefix += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("Making mount namespaces is not allowed")
    script = """
import shutil, numpy as np, feedline as fl
data = fl.source(range(24)).map(lambda n: np.full(10_000_000, n, np.uint8)).batch(4)
kept = list(fl.Loader(data, workers=2))
print(shutil.disk_usage("/dev/shm").total >> 20, [int(batch.max()) for batch in kept])
"""
    assert start("-c", script, prefix=prefix).communicate()[0] == "64 [3, 7, 11, 15, 19, 23]\n"


COPY = """
import os, sys, time, numpy as np, feedline as fl
data = fl.text_lines(sys.argv[1]).map(lambda s: np.full(100_000, int(s["text"]))).batch(2)
with fl.Loader(data, workers=1) as loader:
    print(sum(int(batch[:, 0].sum()) for batch in loader), flush=True)
    while os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""


def test_after_a_kill_four_copies_start_at_once_and_leave_nothing(start_warm, tmp_path):
    (path,) = number_files(tmp_path, [20])
    (scratch := tmp_path / "scratch").mkdir()
    options = {"cwd": scratch, "env": {"TMPDIR": str(scratch)}}
    first = start_warm(COPY, path, **options)
    assert first.stdout.readline() == "190\n"
    first.kill()
    copies = [start_warm(COPY, path, **options) for _ in range(4)]
    assert [copy.stdout.readline() for copy in copies] == ["190\n"] * 4
    family = worker_processes()
    assert not any(map(in_dev_shm, family))
    path.unlink()
    assert [copy.communicate()[0] for copy in copies] == [""] * 4
    assert not any(map(is_alive, family)) and not list(scratch.iterdir())


def test_workers_that_sleep_or_block_end_with_a_trainer_and_hold_none_of_its_files(start, tmp_path):
    script = f"""
import os, signal, time, feedline as fl
trainer = os.getpid()

def prepare(n):
    open(f"{tmp_path}/at-{{n}}", "w").close()
    while n == 0 or not os.path.exists("{tmp_path}/at-0"):
        time.sleep(0.02)
    os.kill(trainer, signal.SIGSTOP)
    open("{tmp_path}/sending", "w").close()
    return bytes(20_000_000)  # Bytes go through the socket, and overfill it.

os.set_inheritable(os.open("{tmp_path}/device", os.O_CREAT), True)
list(fl.Loader(fl.source(range(100)).map(prepare).batch(1), workers=2))
"""
    trainer = start("-c", script)
    wait_until((tmp_path / "sending").exists)
    workers = worker_processes(trainer.pid)
    wait_until(lambda: [worker.status() for worker in workers] == [psutil.STATUS_SLEEPING] * 2)
    for worker in workers:
        assert "device" not in [Path(file.path).name for file in worker.open_files()]
    trainer.kill()
    wait_until(lambda: not any(map(is_alive, workers)))
