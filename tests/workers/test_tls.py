import contextlib
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

import feedline as fl
from feedline.service.net.listener import LOOPBACK, Address
from feedline.service.net.network import Server, connect
from feedline.workers.wire import channel as channels
from feedline.workers.wire import tls, trust
from feedline.workers.wire.channel import Channel, hang_up
from feedline.workers.wire.messages import Ready, Refusal
from feedline.workers.wire.trust import RefusedError, Role
from support import frozen, numbers, run, wait_until, write_tar

NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


@pytest.fixture(scope="module")
def pem(program, tmp_path_factory):
    """`pem(name)` is a certificate's file, and `pem(name, "key")` its key's."""
    folder = tmp_path_factory.mktemp("certificates")

    def openssl(command):
        arguments = [program("openssl"), *command.split()]
        subprocess.run(arguments, cwd=folder, check=True, capture_output=True)

    for name in ("shared", "other", "authority"):  # The manual's command.
        files = f"-keyout {name}.key -out {name}.crt"
        openssl(f"req -x509 {NEW_KEY} -days 365 -subj /CN=feedline {files}")
    for name, days in (("first", 1), ("second", 1), ("expired", 0)):
        openssl(f"req {NEW_KEY} -subj /CN={name} -keyout {name}.key -out {name}.csr")
        signer = "-CA authority.crt -CAkey authority.key -CAcreateserial"
        openssl(f"x509 -req -in {name}.csr {signer} -days {days} -out {name}.crt")
    openssl("pkey -in shared.key -aes256 -passout pass:word -out locked.key")
    time.sleep(1.1)  # A certificate for no days is good for the second in which it was made.
    return lambda name, kind="crt": folder / f"{name}.{kind}"


@pytest.fixture
def use(pem, monkeypatch):
    """Sets the environment. A server keeps the settings that it started with."""

    def use_certificate(name, authority=None):
        files = {"CERT": name and pem(name), "KEY": name and pem(name, "key")}
        for setting, path in {**files, "CA": authority and pem(authority)}.items():
            monkeypatch.setenv(f"FEEDLINE_TLS_{setting}", str(path or ""))

    return use_certificate


def echo(channel):
    while True:
        message, buffers, _ = channel.receive()
        channel.send(message, buffers)


@contextlib.contextmanager
def server(handle=echo, role=Role.DISPATCHER):
    with contextlib.closing(Server(Address(LOOPBACK, 0), role, trust.load_token(), handle)) as made:
        yield made.address


def ask(address):
    with connect(address, Role.DISPATCHER, trust.load_token()) as channel:
        channel.send(Ready())
        return channel.expect(Ready)


