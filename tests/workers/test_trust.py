import contextlib
import functools
import resource
import signal
import socket
import stat
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from feedline.service.net import listener as listening
from feedline.service.net.listener import LOOPBACK, Address
from feedline.service.net.network import Server, connect
from feedline.workers.wire import trust
from feedline.workers.wire.channel import BadFrameError, Channel, _Tags
from feedline.workers.wire.messages import MacKey, Ready, Refusal, Session
from feedline.workers.wire.trust import Role
from support import free_port, ids, numbers, run, wait_until, worker_processes


def echo(channel):
    while True:
        message, buffers, _ = channel.receive()
        channel.send(message, buffers)


@contextlib.contextmanager
def echo_server(role=Role.DISPATCHER):
    with contextlib.closing(Server(Address(LOOPBACK, 0), role, b"token", echo)) as server:
        yield server.address


def answers(channel):
    channel.send(Ready())
    return channel.expect(Ready)


def await_hang_up(peer, seconds):
    """A TimeoutError if the other end keeps the connection for so long."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ConnectionResetError):
        while True:
            peer.settimeout(max(0.001, deadline - time.monotonic()))
            if not peer.recv(4096):
                return


def announce(channel, length, sizes=()):
    """Send a frame's lengths, properly tagged, but no buffers."""
    tags = _Tags(channel.session.outgoing, 0)
    prefix, rest = struct.pack("<II", length, len(sizes)), struct.pack(f"<{len(sizes)}Q", *sizes)
    channel.socket.sendall(prefix + tags.after(prefix) + (rest and rest + tags.after(rest)))


def test_a_wrong_token_is_refused_at_once_and_not_shown(service, monkeypatch):
    monkeypatch.setenv("FEEDLINE_TOKEN", "s3cret")
    with pytest.raises(fl.FeedlineError, match=f"{service} has another token.*FEEDLINE_TOKEN") as e:
        run(numbers(2), service=service, service_timeout=1000)
    assert "s3cret" not in str(e.value)


def test_bad_peers_are_refused_quickly_while_a_job_carries_on(launch):
    servers = {role: Address(LOOPBACK, free_port()) for role in (Role.DISPATCHER, Role.WORKER)}
    at_dispatcher, at_worker = servers.values()
    dispatcher = launch("dispatcher", "--port", at_dispatcher.port)
    worker = launch("worker", at_dispatcher, "--processes=1", "--port", at_worker.port)
    other_version = b"FEEDLINE" + struct.pack("<H", 99)
    openings = [b"GET / HTTP/1.1\r\n\r\n", other_version, other_version + bytes(999), b"\xff" * 99]
    at_once = trust.HANDSHAKE_SECONDS - 1  # So not for a timeout.

    with fl.Loader(numbers(10**5).batch(1), service=str(at_dispatcher)) as loader:
        batches = iter(loader)
        taken = [next(batches)]
        serving = worker_processes(worker.pid)
        silent = [socket.create_connection(address) for address in servers.values()]
        for role, address in servers.items():
            with (
                pytest.raises(fl.FeedlineError, match="another token"),
                connect(address, role, b"no"),
            ):
                pass
            for opening in openings:
                with socket.create_connection(address) as peer:
                    peer.sendall(opening)
                    await_hang_up(peer, at_once)
                taken.append(next(batches))
                assert worker_processes(worker.pid) == serving
        for role, address in servers.items():
            with connect(address, role, trust.load_token()) as channel:
                announce(channel, *((0, [2**40]) if role is Role.WORKER else (2**20 + 1,)))
                # A job would be in that frame. A worker's process must start before it can refuse.
                await_hang_up(channel.socket, 30 if role is Role.WORKER else at_once)
        for peer in silent:
            peer.close()
        taken += [next(batches) for _ in range(100)]
        assert set(serving) <= set(worker_processes(worker.pid))
    assert ids(taken) == [[n] for n in range(len(taken))]

    for server in (worker, dispatcher):
        server.kill(signal.SIGTERM)
        log = server.communicate()[0]
        assert "Traceback" not in log
        for why in ("it has another token", "it is not Feedline", "it speaks version 99"):
            assert f"Refused a peer at 127.0.0.1: {why}" in log
    assert "a frame has 1,048,577 bytes, and the limit is 1,048,576" in log


def test_a_silent_peer_is_hung_up_on(monkeypatch):
    monkeypatch.setattr(trust, "HANDSHAKE_SECONDS", 0.1)
    with echo_server() as address, socket.create_connection(address) as peer:
        await_hang_up(peer, 10)


