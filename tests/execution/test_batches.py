"""What a batch holds, and who owns it."""

import collections
import gc
import io
import os
import platform
import resource

import numpy as np
import psutil
import pytest
from PIL import Image

import feedline as fl
from feedline.core import buffers
from support import frozen, numbers, run, worker_processes

Pair = collections.namedtuple("Pair", "left right")


def large(sample):
    return {"id": sample["id"], "x": np.full(100_000, sample["id"], np.int32)}


def rich_sample(i):
    return {
        "int": i,
        "float": i / 2,
        "bool": bool(i),
        "scalar": np.float16(i),
        "numbers": [i, 2],
        "grid": [[i, 0.5], [1, 2]],
        "big_endian": np.array([i], ">i4"),
        "strided": np.arange(40_000, dtype=np.int32).reshape(200, 200).T + i,
        "empty": np.zeros((0, 3), np.float32),
        "picture": Image.new("L", (3, 2), i),
        "text": "é\udcff" * i,
        "bytes": b"x" * i,
        "none": None,
        "words": ["a"] * i,
        "nested": (Pair(i, {7: "deep"}),),
    }


def test_every_kind_of_field_is_batched_alike_everywhere(anywhere):
    (batch,) = run(fl.source(range(2)).map(rich_sample).batch(2), **anywhere)
    expected = {
        "int": np.array([0, 1], np.int64),
        "float": np.array([0, 0.5]),
        "bool": np.array([False, True]),
        "scalar": np.array([0, 1], np.float16),
        "numbers": np.array([[0, 2], [1, 2]]),
        "grid": np.array([[[0, 0.5], [1, 2]], [[1, 0.5], [1, 2]]]),
        "big_endian": np.array([[0], [1]], np.int32),
        "strided": np.stack([rich_sample(i)["strided"] for i in range(2)]),
        "empty": np.zeros((2, 0, 3), np.float32),
        "picture": np.array([np.zeros((2, 3)), np.ones((2, 3))], np.uint8),
        "text": ["", "é\udcff"],
        "bytes": [b"", b"x"],
        "none": [None, None],
        "words": [[], ["a"]],
        "nested": (Pair(np.array([0, 1]), {7: ["deep", "deep"]}),),
    }
    assert frozen(batch) == frozen(expected)
    assert batch["nested"][0].left.tolist() == [0, 1]
    arrays = [value for value in batch.values() if isinstance(value, np.ndarray)]
    assert all(a.flags.writeable and a.flags.c_contiguous and a.flags.aligned for a in arrays)


def test_lone_samples_keep_their_types_everywhere(anywhere):
    data = fl.source(range(30)).map(lambda i: {**rich_sample(i), "huge": -(2**70) - i})
    samples = run(data, **anywhere)
    assert frozen(samples) == frozen(run(data))
    assert frozen([samples[3][name] for name in ("int", "scalar", "numbers", "huge")]) == frozen(
        [3, np.float16(3), [3, 2], -(2**70) - 3]
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([np.zeros(2), np.zeros(3)], r"sample 1: field 'a\.b' has shape \(3,\).*\(2,\).*collate="),
        ([[1, 2], [1]], r"sample 1: field 'a\.b' has shape \(1,\)"),
        ([[1, 2], []], r"sample 1: field 'a\.b' has shape \(0,\)"),
        ([1, "one"], r"sample 1: field 'a\.b' is of type str"),
        ([{"x": 1}, {"y": 1}], r"sample 1: field 'a\.b' is a mapping of \['y'\]"),
        ([(1,), (1, 2)], r"sample 1: field 'a\.b' is a tuple of 2"),
        ([{1}, {2}], r"sample 0: field 'a\.b' holds set"),
        ([1, 2**70], "sample 1.*beyond 64 bits"),
        ([-1, 2**63 + 1], "sample 1.*no type holds both"),
        ([0.5, 2**60 + 1], "sample 1.*no type holds both"),
        ([np.ma.array([1], mask=[1])] * 2, "masked array"),
        ([np.array([object()])] * 2, "dtype object"),
    ],
)
def test_what_cannot_be_stacked_is_refused_by_sample_and_field(values, message):
    with pytest.raises(fl.FeedlineError, match=message):
        run(fl.source([{"a": {"b": value}} for value in values]).batch(2))


