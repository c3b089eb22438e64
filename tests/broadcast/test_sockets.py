import contextlib
import itertools
import struct
import threading

import numpy as np
import pytest
import zmq

import feedline as fl
from feedline.formats import tenbin
from support import capped, frozen, python, wait_until

Sender, Receiver = fl.broadcast.Sender, fl.broadcast.Receiver

PAIRS = [("zpub", "zsub"), ("zrpub", "zrsub"), ("zpush", "zpull"), ("zrpush", "zrpull")]
CODES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u8"]  # tensorcom lacks u4.
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 96, 96, 3), np.uint8)
ARRAYS = [IMAGES, *(np.arange(6, dtype=code).reshape(2, 3) for code in CODES)]


def numbered(number, size=1):
    return [np.array([number], "i4"), np.zeros(size, "u1")]


def drained(receiver):
    numbers = []
    with contextlib.suppress(TimeoutError):
        numbers.extend(int(arrays[0][0]) for arrays in receiver)
    return numbers


def first_heard(send, receiver):
    """A publisher drops what it sends before the subscriber has connected."""

    def attempt():
        send()
        with contextlib.suppress(TimeoutError):
            return next(receiver)

    return wait_until(attempt)


@pytest.fixture(params=["tcp", "ipc"])
def any_place(request, place, tmp_path_factory):
    return place if request.param == "tcp" else f"+ipc://{tmp_path_factory.mktemp('s')}/socket"


@pytest.mark.parametrize("multipart", [True, False])
@pytest.mark.parametrize(("sending", "receiving"), PAIRS)
class TestWithTensorcom:
    def test_it_receives_from_feedline(self, peer, any_place, sending, receiving, multipart):
        infos = [array.dtype.name for array in ARRAYS]
        with Sender(sending + any_place, multipart=multipart, linger=0) as sender:
            theirs = peer(receiving + any_place, multipart=multipart, infos=infos)
            wait_until(lambda: sender.send(ARRAYS, infos) or theirs.socket.poll(100))
            assert frozen(theirs.recv()) == frozen(ARRAYS)

    def test_feedline_receives_from_it(self, peer, any_place, sending, receiving, multipart):
        infos = [array.dtype.name for array in ARRAYS]
        theirs = peer(sending + any_place, multipart=multipart, infos=infos)
        with Receiver(receiving + any_place, timeout=0.1) as receiver:
            arrays = first_heard(lambda: theirs.send(ARRAYS, allow64=True), receiver)
        assert frozen(arrays) == frozen(ARRAYS)
        assert receiver.infos == infos
        assert all(array.flags.writeable for array in arrays)


@pytest.mark.parametrize("name", ["u8_2x3.ten", "batch.ten", "dtypes.ten"])
def test_a_single_frame_is_a_ten_file_byte_for_byte(peer, place, shared_data, name):
    data = (shared_data / "tenbin" / name).read_bytes()
    theirs = peer(f"zpull{place}")
    with Sender(f"zpush{place}", multipart=False) as sender:
        sender.send(*tenbin.decode(data))
        assert theirs.socket.recv_multipart() == [data]


@pytest.mark.parametrize("multipart", [True, False])
def test_arrays_that_tensorcom_would_spoil_reach_it_whole(peer, place, multipart):
    grid = np.arange(6, dtype="i4").reshape(2, 3)
    theirs = peer(f"zpull{place}", multipart=multipart)
    with Sender(f"zpush{place}", multipart=multipart) as sender:
        sender.send([np.asfortranarray(grid), grid.astype(">i4"), grid[:0], np.float32(1.5)])
        assert frozen(theirs.recv()) == frozen([grid, grid, grid[:0], np.array([1.5], "f4")])


def test_a_message_is_a_copy_and_closing_delivers_it(place):
    array, got = np.zeros(500_000, "u4"), []
    with Receiver(f"zpull{place}", timeout=60) as receiver:
        reader = threading.Timer(0.3, lambda: got.extend(itertools.islice(receiver, 20)))
        reader.start()
        with Sender(f"zpush{place}", linger=None) as sender:
            for number in range(20):
                array[:] = number
                sender.send([array])
        reader.join()
    assert frozen(got) == frozen([[np.full_like(array, number)] for number in range(20)])


