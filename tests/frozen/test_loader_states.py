"""States that a release has saved. Every later one must go on from them with the same batches.

A failure means that users' checkpoints would be refused, or lead to other samples or other draws.
Never make an entry anew. `PYTHONPATH=tests python tests/frozen/test_loader_states.py` adds those of
new cases.
"""

import hashlib
import itertools
import json
import random
import struct
import tarfile
import tempfile
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

import feedline as fl
from support import frozen, number_files, read_numbers, write_tar

STATES = Path(__file__).with_name("loader_states.json")
TABLE = Path(__file__).with_name("loader_states.parquet")  # Its writer's bytes vary by release.
FILES = [range(start, stop) for start, stop in itertools.pairwise([0, 13, 30, 37, 58, 66])]
LANES = fl.Streaming(open_files=2, block_size=4, lanes=4)
SEED, STEPS_BEFORE, STEPS_AFTER = 7, 5, 13


def tfrecord(number):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    example = bytes.fromhex("0a0d 0a0b 0a026964 1205 1a03 0a01") + bytes([number])
    return checked(struct.pack("<Q", len(example))) + checked(example)


def gzipped(data):
    """In one stored block, since zlib's builds deflate in their own ways."""
    block = struct.pack("<BHH", 1, len(data), 0xFFFF - len(data)) + data
    return b"\x1f\x8b\x08" + bytes(7) + block + struct.pack("<II", zlib.crc32(data), len(data))


