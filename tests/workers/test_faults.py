"""The main job through killed workers, and the errors that bad input gives. None may hang."""

import ctypes
import os
import re
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import feedline as fl
from feedline.pipeline.request import Listing
from feedline.workers.pool import waiting
from services import held_port, hurry
from support import frozen, ids, numbers, run, worker_processes, write_tar


@pytest.fixture(scope="module")
def recipe(shards):
    fields = {"image": "jpg;jpeg;png", "label": "cls", "key": "__key__"}
    ops = (fl.image.RandomResizedCrop(224), fl.image.RandomFlip())
    return fl.webdataset(shards, fields=fields).shuffle().decode_image("image", *ops).batch(16)


@pytest.fixture(scope="module")
def two_epochs(recipe):
    return run(recipe, epochs=2)


def test_each_epoch_has_each_photograph_once_with_its_label(two_epochs, photographs):
    orders = []
    for epoch in (two_epochs[:16], two_epochs[16:]):
        orders.append([pair for b in epoch for pair in zip(b["key"], b["label"], strict=True)])
        assert sorted(orders[-1]) == [(path.stem, 4 * n) for n, path in enumerate(photographs)]
    assert orders[0] != orders[1]
    first = two_epochs[0]
    assert (first["image"].dtype, first["image"].shape) == (np.uint8, (16, 224, 224, 3))
    assert (first["label"].dtype, first["label"].shape) == (np.int64, (16,))
    crops = {image.tobytes() for batch in two_epochs for image in batch["image"]}
    assert len(crops) >= 498


@pytest.mark.parametrize(("place", "killed"), [("local", 1), ("service", 0), ("service", 2)])
def test_two_epochs_are_the_same_bytes_anywhere_through_kills(
    recipe, two_epochs, service, place, killed, caplog
):
    options = {"service": service} if place == "service" else {"workers": 2}
    batches = []
    with fl.Loader(recipe, **options) as loader:
        for _ in range(2):
            for step, batch in enumerate(loader):
                batches.append(frozen(batch))
                for process in worker_processes()[:killed] if step == 7 else []:
                    process.kill()
    assert batches == [frozen(batch) for batch in two_epochs]
    assert ("Its work goes to another" in caplog.text) == bool(killed)


@pytest.mark.parametrize("batch_size", [1, 50_000])  # A large request overfills the socket.
def test_frozen_workers_are_worked_around(batch_size, monkeypatch):
    data = numbers(100_003).repeat().batch(batch_size).map(lambda b: (b["id"][0], os.getpid()))
    with fl.Loader(data, workers=3) as loader:
        batches, seen, pids = iter(loader), [], set()
        while len(pids) < 3:
            first, pid = next(batches)
            seen.append(first), pids.add(pid)
        for process in worker_processes()[:2]:
            process.suspend()
        hurry(monkeypatch)
        ahead = sum(loader.stats()["queues"].values())
        seen += [next(batches)[0] for _ in range(ahead + 20)]
    assert seen == [n * batch_size % 100_003 for n in range(len(seen))]


def test_a_long_call_that_holds_the_gil_is_not_taken_for_a_fault(caplog, monkeypatch):
    hurry(monkeypatch)
    for name in ("pace._MIN_LATE_SECONDS", "pool._FROZEN_SECONDS"):
        monkeypatch.setattr(f"feedline.workers.pool.{name}", 0.5)

    def hold(sample):
        ctypes.PyDLL(None).sleep(1 if sample["id"] == 1 else 0)
        return sample

    assert ids(run(numbers(4).map(hold).batch(1), workers=1)) == [[0], [1], [2], [3]]
    assert "goes to another" not in caplog.text