def test_a_program_that_never_closes_its_sender_delivers_too(place, start):
    code = f"""
import numpy as np, feedline as fl
sender = fl.broadcast.Sender("zpush{place}")
for _ in range(10):
    sender.send([np.ones(2_000_000, "u1")])
"""
    with Receiver(f"zpull{place}", timeout=60) as receiver:
        program = start("-c", code)
        assert len(list(itertools.islice(receiver, 10))) == 10
    assert (program.communicate()[0], program.returncode) == ("", 0)


@pytest.mark.parametrize("early_ms", [0, 3])
def test_what_closing_drops_is_an_error(place, monkeypatch, early_ms):
    destroy = zmq.Context.destroy  # Its real wait ends a little early only now and then.
    monkeypatch.setattr(
        zmq.Context, "destroy", lambda self, linger=0: destroy(self, max(0, linger - early_ms))
    )
    sender = Sender(f"zpush{place}", linger=0.2)
    sender.send(numbered(0))
    with pytest.raises(fl.FeedlineError, match=r"were dropped.*linger="):
        sender.close()
    sender.close()


def test_several_addresses_divide_pushes_and_one_that_nobody_has_gets_none(new_place):
    ports = "{{{},{}}}".format(*(new_place().rpartition(":")[2] for _ in range(2)))
    urls = [f"zpush://127.0.0.1:{ports}", f"zpush{new_place()}"]
    with Receiver(f"zpull://localhost:{ports}", timeout=1) as receiver, Sender(urls) as sender:
        for number in range(30):
            sender.send(numbered(number))
        assert sorted(drained(receiver)) == list(range(30))


def test_several_addresses_each_get_what_is_published(new_place):
    places = [new_place() for _ in range(2)]
    with Sender([f"zpub{each}" for each in places]) as sender:
        for each in places:
            with Receiver(f"zsub{each}", timeout=0.1) as receiver:
                assert first_heard(lambda: sender.send(numbered(7)), receiver)[0] == 7


@pytest.mark.parametrize(("sending", "receiving"), PAIRS[2:])
@pytest.mark.parametrize("size", [1_000_000, 10_000_000])
def test_a_stalled_receiver_holds_the_sender_up_and_loses_nothing(place, sending, receiving, size):
    with (
        Sender(sending + place, queue_bytes=20_000_000, timeout=0.5) as sender,
        Receiver(receiving + place, timeout=0.5) as receiver,
    ):
        with pytest.raises(fl.FeedlineError, match=f"No receiver had room.*{receiving}"):
            for sent in range(1000):
                sender.send(numbered(sent, size))
        assert sent * size < 120_000_000  # With the receiver's few, and the system's buffers.
        assert drained(receiver) == list(range(sent))


@pytest.mark.parametrize("last", [0, 50_000])
def test_messages_of_many_small_arrays_count_towards_the_queue(place, last):
    arrays = [*np.ones((20, 50_000), "u1"), np.ones(last, "u1")]
    with Sender(f"zpush{place}", queue_bytes=10_000_000, timeout=0.1, linger=0) as sender:
        with pytest.raises(fl.FeedlineError, match="No receiver had room"):
            for _ in range(12):
                sender.send(arrays)
        with Receiver(f"zpull{place}", timeout=60) as receiver:
            assert frozen(next(receiver)) == frozen(arrays)


def test_a_stalled_subscriber_is_reported_and_does_not_stop_another(place, caplog):
    with (
        Sender(f"zpub{place}", queue_bytes=1, linger=0) as sender,
        Receiver(f"zsub{place}", timeout=0.3) as stalled,
        Receiver(f"zsub{place}", timeout=0.3) as lively,
    ):
        for receiver in (stalled, lively):
            first_heard(lambda: sender.send(numbered(-1)), receiver)
        drained(lively)
        for number in range(40):
            # A busy machine is late to learn that a message has left.
            wait_until(lambda: sender._outlets._all[0]._has_room(0))
            sender.send(numbered(number, 4_000_000))
            assert first_heard(lambda: None, lively)[0] == number
        assert len(drained(stalled)) < 30
    assert caplog.text.count("too slow") == 1


def test_publishing_to_nobody_is_reported_once(place, caplog):
    with Sender(f"zpub{place}") as sender:
        for number in range(3):
            sender.send(numbered(number))
    assert caplog.text.count("Nobody subscribes") == 1