def write_data(folder):
    number_files(folder, map(len, FILES))
    for file, numbers in enumerate(FILES):
        members = [(f"{n}.{kind}", b"%d" % n) for n in numbers for kind in ("id", "txt")]
        shard = write_tar(folder / f"{file}.tar", members, format=tarfile.USTAR_FORMAT)
        (folder / f"{file}.tgz").write_bytes(gzipped(shard.read_bytes()))
        (folder / f"{file}.tfrecord").write_bytes(b"".join(map(tfrecord, numbers)))
        (folder / f"{file}.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in numbers))
        (folder / f"{file}.bin").write_bytes(bytes(numbers) * 8)
        (photos := folder / "photos" / f"class{file}").mkdir(parents=True)
        for n in numbers:
            (photos / f"{n}.jpg").write_bytes(bytes([n]) * (1 + n))
    return folder


def numbers(start=0, stop=66):
    return fl.arrays({"id": np.arange(start, stop, dtype=np.int64)})


def draws(sample, rng):
    # Only what Python and NumPy promise to keep from one of their releases to the next.
    found = random.random(), np.random.rand(), rng.bit_generator.random_raw() >> 1
    return {**sample, "draws": found}


def tokens(sample):
    return {"tokens": np.full(1 + sample["id"] % 7, sample["id"], np.int32)}


def is_kept(sample):
    return random.random() < 0.9 and sample["id"] % 5


def children(sample):
    return [{**sample, "child": random.random()} for _ in range(sample["id"] % 3)]


def failing(sample):
    return {"id": sample["id"] + 0 // int(sample["id"] % 6)}


def collated(samples):
    return {"id": [int(sample["id"]) for sample in samples], "draw": random.random()}


class Drawing:
    def __len__(self):
        return 66

    def __getitem__(self, index):
        return {"id": index, "draw": random.random()}


def pictures():
    pixels = (np.arange(66 * 6 * 6 * 3) % 251).astype(np.uint8).reshape(66, 6, 6, 3)
    ops = fl.image.RandomCrop(4, padding=1), fl.image.RandomFlip()
    return fl.arrays({"image": pixels}).decode_image("image", *ops)


def steps(data):
    return data.map(draws, rng=True).batch(global_size=4, remainder="drop")


def bucketed(data):
    options = {"max_total": 12, "max_size": 4, "pad": {"tokens": -1}, "remainder": "drop"}
    return data.map(tokens).shuffle().bucket("tokens", **options)


def damaged_pictures():
    samples = [
        {"id": n, "size": 1 + n % 7, "image": np.full((2, 2, 3), n, np.uint8) if n % 6 else b"?"}
        for n in range(66)
    ]
    data = fl.source(samples).decode_image("image").shuffle()
    return data.bucket("size", max_total=12, max_size=4, remainder="drop")


def lines(folder, pattern="*.txt"):
    return fl.files(folder / pattern, read_numbers, stream=LANES)


def halves(folder):
    return [lines(folder, "00{0..2}.txt"), lines(folder, "00{3..4}.txt")]


def packed(data):
    return data.map(tokens).pack("tokens", 8)


def endless_parts():
    return [numbers().shuffle().repeat(), numbers(70, 75).shuffle().repeat()]


def lopsided(folder=None):
    if folder:
        return fl.mix([lines(folder, "00{0..3}.txt"), lines(folder, "004.txt")], [1, 1])
    return fl.mix([numbers(), numbers(70, 75)], [1, 1], by="samples")


def named(weights, by="samples"):
    parts = {"a": numbers(), "b": numbers(70, 99), "c": numbers(100, 140)}
    names = weights if isinstance(weights, dict) else weights[0][1]
    return fl.mix({name: parts[name] for name in names}, weights, by=by).shuffle().repeat()


def in_lanes(weights, by="tokens", **options):
    def drawn(sample):
        return {"tokens": np.full(1 + int(random.random() * 7), sample["id"], np.int32)}

    return steps(named(weights, by).map(drawn).pack("tokens", 8, **options))


SOURCES = {
    "webdataset": lambda at, **how: fl.webdataset(at / "*.tar", **how),
    "compressed webdataset": lambda at, **how: fl.webdataset(at / "*.tgz", ["id"], **how),
    "tfrecord": lambda at, **how: fl.tfrecord(at / "*.tfrecord", **how),
    "text_lines": lambda at, **how: fl.text_lines(at / "*.txt", **how),
    "jsonl": lambda at, **how: fl.jsonl(at / "*.jsonl", **how),
    "parquet": lambda at, **how: fl.parquet(TABLE, **how),
    "image_folder": lambda at, **how: fl.image_folder(at / "photos", **how),
    "random windows": lambda at, **how: fl.byte_windows(at / "*.bin", 8, **how),
    "strided windows": lambda at, **how: fl.byte_windows(at / "*.bin", 4, "uint16", 3, **how),
}
CASES = {
    **{name: lambda at, s=source: steps(s(at).shuffle()) for name, source in SOURCES.items()},
    **{
        f"stream of {name}": lambda at, s=source: steps(s(at, stream=LANES).shuffle().repeat())
        for name, source in SOURCES.items()
    },
    "source": lambda at: steps(fl.source(Drawing()).shuffle()),
    "unbatched": lambda at: numbers().shuffle().map(lambda sample: int(sample["id"])),
    "images": lambda at: steps(pictures().shuffle()),
    "split": lambda at: steps(numbers().split([0.25, 0.75], seed=3)[1].shuffle()),
    "skip, take, repeat": lambda at: steps(numbers().skip(3).shuffle().take(30).repeat(2)),
    "mix": lambda at: steps(fl.mix([numbers(), numbers(70, 99)], [0.7, 0.3]).shuffle().repeat()),
    "concat": lambda at: steps(fl.concat([numbers(0, 30).shuffle(), numbers(40, 60)]).shuffle()),
    "filter": lambda at: steps(numbers().filter(is_kept).shuffle()),
    "cache": lambda at: steps(fl.source(Drawing()).cache().shuffle()),
    "pack": lambda at: steps(numbers().map(tokens).shuffle().pack("tokens", 8)),
    "bucket": lambda at: bucketed(numbers()),
    "bucket without bad images": lambda at: damaged_pictures(),
    "window shuffle": lambda at: steps(fl.webdataset(at / "*.tar").shuffle(window_files=2)),
    "after batch": lambda at: steps(numbers().shuffle()).map(draws, rng=True).repeat(2).take(20),
    "collate": lambda at: (
        numbers().shuffle().batch(global_size=4, remainder="pad", collate=collated)
    ),
    "parallel_epochs": lambda at: steps(numbers(0, 20).shuffle()),
    "stand-ins": lambda at: steps(numbers().map(failing).shuffle()),
    "stream of files": lambda at: steps(lines(at).shuffle().repeat()),
    "stream that ends": lambda at: steps(lines(at).shuffle()),
    "stream cut into epochs": lambda at: steps(lines(at).shuffle().repeat()).take(3),
    "stream skip": lambda at: steps(lines(at).repeat().skip(6)),
    "stream split": lambda at: steps(lines(at).split([0.25, 0.75], seed=3)[1].shuffle().repeat()),
    "stream filter": lambda at: steps(lines(at).filter(is_kept).shuffle().repeat()),
    "stream mix": lambda at: steps(fl.mix(halves(at), [2, 1]).shuffle().repeat()),
    "stream concat": lambda at: steps(fl.concat(halves(at)).repeat()),
    "stream pack": lambda at: steps(lines(at).map(tokens).shuffle().pack("tokens", 8).repeat()),
    "stream bucket": lambda at: bucketed(lines(at)),
    "stream stand-ins": lambda at: steps(lines(at).map(failing).shuffle().repeat()),
    "flat_map": lambda at: steps(numbers().shuffle().flat_map(children, stream=LANES).repeat()),
    "mix in later passes": lambda at: steps(lopsided().shuffle()),
    "mix cut into epochs": lambda at: steps(lopsided().shuffle().repeat()).take(3),
    "stream mix in later passes": lambda at: steps(lopsided(at).shuffle().repeat()),
    "stream mix in a concat": lambda at: steps(fl.concat([lopsided(at), lines(at)]).repeat()),
    "stream that ends, cut into epochs": lambda at: steps(lines(at).shuffle()).take(3),
    "stream within a group": lambda at: lines(at).batch(3, remainder="pad", multiple_of=4),
    "stream with shared lanes": lambda at: (
        fl.files(at / "*.txt", read_numbers, stream=fl.Streaming(2, 4, 5)).repeat().batch(3)
    ),
    "endless pack": lambda at: steps(packed(numbers().filter(is_kept).shuffle().repeat())),
    "endless pack cut into epochs": lambda at: steps(packed(numbers().shuffle().repeat())).take(3),
    "mix of packed rows": lambda at: steps(fl.mix(list(map(packed, endless_parts())), [2, 1])),
    "packed mix of endless parts": lambda at: steps(
        packed(fl.mix(endless_parts(), [2, 1], by="samples"))
    ),
    "packed mix in its first pass": lambda at: steps(
        packed(
            fl.mix([numbers(0, 400), numbers(500, 900)], [2, 1], by="samples").shuffle().repeat()
        )
    ),
    "packed mix of streams": lambda at: steps(
        packed(fl.mix([half.shuffle().repeat() for half in halves(at)], [2, 1], by="samples"))
    ),
    "stream and indexed data": lambda at: steps(
        fl.mix([lines(at), numbers(70, 99)], [2, 1]).shuffle().repeat()
    ),
}
# Version 1 repeated samples in these. Each has the pipeline that goes on from its state, if that
# is another.
CORRECTED = {
    "stream mix": None,
    "mix, shuffled in a concat": None,
    "mix, filtered": None,
    "mix, packed": None,
    "mix, shuffled and packed": None,
    "mix, flat_map": None,
    "mix, split": lambda at: steps(lopsided().take(len(lopsided())).split([0.8, 0.2])[0].shuffle()),
}
CASES |= {
    "mix, shuffled in a concat": lambda at: steps(fl.concat([lopsided(), numbers(0, 4)]).shuffle()),
    "mix, filtered": lambda at: steps(lopsided().filter(is_kept).shuffle().repeat()),
    "mix, packed": lambda at: steps(lopsided().map(tokens).pack("tokens", 4).shuffle().repeat()),
    "mix, shuffled and packed": lambda at: steps(
        lopsided().shuffle().repeat().map(tokens).pack("tokens", 8)
    ),
    "mix, flat_map": lambda at: steps(lopsided().flat_map(children).shuffle().repeat()),
    "mix, split": lambda at: steps(lopsided().split([0.8, 0.2])[0].shuffle()),
}
# Each has the pipeline of a run before it, which it goes on from with remix=True.
REMIXED = {
    "remix in lanes": (
        lambda at: in_lanes({"a": 1, "b": 3}),
        lambda at: in_lanes({"c": 1, "b": 2}),
    ),
    "remix of whole documents": (
        lambda at: in_lanes({"a": 1, "b": 3}, whole=True),
        lambda at: in_lanes({"c": 1, "b": 2}, whole=True),
    ),
    "remix of indexed data": (
        lambda at: steps(named({"a": 1, "b": 3})),
        lambda at: steps(named({"c": 1, "b": 2})),
    ),
}
CASES |= {name: later for name, (_, later) in REMIXED.items()}
CASES |= {
    "lanes": lambda at: steps(packed(numbers().filter(is_kept).shuffle().repeat())),
    "lanes cut into epochs": lambda at: steps(packed(numbers().shuffle().repeat())).take(3),
    "lanes with a schedule": lambda at: in_lanes([(0, {"a": 1, "b": 0}), (99, {"a": 1, "b": 3})]),
    "lanes that count documents": lambda at: in_lanes({"a": 1, "b": 3}, by="samples"),
    "named parts": lambda at: steps(named({"a": 1, "b": 3})),
    "named streams": lambda at: steps(
        packed(
            fl.mix(dict(zip("ab", halves(at), strict=True)), [2, 1], by="tokens").shuffle().repeat()
        )
    ),
    "mix by a field": lambda at: steps(named({"a": 1, "b": 3}, by="id")),
    "whole documents": lambda at: steps(
        numbers().map(tokens).shuffle().pack("tokens", 6, whole=True, too_long="split")
    ),
}
OPTIONS = {
    "parallel_epochs": {"mode": "parallel_epochs", "passes": 3},
    "stand-ins": {"on_error": "mask"},
    "bucket without bad images": {"on_error": "replace"},
    "stream stand-ins": {"on_error": "mask"},
}


def ranks(case, folder, world_size, build=None):
    options = {"seed": SEED, "workers": 0, "uneven": True, **OPTIONS.get(case, {})}
    data = (build or CASES[case])(folder)
    return [fl.Loader(data, rank=n, world_size=world_size, **options) for n in range(world_size)]


def endlessly(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def advance(feeds, count):
    """The digest of each rank's next batches."""
    batches = [list(itertools.islice(feed, count)) for feed in feeds]
    return hashlib.sha256(ascii(frozen(batches)).encode()).hexdigest()[:32]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.mark.filterwarnings("error::UserWarning")  # As a replay would give.
@pytest.mark.parametrize("case", [case for case in CASES if case not in CORRECTED])
def test_a_frozen_state_leads_to_the_frozen_batches(case, folder):
    if "parquet" in case:
        pytest.importorskip("pyarrow")
    entry = json.loads(STATES.read_text())[case]
    loaders = ranks(case, folder, len(entry["states"]))
    for loader in loaders:
        loader.load_state_dict(entry["states"])
    assert advance(map(endlessly, loaders), STEPS_AFTER) == entry["batches"]


@pytest.mark.filterwarnings("ignore:This state lacks")
@pytest.mark.parametrize("case", CORRECTED)
def test_a_state_whose_order_is_corrected_opens_at_its_step(case, folder):
    states = json.loads(STATES.read_text())[case]["states"]
    assert {state["version"] for state in states} == {1}
    for loader in ranks(case, folder, len(states), CORRECTED[case]):
        loader.load_state_dict(states)
        now = loader.state_dict()
        assert (now["epoch"], now["samples"]) == (states[0]["epoch"], states[0]["samples"])
        assert len(list(itertools.islice(endlessly(loader), STEPS_AFTER))) == STEPS_AFTER
    other = fl.mix([numbers(), numbers(70, 75)], [2, 1]).filter(is_kept).shuffle().repeat()
    with pytest.raises(fl.FeedlineError, match="another loader"):
        ranks(case, folder, 2, lambda _: steps(other))[0].load_state_dict(states)


def test_a_bucket_that_left_out_bad_images_goes_on_from_a_later_state_too(folder):
    case = "bucket without bad images"
    (first,), (second,) = ranks(case, folder, 1), ranks(case, folder, 1)
    first.load_state_dict(json.loads(STATES.read_text())[case]["states"])
    second.load_state_dict(first.state_dict())
    assert advance([endlessly(first)], 30) == advance([endlessly(second)], 30)


def add_new_cases(folder):
    entries = json.loads(STATES.read_text()) if STATES.exists() else {}
    for case in (case for case in CASES if case not in entries):
        loaders = ranks(case, folder, 2)
        if case in REMIXED:
            advance(earlier := ranks(case, folder, 2, REMIXED[case][0]), STEPS_BEFORE)
            for loader in loaders:
                loader.load_state_dict([each.state_dict() for each in earlier], remix=True)
        advance(feeds := list(map(endlessly, loaders)), STEPS_BEFORE)
        states = [loader.state_dict() for loader in loaders]
        entries[case] = {"states": states, "batches": advance(feeds, STEPS_AFTER)}
    rows = (f"{json.dumps(case)}: {json.dumps(entry)}" for case, entry in entries.items())
    STATES.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        add_new_cases(write_data(Path(temporary)))
