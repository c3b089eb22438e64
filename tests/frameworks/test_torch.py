"""Torch's tensors and datasets, and the step ahead that every framework's `device` shares."""

import gc
import itertools
import random
import threading
from unittest import mock

import numpy as np
import pytest

import feedline as fl
from support import frozen, ids, number_files, number_stream, numbers, run, worker_processes

ON_DEVICE = {"to": "torch", "device": "cpu"}


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("no GPU is present")


def test_a_device_is_one_step_ahead_but_not_across_epochs():
    made = []
    data = numbers(3).map(lambda sample: made.append(0) or sample).batch(1)
    with fl.Loader(data, workers=0, **ON_DEVICE) as loader:
        assert [len(made) for _ in range(2) for _ in loader] == [2, 3, 3, 5, 6, 6]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_the_state_counts_nothing_that_is_only_on_the_device(kind, tmp_path, anywhere):
    source = numbers(20) if kind == "indexed" else number_stream(number_files(tmp_path, [9, 11]))
    data = source.shuffle().batch(3)
    with fl.Loader(data, **ON_DEVICE, **anywhere) as loader, fl.Loader(data, workers=0) as plain:
        for _ in range(2):
            for batch, expected in zip(loader, plain, strict=True):
                assert ids([batch]) == ids([expected]) and loader.state_dict() == plain.state_dict()
        first, state = take(loader, 2), loader.state_dict()
        loader.set_epoch(0)
        take(loader, 1)
        loader.load_state_dict(state)
        assert ids(first + list(loader)) == ids(plain)


def test_an_error_in_the_step_ahead_waits_for_its_step(anywhere, tmp_path):
    def fragile(sample):
        if sample["id"] == 2 and not (tmp_path / "mended").exists():
            raise OSError("not yet")
        return sample

    with fl.Loader(numbers(4).map(fragile).batch(1), **ON_DEVICE, **anywhere) as loader:
        batches = iter(loader)
        assert ids(take(batches, 2)) == [[0], [1]]
        assert ids([loader.batch_at(3)]) == [[3]]
        with pytest.raises(fl.FeedlineError, match="not yet"):
            next(batches)
        assert loader.state_dict()["samples"] == 2
        (tmp_path / "mended").touch()
        assert ids(batches) == [[2], [3]]


def test_a_bad_sample_is_counted_at_its_own_step(caplog):
    data = fl.source([1, 0, 1]).map(lambda n: 1 / n).batch(1)
    batches = iter(fl.Loader(data, workers=0, on_error="replace", **ON_DEVICE))
    assert [(next(batches), "Replaced" in caplog.text)[1] for _ in range(2)] == [False, True]


def test_a_loader_that_is_dropped_with_a_step_ahead_ends_its_workers():
    gc.disable()
    try:
        take(fl.Loader(numbers(9).batch(1), workers=1, **ON_DEVICE), 1)
        assert not worker_processes()
    finally:
        gc.enable()


def test_other_devices_and_wrong_ones(torch):
    (batch,) = run(numbers(2).batch(2), to="torch", device=torch.device("meta"))
    assert batch["id"].is_meta
    for device, message in [("gpu", "such as 'cuda:0'"), ("cuda:99", r"finds \d+ CUDA devices")]:
        with pytest.raises(fl.FeedlineError, match=f"device='{device}'.*{message}"):
            fl.Loader(numbers(2), to="torch", device=device)
    with pytest.raises(fl.FeedlineError, match=r"no type for field 'a\.0'"):
        run(fl.arrays({"a": (np.ones(2, np.longdouble),)}).batch(2), to="torch")


def test_a_dataset_and_its_collate_function_give_what_torchs_loader_gives(torch, service):
    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return torch.arange(index + 1.0), {"label": index, "box": [0.5, 1], "name": f"{index}"}

    def padded(samples):
        clips, notes = zip(*samples, strict=True)
        clips = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
        return torch.utils.data.default_collate(list(zip(clips, notes, strict=True)))

    def as_lists(value):
        if isinstance(value, dict):
            return {name: as_lists(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(as_lists, value))
        return frozen(value.numpy()) if isinstance(value, torch.Tensor) else value

    def for_detection(samples):
        return tuple(zip(*samples, strict=True))

    for size, collate in [(1, torch.utils.data.default_collate), (4, padded), (4, for_detection)]:
        expected = list(torch.utils.data.DataLoader(Clips(), size, collate_fn=collate))
        data = fl.source(Clips()).batch(size, collate=collate)
        for where in [{}, {"service": service}] if collate is padded else [{}]:
            assert as_lists(run(data, to="torch", **where)) == as_lists(expected)


def test_a_datasets_draws_do_not_depend_on_the_batch():
    class Drawing(list):
        def __getitem__(self, index):
            return random.random()

        def __getitems__(self, indexes):
            return [random.random() for _ in indexes]

    small, large = (np.concatenate(run(fl.source(Drawing("abcd")).batch(n))) for n in (1, 4))
    assert small.tolist() == large.tolist()


def test_the_cuda_paths_calls_come_in_a_safe_order(torch, monkeypatch):
    """Against a stand-in for CUDA, so it shows the order of the calls, and not their effect."""
    calls, empty, cuda = [], torch.empty, mock.MagicMock()
    cuda.device_count.return_value, side = 1, cuda.Stream.return_value
    side.device, trainers = torch.device("cpu"), cuda.current_stream.return_value

    def pinned(*shape, pin_memory=False, **options):
        calls.append(("pin", pin_memory, threading.current_thread() is threading.main_thread()))
        return empty(*shape, **options)

    cuda.stream.return_value.__enter__.side_effect = lambda: calls.append("side stream")
    side.record_event.side_effect = lambda: calls.append("record") or "event"
    trainers.wait_event.side_effect = lambda event: calls.append(("wait", event))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(torch, "empty", pinned)
        patch.setattr(torch.Tensor, "record_stream", lambda _, stream: calls.append(stream))
        (batch,) = run(numbers(3).batch(3), to="torch", device="cuda")
    assert batch["id"].tolist() == [0, 1, 2]
    assert calls == ["side stream", ("pin", True, False), "record", ("wait", "event"), trainers]


def test_cuda_batches_stay_right_while_kernels_lag_behind(torch, cuda):
    data = numbers(400).map(lambda sample: np.full(100_000, sample["id"], "f4")).batch(4)
    results = []
    with fl.Loader(data, workers=2, to="torch", device="cuda") as loader:
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in loader:
                torch.cuda._sleep(10_000_000)
                results.append(torch.stack([batch.amin(1), batch.amax(1)]))
        torch.cuda.synchronize()
    assert torch.cat(results, 1).tolist() == [list(range(400))] * 2


def test_cuda_resumes_at_the_first_batch_not_taken(cuda):
    data = numbers(40).shuffle().batch(4)
    with fl.Loader(data, workers=1, to="torch", device="cuda:0") as loader:
        first = take(loader, 3)
        loader.load_state_dict(loader.state_dict())
        assert [batch["id"].tolist() for batch in first + list(loader)] == ids(run(data))
