import contextlib
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from feedline.service import trust
from feedline.service.channel import Channel, Seal, Seals
from feedline.service.messages import Failed
from feedline.service.network import Address, connect
from feedline.service.trust import Role
from support import ids, numbers, run, wait_until, worker_processes


@pytest.fixture
def worker_address():
    with fl.Service(workers=1) as service:
        yield wait_until(lambda: service._worker._server).address


def test_a_wrong_token_is_refused_at_once_and_not_shown(service, monkeypatch):
    monkeypatch.setenv("FEEDLINE_TOKEN", "s3cret")
    with pytest.raises(fl.FeedlineError, match=f"{service} has another token.*FEEDLINE_TOKEN") as e:
        run(numbers(2), service=service, service_timeout=1000)
    assert "s3cret" not in str(e.value)


def test_a_worker_starts_no_process_for_a_wrong_token_garbage_or_silence(
    worker_address, monkeypatch, caplog
):
    monkeypatch.setattr(trust, "HANDSHAKE_SECONDS", 0.5)
    with (
        pytest.raises(fl.FeedlineError, match="another token"),
        connect(worker_address, Role.WORKER, b"wrong"),
    ):
        pass
    for opening in (b"GET / HTTP/1.1\r\n\r\n", b""):
        with socket.create_connection(worker_address) as peer:
            peer.sendall(opening)
            with contextlib.suppress(ConnectionResetError):
                while peer.recv(100):
                    assert not worker_processes()
    assert "is not Feedline" in caplog.text
    assert "which has another token" in caplog.text


def test_a_workers_port_is_not_taken_for_a_dispatcher(worker_address):
    with pytest.raises(fl.FeedlineError, match="is not a dispatcher"):
        run(numbers(2), service=str(worker_address))


@pytest.mark.parametrize(
    ("version", "message"), [(trust.PROTOCOL_VERSION, "another token"), (99, "version 99")]
)
def test_a_server_must_prove_itself_too(version, message):
    def impostor():
        with listener.accept()[0] as peer:
            peer.sendall(trust._GREETING.pack(b"FEEDLINE", version, Role.DISPATCHER, 0, b"", b""))
            peer.recv(trust._GREETING.size, socket.MSG_WAITALL)
            if proof := peer.recv(32, socket.MSG_WAITALL):
                peer.sendall(proof)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=impostor, daemon=True).start()
        with pytest.raises(fl.FeedlineError, match=message):
            run(numbers(2), service=str(Address(*listener.getsockname())))


@pytest.mark.parametrize("on_loopback", [True, False])
def test_code_is_always_signed_and_batches_are_off_loopback(service, monkeypatch, on_loopback):
    monkeypatch.setattr(trust, "is_loopback", lambda ip: on_loopback)
    with connect(Address.parse(service), Role.DISPATCHER, trust.load_token()) as channel:
        assert channel.seals.outgoing.covers_buffers
        assert channel.seals.incoming.covers_buffers != on_loopback
        assert channel.seals.incoming.key != channel.seals.outgoing.key


def deliver(data, frames=1):
    seal = Seal(b"key", True)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.close()
        channel = Channel(ours, Seals(seal, seal))
        return [channel.receive() for _ in range(frames)]


def test_a_changed_cut_or_replayed_frame_is_refused():
    seal = Seal(b"key", True)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(ours, Seals(seal, seal)).send(Failed(1, "text"), [np.arange(5, dtype=np.uint8)])
        frame = theirs.recv(1000)
    ((message, (buffer,), _),) = deliver(frame)
    assert (message, buffer.tolist()) == (Failed(1, "text"), [0, 1, 2, 3, 4])
    for place in range(len(frame)):
        changed = frame[:place] + bytes([frame[place] ^ 0x81]) + frame[place + 1 :]
        for data in (changed, frame[:place]):
            with pytest.raises(ConnectionError):
                deliver(data)
    with pytest.raises(ConnectionError, match="changed"):
        deliver(frame + frame, frames=2)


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