def test_to_torch_gives_tensors_and_takes_them():
    import torch

    data = fl.source(torch.utils.data.TensorDataset(torch.arange(6.0).reshape(3, 2)))
    (batch,) = run(data.map(lambda row: {"x": row[0], "name": "n"}).batch(3), to="torch")
    assert torch.equal(batch["x"], torch.arange(6.0).reshape(3, 2))
    assert batch["name"] == ["n"] * 3
    with pytest.raises(fl.FeedlineError, match=r"field 'x' holds a tensor of torch\.bfloat16"):
        run(data.map(lambda row: {"x": row[0].bfloat16()}).batch(3))


def test_tensors_are_stacked_as_their_arrays_would_be():
    import torch

    plain = torch.arange(24.0).reshape(2, 3, 4)
    for tensors in (
        [plain.permute(2, 0, 1), -plain.permute(2, 0, 1)],
        [plain, plain.clone().requires_grad_()],
        [plain, plain.long()],
        [plain.cfloat() * 1j, (plain.cfloat() * 1j).conj()],
        [plain[0, 0, 0].bool(), plain[0, 0, 1].bool()],
        [plain[:0], plain[:0]],
    ):
        (batch,) = run(fl.source([0, 1]).map(tensors.__getitem__).batch(2))
        assert frozen(batch) == frozen(np.stack([tensor.numpy(force=True) for tensor in tensors]))
    for other, message in [(plain[:1], "has shape"), (plain.to("meta"), "a tensor on meta")]:
        with pytest.raises(fl.FeedlineError, match=f"sample 1: .*{message}"):
            run(fl.source([plain, other]).batch(2))


def test_kept_batches_never_change_and_outlive_the_loader(anywhere):
    with fl.Loader(numbers(300).map(large).batch(1), to="torch", **anywhere) as loader:
        before = psutil.Process().num_fds()
        # Only a view is kept, and of more batches than there are slots.
        kept = [batch["x"][0, ::1000] for batch in loader]
        assert psutil.Process().num_fds() - before < 20
    gc.collect()
    assert [set(view.tolist()) for view in kept] == [{n} for n in range(300)]


def test_shared_memory_is_used_and_reused():
    def mappings():
        return [m for m in psutil.Process().memory_maps(grouped=False) if "feedline" in m.path]

    gc.collect()
    with fl.Loader(numbers(400).map(large).batch(4), workers=1) as loader:
        addresses, labels = set(), []
        for batch in loader:
            addresses.add(batch["x"].ctypes.data)
            labels.append(batch["id"])  # Keeping a small field must not pin the large one.
            batch["x"][:] = -1
        shared = {int(m.addr.split("-")[0], 16) for m in mappings() if "memfd" in m.path}
    assert addresses <= shared
    assert len(addresses) <= 8


def test_batches_of_growing_size_and_repeated_arrays(anywhere):
    def twice(batch):
        array = np.full(20_000 * (1 + batch["id"][0] ** 2), batch["id"][0], np.int32)
        return array, array

    with fl.Loader(numbers(12).batch(1).map(twice), **anywhere) as loader:
        for n, (first, second) in enumerate(loader):
            first += 1
            assert second.size == 20_000 * (1 + n**2)
            assert (first == n + 1).all() and (second == n).all()
    assert n == 11


def test_batches_still_arrive_when_shared_memory_is_refused(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The limit would cut it short.
    data = numbers(8).map(large).batch(2)
    with fl.Loader(data, workers=1) as loader:
        len(loader)
        (worker,) = worker_processes()
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        assert frozen(list(loader)) == frozen(run(data))
        assert len([m for m in worker.memory_maps(grouped=False) if "memfd" in m.path]) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.source([{"x": np.zeros(2), "tags": [0]} for _ in range(4)]),
        lambda: fl.arrays({"x": np.zeros((4, 2)), "tags": [[0]] * 4}),
    ],
)
def test_changing_a_sample_in_place_does_not_change_the_source(make, anywhere):
    def spoil(sample):
        sample["x"] += 1
        sample["tags"].append(1)
        return sample

    for batch in run(make().map(spoil).batch(2), epochs=3, **anywhere):
        assert batch["x"].tolist() == [[1, 1]] * 2
        assert batch["tags"].tolist() == [[0, 1]] * 2


class Reusing:
    """Gives every sample in one buffer, which is large enough to travel alone."""

    def __init__(self, size):
        self.buffer = np.zeros(size, ">i4")
        self.native = np.zeros(size, np.int32)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.buffer[:] = self.native[:] = index
        return self.buffer, self.native, self.native[::2]


@pytest.mark.parametrize("size", [10, 20_000, 600_000])
def test_lone_samples_from_a_reused_buffer_are_the_trainers_own(size, anywhere):
    kept = run(fl.source(Reusing(size)), **anywhere)
    assert len(kept) == 12
    for index, arrays in enumerate(kept):
        for array in arrays:
            assert array.dtype == np.int32 and (array == index).all()
            array += 1


