"""One law for every source and stage: the same bytes with any workers, and the same tail after a
resume at any step on any ranks. A new source or stage needs one line here.
"""

import inspect
import itertools
import json
import os
import random
import zipfile

import numpy as np
import pytest
import tokenizers

import feedline as fl
import sounds
from feedline.core.checksum import checksum
from frozen.test_loader_states import TABLE, Drawing, write_data
from packed_by_others import write_all
from support import frozen, numbers, read_numbers
from videos import write_classes

SIZE, STEPS = 6, 14  # That is more than one pass over any source.
COCO = "coco/annotations/instances_train2017.json"
SOUND = os.path.join(os.path.dirname(TABLE), "sound_index.mp3")
VIDEO = os.path.join(os.path.dirname(TABLE), "video_index.mp4")
SOUND_OPS = fl.audio.RandomCrop(0.1), fl.audio.LogMel(), fl.audio.SpecAugment()
LANES = fl.Streaming(open_files=2, block_size=4, lanes=3)
LETTERS = tokenizers.Tokenizer(tokenizers.models.BPE({str(n): n for n in range(10)}, []))


def each_byte(file):
    return [(at, 1) for at in range(0, len(file.read()), 8)]


def each_of(shard):
    return ((shard, n, random.random()) for n in range(9 + shard))


def small(at, how):
    return fl.text_lines(at / "004.txt", stream=how)