class Tap:
    """Sends this process's connections through a proxy on loopback, which records them."""

    def __init__(self):
        self.recordings = []
        self.change = lambda data, is_upward, offset: data
        self._connect = socket.create_connection

    def connect(self, address, timeout):
        far = self._connect(address)
        with socket.create_server((LOOPBACK, 0)) as listener:
            connection = self._connect(listener.getsockname(), timeout)
            near = listener.accept()[0]
        threading.Thread(target=self._relay, args=(near, far), daemon=True).start()
        return connection

    def _relay(self, near, far):
        with near, far, ThreadPoolExecutor(1) as thread:
            thread.submit(self._copy, near, far, True)
            self._copy(far, near, False)

    def _copy(self, source, target, is_upward):
        self.recordings.append(recording := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                recording += data
                target.sendall(self.change(data, is_upward, len(recording) - len(data)))
        hang_up(source), hang_up(target)


@pytest.fixture
def tap(monkeypatch):
    made = Tap()
    monkeypatch.setattr(socket, "create_connection", made.connect)
    return made


def flipped(data, place):
    if not 0 <= place < len(data):
        return data
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("certificate", [None, "shared"])
def test_nothing_shows_on_the_wire_and_batches_equal_local_ones(certificate, use, tap, tmp_path):
    files = {f"{n}.txt": b"a private sample %d" % n for n in range(12)}
    shard = write_tar(tmp_path / "a-private-name.tar", files)

    def widen(sample):
        large = np.frombuffer(b"a private array " * 20_000, np.uint8)
        return {**sample, "large": large, "note": "a private constant"[:1]}

    data = fl.webdataset(shard).shuffle().map(widen).batch(4)
    use(certificate)
    with fl.Service(workers=1) as service:
        assert frozen(run(data, service=service.address)) == frozen(run(data))
    traffic = b"".join(tap.recordings)
    assert len(traffic) > 12 * 320_000
    secrets = [b"private sample", b"private array", b"private-name", b"private constant", b"pickle"]
    assert [secret for secret in secrets if secret in traffic] == ([] if certificate else secrets)


@pytest.mark.parametrize(
    ("theirs", "ours", "trainer_is_told", "server_logs"),
    [
        (["shared"], [None], "uses TLS, and this process does not", "does not use TLS"),
        ([None], ["shared"], "does not use TLS, and this process does", "uses TLS"),
        (["other"], ["shared"], r"not trusted here \(self.signed", "does not trust"),
        (["shared"], ["other", "shared"], "does not trust.*FEEDLINE_TLS_CERT", "not trusted here"),
        (["expired"], ["first", "expired"], "certificate has expired", "certificate expired"),
        (["first", "authority"], ["expired", "authority"], "certificate expired", "has expired"),
    ],
)
def test_a_mismatch_is_refused_at_once_and_both_ends_say_why(
    theirs, ours, trainer_is_told, server_logs, use, caplog
):
    served = []
    use(*theirs)
    with server(served.append) as address:
        use(*ours)
        with pytest.raises(fl.FeedlineError, match=f"dispatcher at {address}.*{trainer_is_told}"):
            run(numbers(2), service=str(address), service_timeout=1000)
        wait_until(lambda: server_logs in caplog.text)
    assert not served


def test_a_worker_with_an_untrusted_certificate_exits(use, launch):
    use("shared")
    with server() as address:
        use("other", "shared")
        worker = launch("worker", address)
        assert "does not trust the TLS certificate" in worker.communicate()[0]
    assert worker.returncode == 1


@pytest.mark.parametrize(
    ("setting", "file", "message"),
    [
        ("CERT", None, "FEEDLINE_TLS_KEY is set but FEEDLINE_TLS_CERT is not"),
        ("CERT", "absent.crt", "Cannot read .*absent.crt: No such file.*FEEDLINE_TLS_CERT"),
        ("KEY", "absent.key", "Cannot read .*absent.key.*FEEDLINE_TLS_KEY"),
        ("CA", "absent.crt", "Cannot read .*absent.crt.*FEEDLINE_TLS_CA"),
        ("CERT", "shared.key", "shared.key holds no certificate.*FEEDLINE_TLS_CERT"),
        ("CA", "shared.key", "shared.key holds no certificate.*FEEDLINE_TLS_CA"),
        ("KEY", None, "shared.crt holds no usable key.*FEEDLINE_TLS_KEY"),
        ("KEY", "other.key", "other.key holds no usable key"),
        ("KEY", "locked.key", "locked.key holds no usable key.*no password"),
    ],
)
def test_unusable_files_are_named_by_servers_and_trainers(
    setting, file, message, pem, use, monkeypatch
):
    use("shared")
    with server() as address:
        monkeypatch.setenv(f"FEEDLINE_TLS_{setting}", str(pem(*file.split("."))) if file else "")
        with pytest.raises(fl.FeedlineError, match=message):
            fl.Service()
        with pytest.raises(fl.FeedlineError, match=message):
            run(numbers(2), service=str(address), service_timeout=1000)


def test_each_side_may_have_its_own_certificate_and_still_needs_the_token(use):
    use("first", "authority")
    with server() as address:
        use("second", "authority")
        assert ask(address)
        with pytest.raises(RefusedError, match="token"), connect(address, Role.DISPATCHER, b"no"):
            pass


def test_one_file_is_enough_and_may_be_renewed_in_place(pem, tmp_path, monkeypatch):
    def install(name):
        file.write_bytes(pem(name, "key").read_bytes() + pem(name).read_bytes())

    monkeypatch.setenv("FEEDLINE_TLS_CERT", str(file := tmp_path / "feedline.pem"))
    install("shared")
    with server() as address:
        assert ask(address)
        install("first")
        assert ask(address)


def test_tls_cannot_be_switched_off_on_the_way(use, tap):
    """Each end is told that the other agrees with it."""
    flag = trust._GREETING.size - 33
    tap.change = lambda data, is_upward, offset: flipped(data, flag - offset)
    served = []
    use("shared")
    with server(served.append) as address:
        use(None)
        with pytest.raises((OSError, RefusedError)):
            ask(address)
    assert not served


def test_the_proofs_cover_the_greetings(use, tap):
    tap.change = lambda data, is_upward, offset: flipped(data, trust._GREETING.size - 34 - offset)
    use("shared")
    with server() as address, pytest.raises(RefusedError, match="another token"):
        ask(address)


def test_a_relay_with_a_trusted_certificate_but_no_token_is_refused(use, monkeypatch):
    """Behind such a relay, the certificate that a client sees is not the server's own."""
    start = tls.Tunnel.start
    monkeypatch.setattr(tls.Tunnel, "start", lambda *given: start(*given)[::-1])
    use("shared")
    with server() as address, pytest.raises(RefusedError, match="another token"):
        ask(address)


def test_frames_go_only_to_the_certificate_that_came_with_the_token(use, pem):
    def swap(channel):
        files = tls.Files(
            *map(os.fsencode, (pem("second"), pem("second", "key"), pem("authority")))
        )
        terms = msgspec.structs.replace(channel.session.encryption, files=files)
        echo(Channel(channel.socket, msgspec.structs.replace(channel.session, encryption=terms)))

    use("first", "authority")
    with server(swap) as address, pytest.raises(ConnectionError, match="came with the token"):
        ask(address)


def test_a_changed_batch_is_refused_with_no_tag_over_it(use, tap, monkeypatch):
    monkeypatch.setattr(trust, "is_loopback", lambda ip: False)
    tap.change = lambda data, upward, offset: data if upward else flipped(data, 50_000 - offset)
    use("shared")
    with server() as address, connect(address, Role.DISPATCHER, trust.load_token()) as channel:
        assert (
            channel.session.outgoing.covers_buffers and not channel.session.incoming.covers_buffers
        )
        channel.send(Ready(), [np.zeros(100_000, np.uint8)])
        with pytest.raises(OSError, match="bad record mac"):
            channel.receive()


def test_threads_send_while_one_receives_with_both_directions_full(use):
    def send(number):
        for size in sizes:
            channel.send(Refusal(str(number)), [np.full(size, number, np.uint8)])

    sizes = [8_000_000, 0, 1, 2**14, 2**18 + 1] * 3
    use("shared")
    with (
        server(role=Role.WORKER) as address,
        ThreadPoolExecutor(3) as threads,
        connect(address, Role.WORKER, trust.load_token()) as channel,
    ):
        sent, received = threads.map(send, range(3)), [[], [], []]
        for _ in range(3 * len(sizes)):
            message, (buffer,), _ = channel.receive()
            assert (buffer == int(message.why)).all()
            received[int(message.why)].append(buffer.size)
        list(sent)
    assert received == [sizes] * 3


def test_a_stalled_start_times_out_for_every_thread(use, monkeypatch):
    monkeypatch.setattr(channels, "TLS_START_SECONDS", 0.2)
    done = threading.Event()
    use("shared")
    with (
        server(lambda _: done.wait(30)) as address,
        connect(address, Role.DISPATCHER, trust.load_token()) as channel,
        ThreadPoolExecutor(2) as threads,
    ):
        for call in (threads.submit(channel.receive), threads.submit(channel.send, Ready())):
            with pytest.raises(OSError, match="timed out while starting TLS"):
                call.result()
        done.set()


def test_ssl_is_not_imported_with_feedline(start):
    script = "import sys, feedline; print('ssl' in sys.modules)"
    assert start("-c", script).communicate()[0] == "False\n"