HEADER, ELEMENTS = tenbin.to_frames([np.arange(100, dtype="u1")])
WHOLE = tenbin.encode([np.arange(100, dtype="u1")])


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([HEADER, ELEMENTS[:-1]], "99 bytes are no uint8 array"),
        ([HEADER[:24] + struct.pack("<q", 2**60), ELEMENTS], "100 bytes are no uint8 array"),
        ([HEADER[:-1], ELEMENTS], "not an array's header"),
        ([HEADER, ELEMENTS, HEADER], "a header but no elements"),
        ([WHOLE[:120]], "cut short"),
        ([WHOLE[:8] + struct.pack("<q", 2**60) + WHOLE[16:]], "cut short"),
        ([b"hello"], "begins with b'hello'"),
    ],
)
def test_a_damaged_message_is_named_and_the_next_is_read(peer, place, frames, cause):
    with Receiver(f"zpull{place}", timeout=60) as receiver:
        theirs = peer(f"zpush{place}")
        theirs.socket.send_multipart(frames)
        theirs.send(numbered(5))
        with pytest.raises(fl.FeedlineError, match=f"zpull{place} is damaged: .*{cause}"):
            next(receiver)
        assert next(receiver)[0] == 5


@pytest.mark.parametrize("multipart", [True, False])
def test_a_message_past_a_limit_is_not_sent(place, monkeypatch, multipart):
    array = np.zeros(1000, "u1")
    with (
        Receiver(f"zpull{place}", timeout=60) as receiver,
        Sender(f"zpush{place}", multipart=multipart) as sender,
    ):
        for setting, size in (("FEEDLINE_MAX_RECORD_SIZE", 999), ("FEEDLINE_MAX_FRAME_SIZE", 2001)):
            monkeypatch.setenv(setting, str(size))
            with pytest.raises(fl.FeedlineError, match=f"raise {setting}"):
                sender.send([array, array])
            monkeypatch.setenv(setting, "3kB")
        sender.send([array + 1, array])
        assert frozen(next(receiver)) == frozen([array + 1, array])


def test_huge_messages_are_refused_at_both_ends_before_they_take_memory():
    said = capped("""
        import socket, struct, numpy as np, feedline as fl
        with socket.create_server(("127.0.0.1", 0)) as server:
            place = f"://127.0.0.1:{server.getsockname()[1]}"
            with fl.broadcast.Receiver(f"zrpull{place}", timeout=60) as receiver:
                # A sender's side of ZMTP 3.0, as far as the length of its first frame.
                ready = b"\\5READY\\13Socket-Type\\0\\0\\0\\4PUSH"
                greeting = (b"\\xff" + bytes(8) + b"\\x7f\\3\\0NULL").ljust(64, b"\\0")
                connection = server.accept()[0]
                connection.sendall(greeting + bytes([4, len(ready)]) + ready)
                while b"PULL" not in connection.recv(1000):
                    pass
                connection.sendall(struct.pack(">BQ", 2, 10**10))
                try:
                    next(receiver)
                except fl.FeedlineError as error:
                    print(error)
            with fl.broadcast.Sender(f"zpush{place}") as sender:
                for arrays in [np.broadcast_to(0, 10**9)], [np.broadcast_to(0, 10**8)] * 100:
                    try:
                        sender.send(arrays)
                    except fl.FeedlineError as error:
                        print(error)
    """)
    settings = [line.split("_")[-2] for line in said.splitlines()]
    assert settings == ["RECORD", "RECORD", "FRAME"], said


@pytest.mark.parametrize(("sending", "receiving"), PAIRS[2:])
def test_a_sender_that_is_cut_off_for_its_size_is_reported_and_heard_again(
    peer, place, monkeypatch, caplog, sending, receiving
):
    monkeypatch.setenv("FEEDLINE_MAX_RECORD_SIZE", "1kB")
    with Receiver(receiving + place, timeout=0.1) as receiver:
        theirs = peer(sending + place)
        theirs.send(numbered(1, 1001))
        if receiving == "zrpull":
            with pytest.raises(fl.FeedlineError, match="raise FEEDLINE_MAX_RECORD_SIZE"):
                wait_until(lambda: drained(receiver))
        else:
            wait_until(lambda: drained(receiver) or caplog.text)
            assert "raise FEEDLINE_MAX_RECORD_SIZE" in caplog.text
        assert first_heard(lambda: theirs.send(numbered(2, 1000)), receiver)[0] == 2


