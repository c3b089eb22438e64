"""Parts of a concat or a mix that are handled together give what they would one by one."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.order.keys import root_key
from feedline.sources.records import RecordFiles
from feedline.stages.parts import Parts
from feedline.stages.reorder import Span
from feedline.stages.repeat import Repeat
from feedline.stages.shuffle import Draw, Shuffle
from feedline.stages.take import Cut, Skip, Take
from support import frozen, run, write_tar


def drawn(sample, rng):
    return {**sample, "draw": rng.integers(2**62)}


def write(path, first, count):
    numbers = range(first, first + count)
    if path.suffix == ".tar":
        write_tar(path, {f"{n}.{kind}": b"%d" % n for n in numbers for kind in ("cls", "txt")})
    elif path.suffix == ".parquet":
        pq.write_table(pa.table({"a": numbers, "b": [-n for n in numbers]}), path)
    elif path.suffix == ".npy":  # Each file has a type of its own.
        np.save(path, np.array(numbers, ["u1", "<i4"][first // 20 % 2]))
    elif path.suffix == ".csv":
        path.write_text("a\n" + "".join(f"{n}{'.5' * (first // 20 % 2)}\n" for n in numbers))
    else:
        path.write_text("".join(f'{{"a": {n}, "b": {-n}}}\n' for n in numbers))
    return path


SOURCES = {
    "jsonl": lambda path, n: [fl.jsonl, fl.text_lines][n % 2](path),
    "tar": lambda path, n: fl.webdataset(path, fields={"x": ["cls", "txt"][n % 2]}),
    "parquet": lambda path, n: fl.parquet(path, fields={"x": "ab"[n % 2]}),
    "npy": lambda path, n: fl.byte_windows(path, 2, stride=1),
    "csv": lambda path, n: fl.csv(path),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_samples_are_the_same(tmp_path, monkeypatch, kind):
    parts = [SOURCES[kind](write(tmp_path / f"{n}.{kind}", 20 * n, 5 + n), n) for n in range(9)]
    source = type(parts[0]._pipeline.source)
    parts = [part.map(drawn, rng=True) if n % 3 else part for n, part in enumerate(parts)]
    mixed = fl.mix([part.shuffle() for part in parts[:5]], [1, 2, 1, 1, 1])
    data = fl.concat([mixed, *parts[5:]]).shuffle().batch(16, collate=list)
    assert source.reads_for_others
    together = frozen(run(data, epochs=2))
    monkeypatch.setattr(source, "reads_for_others", False)
    assert frozen(run(data, epochs=2)) == together


@pytest.mark.parametrize("scheme", ["", "http"])
def test_a_batch_is_one_read_and_a_bad_sample_has_its_own_name(
    tmp_path, monkeypatch, request, scheme
):
    paths = [write(tmp_path / f"{n}.jsonl", 2 * n, 2) for n in range(20)]
    root = request.getfixturevalue("nginx").publish(tmp_path) if scheme else tmp_path
    parts = [fl.jsonl(f"{root}/{path.name}").map(drawn, rng=True) for path in paths]
    data, fetch, reads = fl.concat(parts).shuffle().batch(40), RecordFiles.fetch, []
    monkeypatch.setattr(RecordFiles, "fetch", lambda *both: reads.append(1) or fetch(*both))
    (batch,) = run(data)
    assert sorted(batch["a"]) == list(range(40)) and len(set(batch["draw"])) == 40
    assert len(reads) == 1
    paths[13].write_text("{}\n{\n")
    with pytest.raises(fl.FeedlineError, match=r"2 of .*/13\.jsonl"):
        run(data)


def test_orders_are_located_together_as_they_are_alone():
    rng, orders = np.random.default_rng(0), []
    stages = [Shuffle(), Shuffle(), Repeat(3), Repeat(None), Cut(7), Take(50), Skip(1), Draw(2)]
    for number in range(200):
        order = Span(number << 44, int(rng.choice([5, 6, 36, 37, 1000, 2**40 + 1])))
        for stage in rng.choice(stages, rng.integers(4)):
            if (order.length or 0) > 1 or isinstance(stage, Cut):
                order = order.then(stage, root_key(number, str(stage)))
        orders.append(order)
    owners, passes = rng.integers(200, size=3000), rng.integers(3, size=3000, dtype=np.uint64)
    positions = rng.integers([orders[n].length or 2**50 for n in owners]).astype(np.uint64)
    found = np.array(Parts(orders).locate(owners, positions, passes))
    for number, order in enumerate(orders):
        rows = owners == number
        assert np.array_equal(found[:, rows], order.locate(positions[rows], passes[rows]))
