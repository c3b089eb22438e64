"""Frames and the values in them: their limits, and what the machine can do to them."""

import collections
import contextlib
import re
import socket
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest

import feedline as fl
from feedline.workers.process.peer import Peer
from feedline.workers.wire import channel, codec
from feedline.workers.wire.channel import Channel
from feedline.workers.wire.messages import Attach, Heartbeat, MacKey, Note, Session
from feedline.workers.wire.transport import Outbox
from support import capped, frozen, ids, numbers, run, worker_processes

FRAME = "FEEDLINE_MAX_FRAME_SIZE"
# The whole suite's modules travel with each pipeline, so a limit must leave room for them.
PAST_20MB = f"[0-9,]+ bytes, which is more than the limit of 20,000,000 bytes.*raise {FRAME}"


@contextlib.contextmanager
def tcp_pair():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as ours,
        listener.accept()[0] as theirs,
    ):
        yield Channel(ours, None), Channel(theirs, None)


def in_background(call, *arguments):
    threading.Thread(target=call, args=arguments, daemon=True).start()


def growing(sample):
    return {**sample, "data": np.zeros(30_000_000 if sample["id"] == 2 else 10, np.uint8)}


@pytest.mark.parametrize("timeout", [None, 60])
def test_the_end_of_a_large_array_arrives_though_nothing_follows(timeout):
    wake, data = (
        channel._WAKE_BYTES,
        np.random.default_rng(0).integers(256, size=6 << 20, dtype="B"),
    )
    with tcp_pair() as (sender, receiver):
        receiver.socket.settimeout(timeout)
        for size in (2 * wake - 1, 2 * wake, 2 * wake + 1, 5 * wake + 7, 1, 0):
            in_background(sender.send, Heartbeat(), [data[:size]])
            assert np.array_equal(receiver.receive().buffers[0], data[:size])


@pytest.mark.parametrize("timeout", [None, 60])  # With one, a call sends only what fits at once.
def test_a_frame_of_many_arrays_arrives_whole_with_its_descriptors(timeout):
    arrays = [np.full(9_000 + n, n, np.uint8) for n in range(100)]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(timeout)
        in_background(Channel(ours, None).send, Heartbeat(), arrays, [ours.fileno()])
        _, buffers, descriptors = Channel(theirs, None).receive()
    channel.close_all(descriptors)
    assert len(descriptors) == 1
    assert list(map(bytes, buffers)) == list(map(bytes, arrays))


@pytest.mark.parametrize("place", ["workers", "service"])
def test_a_batch_past_the_limit_is_an_error_and_no_crash(place, service, monkeypatch, caplog):
    where, data = {place: service if place == "service" else 1}, numbers(4).map(growing).batch(1)
    monkeypatch.setenv(FRAME, "20MB")
    taken = []
    with (
        fl.Loader(data, on_error="replace", **where) as loader,
        pytest.raises(fl.FeedlineError, match=f"A batch has {PAST_20MB}"),
    ):
        taken.extend(loader)
    assert ids(taken) == [[0], [1]]
    assert "goes to another" not in caplog.text
    monkeypatch.setenv(FRAME, "40MB")
    assert ids(run(data, **where)) == [[0], [1], [2], [3]]


def test_batches_that_fit_only_one_by_one_travel_so(monkeypatch):
    monkeypatch.setenv(FRAME, "2MB")
    data = numbers(40).batch(1).map(lambda b: np.full(800_000, b["id"][0], np.uint8))
    assert [batch[-1] for batch in run(data, workers=1)] == list(range(40))


def test_a_pipeline_past_the_trainers_limit_or_the_workers_is_refused(monkeypatch):
    data = numbers(2_600_000).take(2)
    monkeypatch.setenv(FRAME, "20MB")
    with fl.Service(workers=1) as strict:
        with pytest.raises(
            fl.FeedlineError, match=f"The pipeline, with its arrays, has {PAST_20MB}"
        ):
            run(data, service=strict.address)
        monkeypatch.setenv(FRAME, "40MB")
        with pytest.raises(fl.FeedlineError, match=f"cannot run this pipeline: .* {PAST_20MB}"):
            run(data, service=strict.address)
    with fl.Service(workers=1) as lenient:
        assert ids(run(data, service=lenient.address)) == [0, 1]