def test_many_frames_past_the_limit_are_refused_and_the_next_message_is_read(
    peer, place, monkeypatch
):
    monkeypatch.setenv("FEEDLINE_MAX_FRAME_SIZE", "1kB")
    with Receiver(f"zpull{place}", timeout=60) as receiver:
        theirs = peer(f"zpush{place}")
        theirs.send([np.zeros(600, "u1")] * 2)
        theirs.send(numbered(5, 600))
        with pytest.raises(fl.FeedlineError, match=r"1,264 bytes.*FEEDLINE_MAX_FRAME_SIZE"):
            next(receiver)
        assert next(receiver)[0] == 5


def test_a_sender_of_the_wrong_scheme_is_reported_and_one_that_stops_is_not(new_place):
    place, other = new_place(), new_place()
    with Receiver([f"zrpull{other}", f"zsub{place}"], timeout=60) as receiver:
        with Sender(f"zrpush{other}") as sender:
            sender.send(numbered(7))
            assert next(receiver)[0] == 7
        with Sender(f"zrpush{place}"), pytest.raises(fl.FeedlineError, match="that is no zpub"):
            next(receiver)


def test_too_few_file_descriptors_are_an_error_and_no_abort(tmp_path_factory):
    said = capped(f"""
        import os, resource, feedline as fl, feedline.broadcast.inlets, feedline.broadcast.outlets
        for count in range(3, 40):
            if not os.fork():
                resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))
                place = "+ipc://{tmp_path_factory.mktemp("s")}/socket"
                try:
                    with fl.broadcast.Receiver("zpull" + place):
                        fl.broadcast.Sender("zpush" + place, linger=0).close()
                    print("opened", flush=True)
                except fl.FeedlineError as error:
                    print(str(error).partition(": ")[2], flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """)
    refusal = "Too many open files. Raise `ulimit -n`, or name fewer addresses."
    assert set(said.splitlines()) == {refusal, "opened"}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("tcp://127.0.0.1:1", "begins with zpub, zrpub, zpush or zrpush"),
        ("127.0.0.1:1", "not a broadcast address"),
        ("zsub://127.0.0.1:1", "Its sender uses zpub://127.0.0.1:1"),
        ("zpub://127.0.0.1", "a host and a port"),
        ("zpub://127.0.0.1:70000", "a host and a port"),
        ("zpub://127.0.0.1:1#topic", "a host and a port"),
        ("zpub+udp://127.0.0.1:1", "neither TCP nor a Unix socket"),
        ("zpub+ipc:///a\0b", "not a broadcast address"),
        ("zpush://*:1", "Name the other end"),
        ("zpub://127.0.0.1:{1..2", "braces"),
        ([], "Pass a URL"),
        (7, "Pass a URL"),
    ],
)
def test_a_bad_address_is_refused(url, message):
    with pytest.raises(fl.FeedlineError, match=message):
        Sender(url)


def test_an_address_in_use_is_refused(any_place):
    with Receiver(f"zpull{any_place}"), pytest.raises(fl.FeedlineError, match="already in use"):
        Sender(f"zpub{any_place}")
    Sender(f"zpub{any_place}", linger=0).close()


def test_a_file_is_not_replaced_by_a_socket(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(fl.FeedlineError, match="File exists"):
        Receiver(f"zpull+ipc://{tmp_path}/a")
    assert (tmp_path / "a").read_text() == "mine"


def test_misuse_is_refused(place):
    with Sender(f"zpush{place}") as sender, Receiver(f"zpull{place}") as receiver:
        for arguments, message in [
            ((IMAGES,), "a list of one or more"),
            (([np.ones(1, bool)],), "no bool"),
            (([IMAGES], ["a", "b"]), "a str for each"),
        ]:
            with pytest.raises(fl.FeedlineError, match=message):
                sender.send(*arguments)
    for use in (lambda: sender.send(ARRAYS), lambda: next(receiver)):
        with pytest.raises(fl.FeedlineError, match="is closed"):
            use()


def test_pyzmq_is_loaded_only_for_a_socket_and_its_absence_is_explained(place):
    code = f"""
import sys, feedline as fl, feedline.cli.main
fl.broadcast.Sender
assert "zmq" not in sys.modules
sys.modules["zmq"] = None
fl.broadcast.Sender("zpub{place}")
"""
    assert "pip install 'feedline[broadcast]'" in python("-c", code).communicate()[0]
