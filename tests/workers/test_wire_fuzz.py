"""Seeded garbage for each layer of the protocol, on loopback. It must end in a clean refusal.

For a longer run: WIRE_FUZZ_ROUNDS=100 pytest tests/workers/test_wire_fuzz.py
"""

import contextlib
import math
import os
import random
import re
import socket
import struct
import threading
import urllib.request
from collections import Counter, namedtuple

import msgspec
import numpy as np
import pytest
from msgspec.msgpack import decode, encode

import feedline as fl
from feedline.core import limits
from feedline.pipeline.request import Chunk, Listing, Part, Scan, Step, Trial
from feedline.service.net.listener import LOOPBACK, Address
from feedline.service.net.network import Server, connect
from feedline.service.remote import _Ring
from feedline.workers.job import Job, versions
from feedline.workers.pool.link import Link
from feedline.workers.wire import codec, trust
from feedline.workers.wire.channel import Channel, _Tags
from feedline.workers.wire.messages import (
    Done,
    Heartbeat,
    Load,
    Note,
    Ready,
    Refusal,
    Slot,
    Work,
)
from feedline.workers.wire.reports import (
    Directory,
    Inquiry,
    Offer,
    Overview,
    Progress,
    Report,
)
from feedline.workers.wire.transport import Inbox, Reply
from feedline.workers.wire.trust import Role
from support import free_port, ids, numbers, run, wait_until

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

ROUNDS = int(os.environ.get("WIRE_FUZZ_ROUNDS", "1"))
ESCAPE = "\x1b]0;owned\x07"
JUNK = [
    *(None, True, 0, 1, -1, 255, 2**31, 2**63 - 1, 2**64 - 1, -(2**63), 0.0, math.nan, math.inf),
    *("", ESCAPE, "list", "array", "named", "<f8", "|O", b"", b"\xff" * 8, [], [[]], {"a": 1}),
    msgspec.msgpack.Ext(1, b""),
    msgspec.Raw(b"\x91" * 2000 + b"\xc0"),
    msgspec.Raw(b"\xdd\xff\xff\xff\xff"),
]

VALUE = {
    "small": np.arange(6).reshape(2, 3),
    "large": np.zeros((256, 256), np.uint8),
    "others": [np.float32(1), 2**70, "\udc80", ["a", "b"], (None, b"x")],
    7: namedtuple("Point", "x y")(1.5, True),
}
PARTS = (Part(b"", 0, 0, 8),)
STEP = Step(0, 0, 0, 2, 2)
READ = Chunk(PARTS, 0, np.arange(2, dtype=np.uint64).tobytes(), bytes(16), False, steps=(STEP,))
TWO_STEPS = msgspec.structs.replace(READ, steps=(Step(0, 0, 0, 1, 1), Step(1, 0, 0, 1, 1)))
REQUESTS = [READ, Listing(()), Scan(PARTS, False), TWO_STEPS, Trial(READ, 0)]
PROGRESS = Progress("a", "a.py", "shared", 0, 1, 2, 3, 4, 0, 5.0, 1.0, 2.0)
OFFER = Offer("b", "", 9, 2)


def seeded(count):
    return (random.Random(seed) for seed in range(count * ROUNDS))


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        old, new = rng.choice([(1, 1), (1, 1), (0, 1), (1, 0), (8, 8), (len(data), 0)])
        data[start : start + old] = rng.choice([rng.randbytes(new), b"\xff" * new])
    return bytes(data)


def mutant(data, rng):
    """MessagePack with bytes damaged, or more often with one of its values replaced or left out."""
    if rng.random() < 0.25:
        return damaged(data, rng)

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], list | dict):
                yield from places(node[key])

    node, key = rng.choice(list(places(tree := decode(data))))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = rng.choice(JUNK)
    return encode(tree)


def framed(body, buffers=(), mac_key=None, number=0):
    tags = _Tags(mac_key, number)
    prefix = struct.pack("<II", len(body), len(buffers))
    rest = struct.pack(f"<{len(buffers)}Q", *map(len, buffers)) + body
    head = prefix + tags.after(prefix) + rest + tags.after(rest)
    return b"".join([head, *buffers, tags.after_buffers(buffers)])


def send_raw(channel, body, buffers=()):
    channel.socket.sendall(framed(body, buffers, channel.session.outgoing, channel._sent))
    channel._sent += 1