def test_claims_and_depths_are_refused_under_caps():
    output = capped("""
        import os, socket, struct
        from feedline.core.errors import FeedlineError
        from feedline.workers.wire import codec
        from feedline.workers.wire.channel import Channel
        from feedline.workers.wire.transport import Inbox

        def show(call, *arguments):
            try:
                call(*arguments)
            except FeedlineError as error:
                print(error)

        def receive(data):
            ours, theirs = socket.socketpair()
            theirs.sendall(data)
            Inbox(Channel(ours, None)).receive()

        show(receive, struct.pack("<IIQ", 0, 1, 10**11))
        show(receive, struct.pack("<II", 0, 2**32 - 1))
        show(receive, struct.pack("<IIQ", 0, 1, 10**10))
        for depth in (200, 10**6):
            show(codec.decode, b"\\x92\\xa4list" * depth + b"\\xc0", [])
        cycle = []
        cycle.append(cycle)
        show(codec.encode, cycle)
        os.environ["FEEDLINE_MAX_NESTING"] = "1000000000"
        show(codec.encode, cycle)
    """)
    size, count, memory, *depths = output.splitlines()
    assert FRAME in size and FRAME in count
    assert "The trainer has no memory left" in memory
    assert ["FEEDLINE_MAX_NESTING" in line for line in depths] == [True] * 4


def test_what_is_nested_up_to_the_limit_travels(service, monkeypatch):
    def nested(sample):
        for _ in range(149):
            sample = (sample,)
        return sample

    monkeypatch.setenv("FEEDLINE_MAX_NESTING", "150")
    data = numbers(2).map(nested).batch(2)
    assert frozen(run(data, service=service)) == frozen(run(data))


def test_a_named_tuple_travels_whatever_its_class_is_called():
    kind = type("Pair[int]", (collections.namedtuple("Pair", "x y"),), {})
    assert codec.decode(*codec.encode(kind(1, 2)))._asdict() == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    "node",
    [
        ["array", "<f8", [2**20], None],  # NumPy would give memory as it found it.
        ["array", "|u1", [1], b"two"],
        ["array", "|O", [1], bytes(8)],
        ["array", "(2,)f8", [1], bytes(16)],
        ["large", "|u1", [1], 5],
        ["named", "import os", ["x"], 1],
        ["dict", ["list"], 1],
        ["str", "text"],
        {"a": 1},
        msgspec.msgpack.Ext(1, b""),
    ],
    ids=lambda node: str(node) if isinstance(node, list) else type(node).__name__,
)
def test_a_value_that_no_worker_makes_is_refused(node):
    with pytest.raises(ValueError):
        codec.decode(msgspec.msgpack.encode(node), [])


def test_a_shared_process_that_cannot_send_an_answer_hangs_up(monkeypatch):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(Outbox, "send", fail)
    with (
        tcp_pair() as (ours, theirs),
        contextlib.closing(Peer(theirs, threading.Event(), is_shared=True)) as peer,
        pytest.raises(ConnectionError),
    ):
        peer.send(0, codec.encode(None))
        for _ in range(50):
            ours.expect(Heartbeat)


def test_a_warning_of_any_length_is_sent_with_its_start_and_its_end(monkeypatch):
    monkeypatch.setenv(FRAME, "0")
    with (
        tcp_pair() as (ours, theirs),
        contextlib.closing(Peer(theirs, threading.Event(), is_shared=False)) as peer,
    ):
        in_background(peer.note, "start" + "\udc80" * 2**21 + "end")
        while not isinstance(message := ours.receive().message, Note):
            pass
    assert message.text.startswith("start") and message.text.endswith("end")


def test_a_program_that_dies_of_sigpipe_outlives_its_peer():
    output = capped("""
        import signal, socket
        from feedline.workers.wire.channel import Channel
        from feedline.workers.wire.messages import Heartbeat

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        ours, theirs = socket.socketpair()
        theirs.close()
        for descriptors in ([], [1]):
            try:
                Channel(ours, None).send(Heartbeat(), descriptors=descriptors)
            except BrokenPipeError:
                print("lost")
    """)
    assert output.split() == ["lost", "lost"]


def test_a_connections_keys_are_not_shown():
    session = Session(MacKey(b"upward", True), MacKey(b"downward", False))
    assert "ward" not in f"{session} {Attach(session, '')}"


@pytest.mark.parametrize("long", [b"ab" * 50, "ab" * 50, "\udc80é" * 50], ids=ascii)
def test_long_bytes_and_strings_stay_outside_the_tree(long, monkeypatch):
    monkeypatch.setattr(codec, "LONG_BYTES", 100)
    value = {"alone": long, "column": [long[:3], long], "gaps": [None, long]}
    encoded = codec.encode(value)
    assert len(encoded.tree) < 100
    assert frozen(codec.decode(encoded.tree, encoded.arrays)) == frozen(value)


def test_a_worker_holds_a_large_record_at_most_twice(tmp_path):
    def peak():
        status = Path(f"/proc/{worker_processes()[0].pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])

    (path := tmp_path / "line.txt").write_bytes(b"x" * codec.LONG_BYTES)
    with fl.Loader(fl.text_lines(path).batch(1), workers=1) as loader:
        (batch,) = loader
        assert batch["text"] == [path.read_text()]
        assert peak() < 2 * codec.LONG_BYTES + 60e6
