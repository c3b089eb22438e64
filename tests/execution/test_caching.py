"""The stage `cache`."""

import random
import types

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.image import render
from support import counter, frozen, number_files, numbers, read_numbers, run


def drawing(name):
    return lambda sample: {**sample, name: random.random()}


def test_stages_before_it_run_once_and_see_the_first_pass(tmp_path, anywhere):
    noting, noted = counter(tmp_path / "notes")
    before = numbers(20).map(drawing("before"))
    data = before.map(noting).cache().shuffle().map(drawing("after")).batch(20)
    with fl.Loader(data, **anywhere) as loader:
        first = loader.batch_at(0, epoch=5)
        batches = [first, *loader, *loader]
    assert noted() == list(range(20))
    expected = sorted((sample["id"], sample["before"]) for sample in run(before))
    assert all(sorted(zip(b["id"], b["before"], strict=True)) == expected for b in batches)
    assert len({draw for batch in batches for draw in batch["after"]}) == 60
    assert frozen(batches[1:]) == frozen(run(data, epochs=2))


def test_it_keeps_types_and_is_safe_from_changes_in_place():
    def change(sample):
        sample["array"] += 1
        return {"array": sample["array"], "mode": sample["picture"].mode}

    data = fl.source([{"array": np.zeros(2), "picture": Image.new("L", (2, 2))}]).cache()
    expected = {"array": np.ones(2), "mode": "L"}
    assert frozen(run(data.map(change).repeat(3))) == frozen([expected] * 3)


def test_the_same_bytes_with_the_cache_off(monkeypatch):
    data = numbers(9).map(drawing("before")).cache().shuffle().map(drawing("after")).batch(4)
    expected = run(data, epochs=2)
    monkeypatch.setenv("FEEDLINE_CACHE_SIZE", "0")
    assert frozen(run(data, epochs=2)) == frozen(expected)


def test_after_batch_it_keeps_steps(tmp_path, anywhere):
    noting, noted = counter(tmp_path / "notes")
    data = numbers(5).map(noting).map(drawing("sample")).batch(2).map(drawing("before"))
    data = data.cache().map(drawing("after"))
    with fl.Loader(data, **anywhere) as loader:
        batches = [loader.batch_at(step, epoch) for epoch in (0, 1) for step in range(3)]
    assert noted() == list(range(5))
    assert len({batch.pop("after") for batch in batches}) == 6
    assert frozen(batches[:3]) == frozen(batches[3:])


def test_a_cached_stream_is_not_read_again(tmp_path):
    paths, opened = number_files(tmp_path, [8, 0, 10]), []

    def reader(file):
        opened.append(file.name)
        return map(drawing("read"), read_numbers(file))

    data = fl.files(paths, reader, stream=fl.Streaming(block_size=4))
    data = data.flat_map(lambda s: [dict(s)] * (s["id"] % 3)).map(drawing("before"))
    expected = sorted(tuple(sample.values()) for sample in run(data))
    opened.clear()
    samples = run(data.cache().shuffle().map(drawing("after")), epochs=3)
    assert len(opened) == 3
    assert len({sample.pop("after") for sample in samples}) == len(samples)
    assert sorted(tuple(sample.values()) for sample in samples) == sorted(expected * 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: d.shuffle().cache(), "cache before shuffle"),
        (lambda d: d.shuffle().batch(2).cache(), "cache before shuffle"),
        (lambda d: d.cache(name=3), "name=3"),
        (lambda d: run(d.map(lambda s: (n for n in s)).cache()), "cannot store a sample"),
    ],
)
def test_mistakes_are_refused_with_the_fix(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build(numbers(8))


def test_large_cached_arrays_are_cropped_in_place_and_never_changed(monkeypatch):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (6, 120, 131, 3), np.uint8)
    stored = fl.arrays({"image": pixels, "other": np.asfortranarray(pixels[::-1])})
    crop = fl.image.RandomResizedCrop(32)

    def scribble(sample):
        sample["image"] += 1
        sample["other"] += 1
        return sample

    def epochs(data):
        with fl.Loader(data.batch(3), workers=0) as loader:
            return [[v.tobytes() for v in batch.values()] for _ in range(3) for batch in loader]

    writable, paint = [], render.planned
    spy = lambda value, *rest: writable.append(value.flags.writeable) or paint(value, *rest)  # noqa: E731
    expected = epochs(stored.decode_image("image", crop).map(scribble))
    monkeypatch.setattr(render, "planned", spy)
    assert epochs(stored.cache().decode_image("image", crop).map(scribble)) == expected
    assert writable == [False] * 18  # None is a copy, not even in the pass that fills the cache.
    assert epochs(stored.cache().map(scribble)) == epochs(stored.map(scribble))


class Histogram:
    """Its own code changes an array while it is unpickled."""

    def __init__(self):
        self.counts = np.ones(9000)

    def __setstate__(self, state):
        state["counts"] /= state["counts"].max()
        vars(self).update(state)


@pytest.mark.parametrize("make", [Histogram, lambda: types.MappingProxyType({"a": 1})])
@pytest.mark.parametrize("field", ["image", 0])
def test_what_lies_beside_cached_pixels_is_only_unpickled(make, field):
    def sample(number):
        pixels = np.full((120, 131, 3), number, np.uint8)
        values = pixels, pixels, make()
        return values if field == 0 else dict(zip(["image", 1, 2], values, strict=True))

    def look(sample):
        return int(sample[field].max()), sample[1].flags.writeable

    data = fl.source([5, 6]).map(sample).cache().decode_image(field, fl.image.CenterCrop(8))
    with fl.Loader(data.map(look), workers=0) as loader:
        assert [*loader, *loader] == [(5, True), (6, True)] * 2