def garbage_answer(rng, ticket=0):
    tree, (large,) = codec.encode(VALUE)
    layer = rng.randrange(4)
    tree = mutant(tree, rng) if layer == 0 else tree
    spans = encode([("function", "f", 0.0, 0.1)])
    spans = mutant(spans, rng) if layer == 1 else spans
    slots = rng.choice([[None]] * 6 + [[], [None, None], [Slot(0, 1, rng.random() < 0.5)]])
    done = Done(ticket, None, msgspec.Raw(tree), slots, 0.1, msgspec.Raw(spans))
    body = encode(done if rng.random() < 0.9 else Note(ESCAPE))
    frame = framed(mutant(body, rng) if layer == 2 else body, [large.tobytes()])
    return damaged(frame[:24], rng) + frame[24:] if layer == 3 else frame


def read_to_the_end(connection):
    """A TimeoutError if the other end keeps the connection."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
    connection.settimeout(60)
    with contextlib.suppress(ConnectionError):
        while connection.recv(65536):
            pass


def test_the_codec():
    tree, (large,) = codec.encode(VALUE)
    endings = Counter()
    for rng in seeded(2000):
        try:
            codec.decode(mutant(tree, rng), [large.reshape(-1)])
            endings["a value"] += 1
        except (ValueError, fl.FeedlineError):
            endings["refused"] += 1
    assert len(endings) == 2


def test_a_trainers_link(caplog):
    endings = Counter()
    for rng in seeded(400):
        ours, theirs = socket.socketpair()
        with ours, theirs, Link(Channel(ours, None), None, 0) as link:
            link._asked.append(0)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
            theirs.sendall(garbage_answer(rng))
            theirs.close()
            try:
                reply = link.receive()
            except (OSError, fl.FeedlineError) as error:
                assert str(error).isprintable() and len(str(error)) < 1000
                reply = error
        if isinstance(reply, Reply):
            assert reply.ticket == 0
        endings[type(reply).__name__] += 1
    assert {"Reply", "Heartbeat", "BadFrameError", "ConnectionError"} <= set(endings)
    assert "owned" in caplog.text and not re.search("[\x07\x1b]", "".join(caplog.messages))


def test_a_trainers_view_of_the_directory():
    """Nothing connects to these offers, whose hosts could be anything."""
    directory, sizes = encode(Directory([OFFER, Offer("c", "", 7, 3)])), set()
    for rng in seeded(500):
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(ConnectionError):
            theirs.sendall(framed(mutant(directory, rng)))
            ring = _Ring(Channel(ours, None).expect(Directory).offers or [])
            assert all(0 < offer.port < 65536 for offer in ring.workers)
            sizes.add(ring.size)
    assert 5 in sizes


def test_a_trainers_handshake():
    greeting = trust._GREETING.pack(b"FEEDLINE", trust.PROTOCOL_VERSION, Role.WORKER, 0, 0, b"")
    with socket.create_server((LOOPBACK, 0)) as listener:
        for rng in seeded(200):
            with (
                socket.create_connection(listener.getsockname()) as ours,
                listener.accept()[0] as theirs,
                pytest.raises((ConnectionError, trust.RefusedError)),
            ):
                theirs.sendall(damaged(greeting + bytes(32), rng))
                theirs.shutdown(socket.SHUT_WR)
                trust.shake_hands(ours, b"token", Role.CLIENT, Role.WORKER)


def test_a_trainer_gives_a_senseless_workers_work_to_another(caplog):
    def babble(channel):
        channel.send(Heartbeat())
        channel.receive()
        channel.send(Ready(ESCAPE))
        work = channel.expect(Work)
        done = Done(work.ticket, None, msgspec.Raw(b"\x91\x00"))
        with contextlib.suppress(OSError):
            send_raw(channel, rng.choice([rng.randbytes(20), encode(done), encode(work)]))
        read_to_the_end(channel.socket)

    rng, token = random.Random(0), trust.load_token()
    with (
        fl.Service(workers=1) as service,
        contextlib.closing(Server(Address(LOOPBACK, 0), Role.WORKER, token, babble)) as babbler,
        fl.Loader(numbers(10).repeat().batch(1), service=service.address) as loader,
    ):
        batches = iter(loader)
        taken = [next(batches)]
        with connect(Address.parse(service.address), Role.DISPATCHER, token) as reporting:
            while caplog.text.count("goes to another") < 3:
                reporting.send(Report(Offer("babbler", "", babbler.address.port, 3), 1, False))
                reporting.expect(Ready)
                taken += [next(batches) for _ in range(20)]
    assert ids(taken) == [[step % 10] for step in range(len(taken))]
    assert "owned" in caplog.text and not re.search("[\x07\x1b]", "".join(caplog.messages))


def test_servers_keep_serving_and_show_neither_the_token_nor_escape_codes(launch):
    places = {role: Address(LOOPBACK, free_port()) for role in (Role.DISPATCHER, Role.WORKER)}
    at_dispatcher, at_worker = places.values()
    metrics, token = free_port(), trust.load_token()
    commands = [
        ("dispatcher", "--port", at_dispatcher.port, "--metrics-port", metrics),
        ("worker", at_dispatcher, "--processes=1", "--port", at_worker.port),
    ]
    servers = [launch(*arguments) for arguments in commands]
    shown = []
    readers = [threading.Thread(target=shown.extend, args=(s.stdout,)) for s in servers]
    for reader in readers:
        reader.start()

    def workers():
        with contextlib.suppress(OSError), connect(at_dispatcher, Role.DISPATCHER, token) as asking:
            asking.send(Inquiry())
            return [report.offer.port for report in asking.expect(Overview).workers]

    wait_until(workers)
    for role, address in places.items():
        fuzz_handshake(address, role, token)
    shown += fuzz_dispatcher(at_dispatcher, token, f"http://{LOOPBACK}:{metrics}/metrics")
    fuzz_worker(at_worker, token)

    wait_until(lambda: workers() == [at_worker.port])  # Or a trainer would follow up the garbage.
    assert ids(run(numbers(4).batch(2), service=str(at_dispatcher))) == [[0, 1], [2, 3]]
    for server, reader in zip(servers, readers, strict=True):
        server.kill()
        reader.join()
    assert "Refused a peer" in (text := "".join(shown))
    assert "Traceback" not in text, text[text.index("Traceback") :][:3000]
    assert token.decode() not in text and "\x1b" not in text


def fuzz_handshake(address, role, token):
    greeting = trust._GREETING.pack(b"FEEDLINE", trust.PROTOCOL_VERSION, Role.CLIENT, 0, 0, b"")
    for rng in seeded(60):
        with socket.create_connection(address) as peer:
            peer.sendall(damaged(greeting, rng) + rng.randbytes(rng.choice([0, 224, 500])))
            read_to_the_end(peer)
    with pytest.raises(fl.FeedlineError) as refusal, connect(address, role, token + b"x"):
        pass
    assert token.decode() not in str(refusal.value)


def fuzz_dispatcher(address, token, metrics):
    """Returns the pages of metrics that were served meanwhile."""
    messages, pages = [Report(OFFER, 1, False), PROGRESS, Inquiry()], []
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for rng in seeded(150):
        body = encode(rng.choice(messages))
        with connect(address, Role.DISPATCHER, token) as channel:
            if rng.random() < 0.2:
                channel.socket.sendall(damaged(framed(body, mac_key=channel.session.outgoing), rng))
            else:
                with contextlib.suppress(ConnectionError):
                    for each in (body, mutant(body, rng))[rng.randrange(2) :]:
                        send_raw(channel, each)
                        channel.receive()
                    with opener.open(metrics, timeout=60) as page:
                        pages.append(page.read().decode())
            read_to_the_end(channel.socket)
    return pages


def fuzz_worker(address, token):
    """All share one process, which saves starting many, and it must outlast them."""
    job = Job(numbers(8).batch(2)._pipeline)

    @contextlib.contextmanager
    def loaded():
        with connect(address, Role.WORKER, token, b"shared") as channel:
            channel.socket.settimeout(60)
            job.send(channel)
            while not isinstance(channel.receive().message, Ready):
                pass
            yield channel

    def outcome(channel):
        while not isinstance(reply := Inbox(channel).receive(), Reply):
            pass
        return reply.outcome

    with loaded() as bystander:
        for rng in seeded(150):
            body = encode(Work(0, rng.choice(REQUESTS), []))
            with loaded() as channel, contextlib.suppress(ConnectionError):
                if rng.random() < 0.1:
                    channel.socket.sendall(
                        damaged(framed(body, [], channel.session.outgoing, 1), rng)
                    )
                    read_to_the_end(channel.socket)
                else:
                    send_raw(channel, mutant(body, rng))
                    outcome(channel)
        for rng in seeded(30):
            with connect(address, Role.WORKER, token, b"shared") as channel:
                load = encode(Load(versions(), limits.current(), [(0, 0), (0, 8)]))
                send_raw(channel, mutant(load, rng), [bytes(8)] * rng.randrange(3))
                read_to_the_end(channel.socket)
        with connect(address, Role.WORKER, token) as channel:  # This one has its own process.
            channel.send(Load(versions(), {}, []), [np.zeros(8, np.uint8)])
            while not isinstance(channel.receive().message, Refusal):
                pass
        bystander.send(Work(0, READ, []))
        assert ids(outcome(bystander).value.columns) == [[0, 1]]