SOURCES = {
    "webdataset": lambda at, how: fl.webdataset(at / "*.tar", stream=how),
    "tfrecord": lambda at, how: fl.tfrecord(at / "*.tfrecord", stream=how),
    "text_lines": lambda at, how: fl.text_lines(at / "*.txt", stream=how),
    "jsonl": lambda at, how: fl.jsonl(at / "*.jsonl", stream=how),
    "a JSON array": lambda at, how: fl.jsonl(at / "array.json", stream=how),
    "parquet": lambda at, how: fl.parquet(TABLE, stream=how),
    "coco": lambda at, how: fl.coco(at / COCO, at / "coco/train2017", stream=how),
    "csv": lambda at, how: fl.csv(at / "rows/{0..2}.csv", stream=how),
    "arrow": lambda at, how: fl.arrow(at / "arrow/{0..2}.arrow", stream=how),
    "mds": lambda at, how: fl.mds(at / "mds", stream=how),
    "array_record": lambda at, how: fl.array_record(
        at / "array_record/{0..1}.array_record", stream=how
    ),
    "image_folder": lambda at, how: fl.image_folder(at / "photos", stream=how),
    "a flat folder": lambda at, how: fl.image_folder(at / "coco/train2017/", stream=how),
    "a zip of images": lambda at, how: fl.image_folder(at / "photos.zip", stream=how),
    "a zip of records": lambda at, how: fl.jsonl(at / "all.zip", stream=how),
    "audio_folder": lambda at, how: fl.audio_folder(at / "sounds", stream=how),
    "video_folder": lambda at, how: fl.video_folder(at / "actions", stream=how),
    "byte_windows": lambda at, how: fl.byte_windows(at / "*.bin", 8, stride=8, stream=how),
    "tokens": lambda at, how: fl.tokens(at / "*.bin", "uint8", max_length=8, stream=how),
    "records": lambda at, how: fl.records(at / "*.bin", each_byte, ord, stream=how),
    "files": lambda at, how: fl.files(at / "*.txt", read_numbers, stream=how or True),
    "iterable": lambda at, how: fl.iterable(each_of, shards=5, stream=how or True),
    "arrays": lambda at, how: numbers(66),
    "source": lambda at, how: fl.source(Drawing()),
    "concat": lambda at, how: fl.concat([fl.jsonl(at / "*.jsonl", stream=how), small(at, how)]),
    "mix": lambda at, how: fl.mix(
        [fl.jsonl(at / "*.jsonl", stream=how), small(at, how)], [3, 1], by="samples"
    ),
    "named mix": lambda at, how: fl.mix(
        {"a": fl.jsonl(at / "*.jsonl", stream=how), "b": small(at, how)}, [3, 1], by="samples"
    ),
    "mix by a field": lambda at, how: fl.mix(
        [fl.jsonl(at / "*.jsonl", stream=how).map(sample), small(at, how).map(sample)],
        [3, 1],
        by="tokens",
    ),
}
IMAGE_OPS = (
    fl.image.RandAugment("rand-m9-p1"),
    lambda image: image.rotate(90 * random.randrange(4)),
    fl.image.RandomApply([fl.image.ColorJitter(0.4, 0.4, 0.4, 0.1), fl.image.GaussianBlur(3)]),
    fl.image.RandomErasing(value="random"),
)
STAGES = {
    "sample": lambda data: data if data._pipeline.streaming else data.sample("id"),
    "repeat_each": lambda data: data if data._pipeline.streaming else data.repeat_each(2),
    "split": lambda data: data.split([0.1, 0.9])[1],
    "read": lambda data: data.map(lambda s: {**s, "file": __file__}).read("file").map(sample),
    "map batched": lambda data: data.map(lambda b: {**b, "id": np.add(b["id"], 1)}, batched=True),
    "tokenize": lambda data: data.map(as_text).tokenize(LETTERS, eos=0).map(sample),
    "cache": lambda data: data.cache(),
    "map": lambda data: data.map(lambda s: {**s, "id": random.getrandbits(32)}, keeps="tokens"),
    "decode_image": lambda data: data.decode_image("image", fl.image.RandomCrop(2)),
    "decode_audio": lambda data: (
        data.map(lambda s: {**s, "mp3": SOUND}).decode_audio("mp3", *SOUND_OPS).map(sample)
    ),
    "image ops": lambda data: data.decode_image("image", *IMAGE_OPS),
    "views": lambda data: data.decode_image(
        "image", views={"image": [IMAGE_OPS[:2]], "more": [IMAGE_OPS[2:]] * 2}
    ).map(lambda s: {**s, "image": s["image"][0]}),
    "decode_video": lambda data: (
        data.map(lambda s: {**s, "mp4": VIDEO}).decode_video("mp4", frames=2).map(sample)
    ),
    "filter": lambda data: data.filter(lambda s: random.random() < 0.8),
    "flat_map": lambda data: data.flat_map(lambda s: [s] * random.randint(1, 2)),
    "pack": lambda data: tokens_of(data).pack("tokens", 3),
    "pack in lanes": lambda data: tokens_of(data).shuffle().repeat().pack("tokens", 3),
    "pack whole": lambda data: tokens_of(data).pack("tokens", 3, whole=True, too_long="split"),
    "shuffle": lambda data: data.shuffle(),
    "repeat": lambda data: data.repeat(2),
    "skip": lambda data: data.repeat().skip(7),
    "take": lambda data: data.repeat().take(60),
}
ENDS = {
    "batch": lambda data: data.batch(global_size=SIZE, remainder="drop", pad={"tokens": 0}),
    "collate": lambda data: data.batch(global_size=SIZE, remainder="drop", collate=listed),
    "bucket": lambda data: data.bucket(
        "tokens", max_total=12, max_size=4, remainder="drop", pad={"tokens": 0}
    ),
}
COSTLY = {"audio_folder", "video_folder", "decode_audio", "decode_video", "views", "pack whole"}


def sample(record):
    """One that every stage takes, and that changes with any byte of the record."""
    number = checksum(record)
    image = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
    return {"id": number, "tokens": np.full(1 + number % 4, number), "image": image}


def as_text(sample):
    return {"text": str(sample["id"])}


def tokens_of(data):
    return data.map(lambda s: {"tokens": s["tokens"]})


def listed(samples):
    return {"id": [checksum(each) for each in samples]}


def built(folder, names, stream):
    source, *stages, end = names
    data = SOURCES[source](folder, stream).map(sample)
    for name in stages:
        data = STAGES[name](data)
    # Only an endless stream has the same steps on all ranks.
    return ENDS[end](data.repeat() if "stream" in repr(ENDS[end](data)) else data)


def company(name, draw, trial):
    """The first trial must be quick, so it has a costly source or stage only if that is named."""
    left_out = COSTLY | ({"pack", "pack in lanes"} if name in COSTLY else set())
    others = [each for each in (*SOURCES, *STAGES) if trial or each not in left_out]
    source = name if name in SOURCES else draw.choice([n for n in others if n in SOURCES])
    stages = [n for n in STAGES if n == name or (n in others and draw.random() < 0.15)]
    return [source, *stages, name if name in ENDS else draw.choice(["batch", "collate"])]


