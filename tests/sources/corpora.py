"""Small sets of files whose samples count up from 0."""

import contextlib
import gzip
import json
import os
import random

import feedline as fl
from formats.wire import example, framed, ints
from support import run, write_tar


def text_files(folder, sizes, *, width=0, packed=False):
    """Lines of a number and `width` random letters, which do not compress well."""
    folder.mkdir(parents=True, exist_ok=True)
    paths, letters = [], random.Random(0)
    for number, span in enumerate(_spans(sizes)):
        text = "".join(f"{n} {letters.randbytes(width // 2).hex()}\n" for n in span).encode()
        paths.append(folder / f"{number:03}.txt{'.gz' * packed}")
        paths[-1].write_bytes(gzip.compress(text, 1) if packed else text)
    return paths


def tar_files(folder, sizes, *, width=0):
    folder.mkdir(parents=True, exist_ok=True)
    return [
        write_tar(
            folder / f"{number:03}.tar",
            [item for n in span for item in ((f"{n}.id", b"%d" % n), (f"{n}.bin", bytes(width)))],
        )
        for number, span in enumerate(_spans(sizes))
    ]


def write_tfrecord(path, numbers, index=None):
    records = [framed(example(id=ints(n))) for n in numbers]
    path.write_bytes(b"".join(records))
    if index:
        sizes = [len(record) for record in records]
        index.write_text("".join(f"{span.start} {len(span)}\n" for span in _spans(sizes)))
    return path


def tfds_folder(folder, said, sizes=(3, 4)):
    paths = [folder / f"my-set-train.tfrecord-{n:05}-of-00002" for n in range(2)]
    write_tfrecord(paths[0], range(sizes[0]))
    write_tfrecord(paths[1], range(sizes[0], sum(sizes)))
    splits = [{"name": "train", "shardLengths": [*map(str, said)]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "my-set", "splits": splits}))
    return paths


def wids(path, shards=(), **rest):
    items = [{"url": url, "nsamples": count, **dict(more)} for url, count, *more in shards]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"wids_version": 1, "shardlist": items, **rest}))
    return path


def read(data, **options):
    """The samples' numbers."""
    found = []
    for sample in run(data, **options):
        if "text" in sample:
            lines = sample["text"] if isinstance(sample["text"], list) else [sample["text"]]
            found += [int(line.split()[0]) for line in lines]
        else:
            found += sample["id"].tolist() if hasattr(sample["id"], "shape") else [sample["id"]]
    return found


def state_of(data):
    with fl.Loader(data.shuffle(), workers=0) as loader:
        next(iter(loader))
        return loader.state_dict()


def cache_bytes():
    total = 0
    for folder, _, names in os.walk(os.environ["FEEDLINE_CACHE"]):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(folder, name))
    return total


def _spans(sizes):
    start = 0
    for size in sizes:
        yield range(start, start := start + size)