def test_a_trickle_of_bytes_does_not_prolong_a_handshake(monkeypatch):
    monkeypatch.setattr(trust, "HANDSHAKE_SECONDS", 0.3)
    greeting = trust._GREETING.pack(b"FEEDLINE", trust.PROTOCOL_VERSION, Role.CLIENT, 0, 0, b"")
    with (
        echo_server() as address,
        socket.create_connection(address) as peer,
        pytest.raises(ConnectionError),
    ):
        for byte in greeting:
            peer.sendall(bytes([byte]))
            time.sleep(0.1)


def test_silent_connections_do_not_lock_real_peers_out(monkeypatch):
    monkeypatch.setattr(trust, "HANDSHAKE_SECONDS", 60)
    with echo_server() as address, contextlib.ExitStack() as stack:

        def silent(host):
            peer = stack.enter_context(socket.create_connection(address, 30, (host, 0)))
            peer.recv(trust._GREETING.size, socket.MSG_WAITALL)
            return peer

        proven = stack.enter_context(connect(address, Role.DISPATCHER, b"token"))
        slow = silent("127.0.0.2")
        crowd = [silent(LOOPBACK) for _ in range(listening.MAX_UNPROVEN_PEERS + 20)]
        with connect(address, Role.DISPATCHER, b"token") as newcomer:
            assert answers(newcomer) and answers(proven)
        for peer in crowd[:21]:
            await_hang_up(peer, 10)
        for peer in (slow, crowd[-1]):  # Another host's is kept, although it is the oldest.
            with pytest.raises(TimeoutError):
                await_hang_up(peer, 0.05)


def test_a_flood_of_refusals_does_not_fill_the_log(caplog):
    def refused(opening):
        with socket.create_connection(address) as peer:
            peer.sendall(opening)
            await_hang_up(peer, 10)

    with echo_server() as address:
        for _ in range(20):
            refused(b"the same")
        assert len(caplog.records) == 1
        for number in range(50):
            refused(b"%8d" % number)
    assert len(caplog.records) == listening.MAX_REFUSALS_A_MINUTE
    assert caplog.text.count("No more refusals") == 1


def limited_server(start, soft, hard):
    script = f"""
import resource, threading
from feedline.service.net.listener import Address
from feedline.service.net.network import Server
from feedline.workers.wire.trust import Role
resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))
echo = lambda channel: [channel.send(frame.message) for frame in iter(channel.receive, None)]
print(Server(Address("127.0.0.1", 0), Role.DISPATCHER, b"token", echo).address, flush=True)
threading.Event().wait()
"""
    process = start("-c", script)
    return process, Address.parse(process.stdout.readline())


def test_a_server_holds_1000_workers_and_512_ranks_under_the_usual_soft_limit(start):
    if listening._allow_descriptors(4096) < 4096:
        pytest.skip(f"`ulimit -n` is {resource.getrlimit(resource.RLIMIT_NOFILE)}")
    _, address = limited_server(start, 1024, 4096)
    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(connect(address, Role.DISPATCHER, b"token")) for _ in range(1512)
        ]
        assert all(map(answers, peers))


def test_a_full_server_says_so_and_has_room_again_later(start):
    server, address = limited_server(start, 64, 64)

    def has_room():
        with (
            contextlib.suppress(ConnectionRefusedError),
            connect(address, Role.DISPATCHER, b"token"),
        ):
            return True

    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(connect(address, Role.DISPATCHER, b"token")) for _ in range(32)
        ]
        with pytest.raises(OSError, match="no room"), connect(address, Role.DISPATCHER, b"token"):
            pass
        assert "the limit is 32 connections. Raise `ulimit -Hn`" in server.stdout.readline()
        assert all(map(answers, peers))
    wait_until(has_room)


def test_a_workers_port_is_not_taken_for_a_dispatcher():
    with (
        echo_server(Role.WORKER) as address,
        pytest.raises(fl.FeedlineError, match="another part of Feedline"),
    ):
        run(numbers(2), service=str(address))


def test_a_share_key_reaches_the_server():
    def tell(channel):
        channel.send(Refusal(channel.session.share_key.decode()))

    with (
        contextlib.closing(Server(Address(LOOPBACK, 0), Role.WORKER, b"token", tell)) as server,
        connect(server.address, Role.WORKER, b"token", b"the third") as channel,
    ):
        assert channel.expect(Refusal).why == "the third"