def test_the_time_for_which_a_trainer_is_suspended_does_not_count_as_waiting(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(waiting, "time", clock)
    now = 0
    timer, now = waiting.WaitTimer(), 3600
    with pytest.raises(fl.FeedlineError, match="Gave up after 120 s"):
        while now < 4000:
            timer.check(Listing(()), "None answers.", 120)
            now += 0.25
    assert 3600 + 119 <= now <= 3600 + 121


def test_failed_restarts_do_not_end_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.workers.pool.embedded.retry_delay", lambda failures: 0)

    def load():
        if doomed := list(tmp_path.iterdir()):
            doomed[0].unlink()
            os._exit(1)
        return range(50)

    class Fragile(list):
        def __reduce__(self):
            return load, ()

    with fl.Loader(fl.source(Fragile(range(50))).batch(1), workers=1) as loader:
        len(loader)
        for number in range(4):
            (tmp_path / str(number)).touch()
        worker_processes()[0].kill()
        assert np.concatenate(list(loader)).tolist() == list(range(50))
    assert list(tmp_path.iterdir()) == []


def test_missing_files_are_named(tmp_path):
    write_tar(tmp_path / "s-0.tar", {"a.cls": b"1"})
    for data, message in [
        (fl.webdataset(tmp_path / "no.tar"), "no.tar does not exist. Check the name"),
        (fl.webdataset(tmp_path / "s-{0..1}.tar"), "s-1.tar, from the pattern"),
        (fl.webdataset(tmp_path / "*.tgz"), f"No file matches {tmp_path}/*.tgz. Check"),
        (fl.image_folder(tmp_path / "no"), f"{tmp_path}/no does not exist. Check"),
        (fl.image_folder(tmp_path), f"{tmp_path} has no class folders. Lay"),
    ]:
        with pytest.raises(fl.FeedlineError, match=re.escape(message)):
            run(data)


def test_a_cut_tar_is_named(tmp_path, anywhere):
    shard = write_tar(tmp_path / "cut.tar", {"a.jpg": bytes(5000)})
    os.truncate(shard, 3000)
    with pytest.raises(fl.FeedlineError, match=rf"{shard} is cut short.*'a\.jpg'\. Copy"):
        run(fl.webdataset(shard), **anywhere)


def test_a_bad_jpeg_and_ragged_images_are_named(tmp_path, photographs):
    good, other = photographs[0].read_bytes(), photographs[1].read_bytes()
    files = {"good.jpg": good, "other.jpg": other, "cut.jpg": good[: len(good) // 2]}
    shard = write_tar(tmp_path / "s.tar", files)
    data = fl.webdataset(shard, fields={"image": "jpg"})
    with pytest.raises(fl.FeedlineError, match=f"sample 'cut' of {shard}: field 'image'"):
        run(data.decode_image("image", fl.image.RandomResizedCrop(32)).batch(3), workers=1)
    with pytest.raises(fl.FeedlineError, match=f"'other' of {shard}.*has shape.*CenterCrop"):
        run(data.decode_image("image").batch(2))


@pytest.mark.parametrize(
    ("error", "anywhere"),
    [
        *((error, "workers=0") for error in (ValueError, StopIteration, FileNotFoundError)),
        (StopIteration, "workers=2"),
        (ValueError, "service"),
    ],
    indirect=["anywhere"],
)
def test_an_exception_in_a_function_names_the_sample_at_its_place(error, anywhere):
    def fussy(sample):
        if sample["id"] == 777:
            raise error("not this one")
        return sample

    with fl.Loader(numbers(1000).map(fussy), **anywhere) as loader:
        samples, seen = iter(loader), []
        for _ in range(2):  # Asking again must fail again, and not end the epoch.
            with pytest.raises(fl.FeedlineError) as raised:
                for sample in samples:
                    seen.append(sample)
    assert ids(seen) == list(range(777))
    message = str(raised.value)
    assert f"sample 777: the map function fussy raised {error.__name__}: not this one" in message
    if anywhere == {"workers": 0}:
        assert isinstance(raised.value.__cause__, error)
    else:
        assert 'raise error("not this one")' in message


@pytest.mark.parametrize(
    ("on_load", "message"),
    [
        ((__import__, ("no_such_package",)), "cannot run this pipeline.*no_such_package"),
        ((os._exit, (7,)), "before it was ready"),
    ],
)
def test_a_pipeline_that_workers_cannot_load_ends_in_an_error(
    on_load, message, service, monkeypatch
):
    for name in ("workers.pool.embedded", "service.remote"):
        monkeypatch.setattr(f"feedline.{name}.retry_delay", lambda failures: 0)
    monkeypatch.setattr("feedline.service.remote._POLL_SECONDS", 0.05)

    class Unloadable(list):
        def __reduce__(self):
            return on_load

    for options in ({"workers": 1}, {"service": service}):
        with pytest.raises(fl.FeedlineError, match=message):
            run(fl.source(Unloadable([1])), **options)


def test_a_pipeline_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(fl.FeedlineError, match=r"cannot be sent.*lock.*workers=0"):
        run(numbers(2).map(lambda sample: lock.locked()), workers=1)


def test_an_unreachable_or_silent_service_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent, held_port() as closed:
        for port in (closed, silent.getsockname()[1]):
            message = rf"Cannot reach the service at 127\.0\.0\.1:{port}.*feedline dispatcher"
            with pytest.raises(fl.FeedlineError, match=message):
                run(numbers(2), service=f"127.0.0.1:{port}", service_timeout=0.5)