def test_workers_use_one_thread_and_a_fixed_hash_seed():
    data = numbers(8).map(lambda _: (hash("a"), os.environ["OMP_NUM_THREADS"]))
    (result,) = set(run(data, workers=2))
    assert result[1] == "1"


def test_a_batch_that_a_forked_child_holds_does_not_change(start):
    script = """
import os, numpy as np, feedline as fl
data = fl.source(range(40)).map(lambda i: np.full(100_000, i)).batch(1)
wait, wake = os.pipe()
for step, batch in enumerate(fl.Loader(data, workers=1)):
    if step == 10 and os.fork() == 0:
        os.read(wait, 1)
        print(np.unique(batch), flush=True)
        os._exit(0)
    assert (batch == step).all()
os.write(wake, b"!")
os.wait()
"""
    assert start("-W", "ignore", "-c", script).communicate()[0] == "[10]\n"


def test_slots_that_a_burst_needed_are_given_back():
    def slots_with_pages():
        (worker,) = worker_processes()
        return sum("memfd" in m.path and m.rss > 0 for m in worker.memory_maps(grouped=False))

    def hurry():
        buffers._IDLE_BORROWS = 64

    with fl.Loader(numbers(140).map(large).batch(1), workers=1, worker_init=hurry) as loader:
        kept = list(loader)
        assert slots_with_pages() >= 128
        del kept
        for step, batch in enumerate(loader):
            assert (batch["x"] == step).all()
        assert slots_with_pages() <= 32  # Three chunks, and some to spare.


def test_spare_slots_outlast_the_time_between_a_trainers_delays():
    made = []
    pool = buffers.SlotPool(lambda slot, size: made.append(slot) or np.empty(size, np.uint8))
    for chunks in [4, *[1] * 30] * 3:
        held = [pool.borrow(buffers.POOLED_BYTES) for _ in range(16 * chunks)]
        held.clear()
    assert len(made) == 64


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc's malloc that trims.")
def test_small_records_that_come_and_go_use_the_same_pages(start):
    script = """
from resource import RUSAGE_SELF, getrusage
from feedline.core.buffers import expect_reuse

def faults():
    before = getrusage(RUSAGE_SELF).ru_minflt
    for _ in range(20):
        [bytes([1]) * 1000 for _ in range(4000)]
    return getrusage(RUSAGE_SELF).ru_minflt - before

expect_reuse(8 << 20)
print(faults())
"""
    assert int(start("-c", script).communicate()[0]) < 5000  # Each round has 1,000 pages.


def test_pictures_and_mixed_lists_in_a_source_are_not_changed_either():
    def spoil(sample):
        picture, (_, array) = sample
        picture.putpixel((0, 0), picture.getpixel((0, 0)) + 1)
        array += 1
        return picture, array

    data = fl.source([(Image.new("L", (1, 1)), [0, np.zeros(1)])]).map(spoil)
    assert [(p.item(), a.item()) for p, a in run(data, epochs=2)] == [(1, 1), (1, 1)]


def test_a_picture_whose_file_is_closed_is_named(tmp_path):
    def careless(_):
        with Image.open(tmp_path / "a.png") as picture:
            return {"image": picture}

    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    with pytest.raises(fl.FeedlineError, match=r"sample 0: field 'image'.*load\(\)"):
        run(numbers(1).map(careless).batch(1))


def test_large_integers_in_lists_are_never_rounded():
    (batch,) = run(fl.source([{"x": [[2**63 + 1, -5]]}]).batch(1))
    assert batch["x"] == [[[2**63 + 1, -5]]]


def test_a_lone_picture_that_fails_to_load_is_replaced_anywhere(anywhere):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    whole = file.getvalue()

    class Pictures:
        def __len__(self):
            return 24

        def __getitem__(self, index):
            # Pillow reads only the header here.
            return Image.open(io.BytesIO(whole[:200] if index == 0 else whole)), index

    samples = run(fl.source(Pictures()), on_error="replace", **anywhere)
    assert [index == n for n, (_, index) in enumerate(samples)] == [False] + [True] * 23
    assert all(np.array_equal(picture, pixels) for picture, _ in samples)


def test_samples_in_a_reused_bytearray_are_each_their_own():
    class Records:
        buffer = bytearray(1)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.buffer[0] = index
            return self.buffer

    assert run(fl.source(Records()).batch(4)) == [[b"\0", b"\1", b"\2", b"\3"]]