@pytest.mark.parametrize(
    ("opening", "message"),
    [
        (
            trust._GREETING.pack(b"FEEDLINE", trust.PROTOCOL_VERSION, Role.DISPATCHER, 0, 0, b""),
            "another token",
        ),
        (b"FEEDLINE\x63\0", "version 99"),
        (b"FEEDLINE\x63\0" + bytes(999), "version 99"),
    ],
    ids=["an echoed proof", "a shorter greeting", "a longer greeting"],
)
def test_a_server_must_prove_itself_too(opening, message):
    def impostor():
        with listener.accept()[0] as peer, contextlib.suppress(ConnectionError):
            peer.sendall(opening)
            peer.recv(trust._GREETING.size + trust._WISHES.size, socket.MSG_WAITALL)
            peer.sendall(peer.recv(32, socket.MSG_WAITALL))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=impostor, daemon=True).start()
        with pytest.raises(fl.FeedlineError, match=message):
            run(numbers(2), service=str(Address(*listener.getsockname())))


@pytest.mark.parametrize("on_loopback", [True, False])
def test_code_is_always_signed_and_batches_are_off_loopback(service, monkeypatch, on_loopback):
    monkeypatch.setattr(trust, "is_loopback", lambda ip: on_loopback)
    with connect(Address.parse(service), Role.DISPATCHER, trust.load_token()) as channel:
        assert channel.session.outgoing.covers_buffers
        assert channel.session.incoming.covers_buffers != on_loopback
        assert channel.session.incoming.key != channel.session.outgoing.key


def deliver(data, frames=1):
    mac_key = MacKey(b"key", True)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.close()
        channel = Channel(ours, Session(mac_key, mac_key))
        return [channel.receive() for _ in range(frames)]


def test_a_changed_cut_or_replayed_frame_is_refused():
    mac_key = MacKey(b"key", True)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(ours, Session(mac_key, mac_key)).send(
            Refusal("text"), [np.arange(5, dtype=np.uint8)]
        )
        frame = theirs.recv(1000)
    ((message, (buffer,), _),) = deliver(frame)
    assert (message, buffer.tolist()) == (Refusal("text"), [0, 1, 2, 3, 4])
    for place in range(len(frame)):
        changed = frame[:place] + bytes([frame[place] ^ 0x81]) + frame[place + 1 :]
        for data in (changed, frame[:place]):
            with pytest.raises(ConnectionError):
                deliver(data)
    with pytest.raises(ConnectionError, match="changed"):
        deliver(frame + frame, frames=2)


def test_no_length_is_waited_for_or_allocated_before_it_is_proven_and_within_limits():
    session = Session(MacKey(b"key", True), MacKey(b"key", True))

    def refusal(send, **options):
        ours, theirs = socket.socketpair()
        with ours, theirs, pytest.raises(BadFrameError) as caught:
            ours.settimeout(10)
            send(Channel(theirs, session))
            Channel(ours, session, **options).receive(allocate=pytest.fail)
        return str(caught.value)

    def forged_sizes(channel):
        prefix = struct.pack("<II", 0, 1)
        tag = _Tags(session.outgoing, 0).after(prefix)
        channel.socket.sendall(prefix + tag + struct.pack("<Q", 2**35) + bytes(32))

    forged_prefix = struct.pack("<II", 2**31, 0) + bytes(32)
    assert "changed" in refusal(lambda channel: channel.socket.sendall(forged_prefix))
    assert "changed" in refusal(forged_sizes)
    for sizes in ([2**63, 2**63], [64 * 10**9], [0] * 10**4 + [2**40]):
        assert "FEEDLINE_MAX_FRAME_SIZE" in refusal(
            functools.partial(announce, length=0, sizes=sizes)
        )
    assert "is 1,048,576" in refusal(lambda channel: announce(channel, 0, [2**20]), small=True)
    assert "is 1,048,576" in refusal(lambda channel: announce(channel, 0, [0] * 99), small=True)


def test_the_token_is_made_once_for_its_owner_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("FEEDLINE_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert ids(run(numbers(2), workers=1)) == [0, 1]
    assert list(tmp_path.iterdir()) == []  # Local workers need none.
    with ThreadPoolExecutor(8) as threads:
        (token,) = set(threads.map(lambda _: trust.load_token(), range(8)))
    (file,) = (tmp_path / "feedline").iterdir()
    assert len(token) == 64
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o644)
    with pytest.raises(fl.FeedlineError, match="open to other users"):
        fl.Service()