def is_allowed(folder, names):
    """Some stages refuse to follow others."""
    try:
        return all(built(folder, names, stream) for stream in (False, LANES))
    except fl.FeedlineError:
        return False


def steps_of(data, ranks, count, states=None, service=None):
    """Each step's batches on all ranks, and then the ranks' states."""
    found, saved = [], []
    for rank in range(ranks):
        where = {"service": service} if service and rank == 0 else {"workers": 0}
        with fl.Loader(data, rank=rank, world_size=ranks, **where) as loader:
            if states:
                loader.load_state_dict(states)
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            found.append(list(itertools.islice(batches, count)))
            saved.append(json.loads(json.dumps(loader.state_dict())))
            json.dumps(loader.stats())
    return list(zip(*found, strict=True)), saved


def rows_of(steps):
    """Padding depends on a rank's other rows, so it is taken off."""
    rows = []
    for batch in itertools.chain.from_iterable(steps):
        for values in zip(*batch.values(), strict=True):
            row = dict(zip(batch, values, strict=True))
            if "tokens_length" in row:
                row["tokens"] = row["tokens"][: row["tokens_length"]]
            rows.append(frozen(row))
    return rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    at = write_all(write_data(tmp_path_factory.mktemp("data")))
    sounds.write_classes(at / "sounds", 45)
    write_classes(at / "actions", 45)
    zipfile.main(["-c", str(at / "photos.zip"), str(at / "photos")])
    zipfile.main(["-c", str(at / "all.zip"), *map(str, at.glob("*.jsonl"))])
    (at / "array.json").write_text(json.dumps([{"n": n} for n in range(50)], indent=1))
    return at


@pytest.mark.filterwarnings("error::UserWarning")  # As a replay would give.
@pytest.mark.parametrize("name", [*SOURCES, *STAGES, *ENDS])
@pytest.mark.parametrize("trial", range(int(os.environ.get("LAW_ROUNDS", "1"))))
def test_the_law(name, trial, folder, service):
    """The named one, in random company, as indexed data and as a stream."""
    draw = random.Random(f"{name} {trial}")
    tries = (company(name, draw, trial) for _ in range(50))
    names = next(names for names in tries if is_allowed(folder, names))
    on_service = draw.choice([False, LANES])  # Processes are too slow to start for both.
    for stream in (False, LANES):
        data = built(folder, names, stream)
        stop, before, after = draw.randrange(1, STEPS), draw.randint(1, 3), draw.randint(1, 3)
        after = before if "bucket" in names else after  # It has no global batch.
        whole, _ = steps_of(data, before, STEPS, service=service if stream is on_service else None)
        head, states = steps_of(data, before, stop)
        tail, _ = steps_of(data, after, STEPS - stop, states)
        assert rows_of(head + tail) == rows_of(whole)


class Url(str):
    def __truediv__(self, name):
        return f"{self}/{name}"


@pytest.mark.parametrize(
    "name",
    [
        *("coco", "csv", "arrow", "mds", "array_record"),
        *("a JSON array", "a flat folder", "a zip of images", "a zip of records"),
    ],
)
def test_the_law_from_a_url(name, folder, publish):
    """A state that was saved with the files on a disk goes on with those on a server."""
    if name == "a flat folder":  # Only a bucket can be listed.
        places = folder, Url(publish("s3", folder / "coco").removesuffix("/coco"))
    else:
        places = folder, Url(publish("http", folder))
    for stream in (False, LANES):
        near, far = (built(at, [name, "shuffle", "batch"], stream) for at in places)
        head, states = steps_of(near, 2, 3)
        tail, _ = steps_of(far, 3, 5, states)
        assert rows_of(head + tail) == rows_of(steps_of(far, 1, 8)[0])


def test_the_law_covers_every_source_and_stage():
    def makers(owner, names):
        functions = {name: getattr(owner, name) for name in names if not name.startswith("_")}
        return {
            name
            for name, function in functions.items()
            if inspect.isfunction(function) and "Dataset" in str(function.__annotations__["return"])
        }

    assert {"jsonl", "mix"} < makers(fl, fl.__all__) <= SOURCES.keys()
    assert {"map", "split"} < makers(fl.Dataset, vars(fl.Dataset)) <= {*STAGES, *ENDS, "save"}
