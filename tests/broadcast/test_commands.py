import gzip
import io
import shutil
import signal
import threading

import numpy as np
import psutil
import pytest
from PIL import Image

import feedline as fl
from feedline.tools.monitor import ArrayStats
from support import frozen, is_alive, wait_until, write_tar

COUNT = 90


def picture(shade, side=8):
    file = io.BytesIO()
    Image.new("RGB", (side, side), (shade, 0, 0)).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Shards, plain and compressed, in which a sample's label is its number and its shade."""
    folder = tmp_path_factory.mktemp("small")
    for shard in range(3):
        files = {}
        for number in range(shard, COUNT, 3):
            files |= {f"{number}.png": picture(number), f"{number}.cls": b"%d" % number}
        write_tar(folder / f"{shard}.tar", files)
        write_tar(folder / f"{shard}.tgz", files)
    for path in folder.glob("*.tgz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    return f"{folder}/{{0..2}}"


@pytest.fixture
def feedline(start):
    return lambda *arguments, **options: start("-m", "feedline", *arguments, **options)


def labels_of(connection, count):
    labels = []
    while len(labels) < count:
        images, batch = connection.recv()
        assert (images.dtype, batch.dtype) == (np.uint8, np.int32)
        assert images.shape == (len(batch), 8, 8, 3)
        assert images[:, 0, 0, 0].tolist() == batch.tolist()
        labels += batch.tolist()
    return labels


def ended(process):
    return process.communicate(timeout=60)[0], process.returncode


@pytest.mark.parametrize("kind", ["tar", "tgz"])
def test_parallel_servers_give_each_sample_once(feedline, peer, place, small, kind):
    theirs = peer(f"zpull{place}")
    options = ["-b", 4, "-r", 5, "-p", 4, "-S", "-N", 0, "--epochs", 1]
    server = feedline("serve", f"zpush{place}", "-u", f"{small}.{kind}", *options)
    labels = labels_of(theirs, COUNT)
    output, code = ended(server)
    assert sorted(labels) == list(range(COUNT)) != labels
    assert code == 0 and not theirs.socket.poll(100)
    assert "\n20 batches: " in output and "Sent 23 batches (90 samples" in output
    assert "\x1b" not in output


def test_several_addresses_divide_the_batches(feedline, peer, small, new_place):
    places = [new_place() for _ in range(2)]
    receivers = [peer(f"zrsub{each}") for each in places]
    options = ["-u", f"{small}.tar", "-b", 1, "-N", 0, "-r", 0, "--epochs", 9]
    server, shares = feedline("serve", *(f"zrpub{each}" for each in places), *options), [[], []]
    while len(shares[0] + shares[1]) < 9 * COUNT:
        ready = wait_until(lambda: [n for n in (0, 1) if receivers[n].socket.poll(0)])
        for number in ready:
            shares[number] += labels_of(receivers[number], 1)
    assert ended(server)[1] == 0
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == sorted(list(range(COUNT)) * 9)


def test_a_late_subscriber_misses_nothing_and_epochs_go_on(feedline, peer, place, small):
    server = feedline("serve", f"zpub{place}", "-u", f"{small}.tar", "-S", "-N", 0, "--seed", 3)
    wait_until(lambda: f"Waiting for a receiver at zsub{place}" in server.stdout.readline())
    labels = labels_of(peer(f"zsub{place}"), 2 * COUNT)
    data = fl.webdataset(f"{small}.tar").shuffle()
    with fl.Loader(data, seed=3, workers=0) as loader:
        assert labels == [sample["cls"] for _ in range(2) for sample in loader]
    server.terminate()
    assert ended(server)[1] == 0


def test_benchmark_resends_one_batch_and_monitor_describes_it(
    feedline, command, peer, place, small
):
    feedline("serve", f"zrpush{place}", "-u", f"{small}.tar", "-B", "-b", 2, "-N", 0, "-r", 0)
    output = command("monitor", f"zrpull{place}", "-c", 20)
    rows = [line.split() for line in output.splitlines()]
    assert "\n10 batches: " in output
    assert "Received 20 batches (40 samples" in output
    assert rows[-2][:8] == ["0", "uint8", "(2,", "8,", "8,", "3)", "0", "3"]
    assert rows[-1] == ["1", "int32", "(2,)", "0", "3", "1.5", "1.5", "0"]
    theirs = peer(f"zrpull{place}")
    assert frozen(theirs.recv()) == frozen(theirs.recv())


@pytest.mark.parametrize(("sending", "receiving"), [("zpub", "zsub"), ("zpush", "zpull")])
def test_with_a_stalled_receiver_memory_is_bounded_and_ctrl_c_ends_it(
    feedline, place, shards, sending, receiving
):
    with fl.broadcast.Receiver(receiving + place, timeout=60) as receiver:
        server = feedline("serve", sending + place, "-u", shards, "--augment", "-N", 2, "-r", 0)
        assert next(receiver)[0].shape == (32, 224, 224, 3)
        wait_until(lambda: "Waiting for a receiver" in server.stdout.readline())
        family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        assert sum(process.memory_full_info().pss for process in family) < 500e6
        server.send_signal(signal.SIGINT)
        assert server.wait(10) == 0
    assert "Traceback" not in server.stdout.read()
    wait_until(lambda: not any(map(is_alive, family)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no samples"),
        ({"a.cls": b"0"}, "needs an image and a .cls file"),
        ({"a.png": picture(0), "a.cls": b"%d" % 2**40}, "do not fit int32"),
        (
            {"a.png": picture(0), "a.cls": b"0", "b.png": picture(0, 9), "b.cls": b"0"},
            "--size or --augment",
        ),
    ],
)
def test_shards_that_cannot_be_served_are_explained(command, place, tmp_path, files, message):
    shard = write_tar(tmp_path / "a.tar", files)
    said = command("serve", f"zpub{place}", "-u", shard, "-N", 0, code=1)
    assert message in said and "Traceback" not in said


def test_a_folder_of_compressed_shards_needs_no_scan(feedline, peer, place, small, tmp_path):
    shutil.copy(small.replace("{0..2}", "0.tgz"), tmp_path)
    theirs, no_scans = peer(f"zpull{place}"), {"FEEDLINE_SCAN_LIMIT": "1B"}
    feedline("serve", f"zpush{place}", "-u", tmp_path, "-N", 0, "--epochs", 1, env=no_scans)
    assert labels_of(theirs, COUNT // 3) == list(range(0, COUNT, 3))


def test_exit_codes_tell_misuse_from_failure(command, place, new_place, small):
    with fl.broadcast.Receiver(f"zpull{place}"):
        for arguments, expected, message in [
            (["serve", f"zpub{place}", "-u", f"{small}.tar"], 1, "already in use"),
            (["serve", f"zsub{place}", "-u", f"{small}.tar"], 2, "a receiver's address"),
            (["serve", f"zpub{place}"], 2, "Missing option"),
            (["monitor", f"zsub{new_place()}", "--timeout", 0.1], 1, "Nothing came"),
        ]:
            assert message in command(*arguments, code=expected)


def test_a_senders_labels_cannot_command_the_terminal(command, place):
    with fl.broadcast.Sender(f"zrpush{place}", timeout=60) as sender:
        sending = threading.Thread(target=sender.send, args=([np.ones(1)], ["\x1b[2J\n[b]"]))
        sending.start()
        said = command("monitor", f"zrpull{place}", "-c", 1)
        sending.join()
    assert said.splitlines()[-1].startswith(r"0 \x1b[2J\n[b]  float64")


def test_a_tally_covers_all_batches():
    tally, values = ArrayStats(), [[1, np.nan, 3], [5, 7], []]
    for each in values:
        tally.add(np.array(each, "f4"), "loss")
    assert tally.row(0) == ["0 loss", "float32", "(0..3,)", "1", "7", "4", "2.236", "1"]
