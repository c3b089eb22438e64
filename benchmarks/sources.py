"""Each table and packed format under a full shuffle, against its own library, in one process.

Both sides give the same batches of NumPy arrays and lists. "Epoch" is a pass after the first.
"Start and epoch" also opens the files, which Feedline does with its index in the cache, and
"first ever" does so with an empty cache. Times are CPU time, of all threads.

    python benchmarks/sources.py [--only csv arrow ...] [--scale 0.1]
"""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

import feedline as fl
from environments import ENVIRONMENTS
from feedline.storage import recent
from harness import alternating, chosen_parts, print_table, ratio, scratch_folder

BATCH = 128
# Without their dependencies, since streaming asks for three clouds' clients and an older NumPy.
PEERS = (
    "mosaicml-streaming array-record etils absl-py Brotli python-snappy cramjam zstd catalogue "
    "paramiko importlib_resources zipp"
)
draw = np.random.default_rng(0)
WORDS = ["".join(draw.choice(list("abcdefghijklmnop"), 2 + n % 8)) for n in range(5000)]


def install_peers():
    sys.path.append(str(folder := ENVIRONMENTS / "sources"))
    if not importlib.util.find_spec("streaming"):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, *PEERS.split()], check=True)
        importlib.invalidate_caches()


def table(count, words):
    picks = draw.integers(len(WORDS), size=(count, words)).tolist()
    return {
        "id": list(range(count)),
        "text": [" ".join([WORDS[n] for n in row]) for row in picks],
        "score": draw.random(count).round(4).tolist(),
        "label": draw.integers(10, size=count).tolist(),
    }


def with_pandas(read):
    def opened():
        frame = read()

        def batch(rows):
            part = frame.take(rows)
            return {n: part[n].tolist() if n == "text" else part[n].to_numpy() for n in part}

        return batch

    return opened


def csv(folder, scale):
    import pandas as pd

    pd.DataFrame(table(count := int(100_000 * scale), 20)).to_csv(
        path := folder / "a.csv", index=False
    )
    ours = fl.csv(path).shuffle().batch(BATCH)
    # By default pandas leaves a long column of text in pieces, and takes rows several times slower.
    theirs = with_pandas(lambda: pd.read_csv(path, low_memory=False))
    yield "CSV, 4 columns", "pandas", count, ours, theirs


def json_array(folder, scale):
    import pandas as pd

    frame = pd.DataFrame(table(count := int(100_000 * scale), 20))
    frame.to_json(path := folder / "a.json", orient="records")
    ours = fl.jsonl(path).shuffle().batch(BATCH)
    yield "JSON array", "pandas", count, ours, with_pandas(lambda: pd.read_json(path))


def arrow(folder, scale):
    import datasets

    datasets.disable_progress_bars()
    columns = table(count := int(40_000 * scale), 150)
    columns["tokens"] = draw.integers(50_000, size=(count, 256), dtype=np.int32)
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "saved", num_shards=4)

    def opened():
        return datasets.load_from_disk(folder / "saved").with_format("numpy").__getitem__

    yield (
        "Arrow, 2 kB",
        "datasets",
        count,
        fl.arrow(folder / "saved").shuffle().batch(BATCH),
        opened,
    )


def mds(folder, scale):
    install_peers()
    from streaming import LocalDataset, MDSWriter

    for title, count, size in [("1 kB", 40_000, 1000), ("100 kB", 3000, 100_000)]:
        path, count = str(folder / f"mds{size}"), int(count * scale)
        with MDSWriter(out=path, columns={"data": "bytes", "label": "int", "name": "str"}) as out:
            for n in range(count):
                out.write({"data": draw.bytes(size), "label": n, "name": f"sample {n}"})

        def opened(path=path):
            data = LocalDataset(path)  # It spares StreamingDataset's locks and shared memory.

            def batch(rows):
                samples = [data.get_item(row) for row in rows]
                columns = {name: [each[name] for each in samples] for name in samples[0]}
                return {**columns, "label": np.array(columns["label"])}

            return batch

        yield f"MDS, {title}", "streaming", count, fl.mds(path).shuffle().batch(BATCH), opened


def array_record(folder, scale):
    install_peers()
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from array_record.python.array_record_module import ArrayRecordWriter

    texts = [text.encode() for text in table(int(20_000 * scale), 150)["text"]]
    photos = [draw.bytes(100_000) for _ in range(int(2000 * scale))]
    for title, records, options in [
        ("1 kB, zstd", texts, "group_size:1"),
        ("1 kB, plain", texts, "group_size:1,uncompressed"),
        ("100 kB, zstd", photos, "group_size:1"),
    ]:
        writer = ArrayRecordWriter(path := f"{folder}/{title}.array_record", options)
        for record in records:
            writer.write(record)
        writer.close()

        def opened(path=path):
            options = {"index_storage_option": "in_memory"}
            return ArrayRecordDataSource(path, reader_options=options).__getitems__

        ours = fl.array_record(path).shuffle().batch(BATCH)
        yield f"ArrayRecord, {title}", "array-record", len(records), ours, opened


def coco(folder, scale):
    from pycocotools.coco import COCO

    (root := folder / "images").mkdir()
    images, annotations, turn = [], [], np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for n in range(count := int(3000 * scale)):
        (root / f"{n}.jpg").write_bytes(draw.bytes(160_000))  # As in COCO, and so are the objects.
        images.append({"id": n, "file_name": f"{n}.jpg", "height": 480, "width": 640})
        for x, y, r in draw.uniform([100, 100, 10], [540, 380, 100], (7, 3)).round(2).tolist():
            outline = np.stack([x + r * np.cos(turn), y + r * np.sin(turn)], 1).round(2)
            shape = {
                "bbox": [x - r, y - r, 2 * r, 2 * r],
                "segmentation": [outline.ravel().tolist()],
            }
            rest = {"category_id": 1, "area": 3 * r * r, "iscrowd": 0}
            annotations.append({"id": len(annotations), "image_id": n, **shape, **rest})
    for masks, count in [(False, len(images)), (True, len(images) // 10)]:
        whole = {"images": images[:count], "annotations": annotations[: 7 * count]}
        (path := folder / f"{masks}.json").write_text(
            json.dumps({**whole, "categories": [{"id": 1}]})
        )

        def opened(path=path, masks=masks):
            with contextlib.redirect_stdout(io.StringIO()):
                index = COCO(path)

            def sample(row):
                found = index.imgToAnns[row]
                boxes = np.array([each["bbox"] for each in found], np.float32)
                boxes[:, 2:] += boxes[:, :2]
                with open(f"{root}/{index.imgs[row]['file_name']}", "rb") as file:
                    values = [file.read(), boxes, np.array([each["category_id"] for each in found])]
                return [*values, masks and np.array([index.annToMask(each) for each in found])]

            def batch(rows):
                images, *ragged, _ = zip(*(samples := list(map(sample, rows))), strict=True)
                return samples if masks else [list(images), *map(padded, ragged)]

            return batch

        ours = fl.coco(path, root, fields=["image", "boxes", "labels"], masks=masks).shuffle()
        how = {"collate": list} if masks else {"pad": {"boxes": 0, "labels": 0}}
        title = "COCO, with masks" if masks else "COCO, boxes"
        yield title, "pycocotools", count, ours.batch(16, **how), opened


def padded(arrays):
    batch = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch


def timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def compare(folder, rounds, title, peer, count, data, opened):
    size = 16 if peer == "pycocotools" else BATCH

    def our_epoch(loader):
        for _ in loader:
            pass

    def their_epoch(batch):
        order = draw.permutation(count).tolist()
        # As in our loop and in any trainer's, a batch is held while the next one is made.
        for _ in (batch(order[start : start + size]) for start in range(0, count, size)):
            pass

    def our_start():
        recent.indexes.clear()
        with fl.Loader(data, workers=0) as loader:
            our_epoch(loader)

    def first_ever():
        os.environ["FEEDLINE_CACHE"] = f"{folder}/{os.urandom(8).hex()}"
        return timed(our_start)

    def their_start():
        return timed(lambda: their_epoch(opened()))

    our_start(), their_start()  # Imports.
    first, again, theirs = alternating(rounds, first_ever, lambda: timed(our_start), their_start)
    with fl.Loader(data, workers=0) as loader:
        our_epoch(loader), their_epoch(batch := opened())
        runs = (lambda: timed(lambda: our_epoch(loader)), lambda: timed(lambda: their_epoch(batch)))
        later, their_later = alternating(rounds, *runs)
    rates = [f"{count / statistics.median(each):,.0f}" for each in (later, their_later)]
    return (
        title,
        peer,
        *rates,
        ratio(their_later, later),
        ratio(theirs, again),
        ratio(theirs, first),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the data's size")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = chosen_parts(parser, [csv, json_array, arrow, mds, array_record, coco])
    with scratch_folder() as folder:
        cases = (case for part in arguments.parts for case in part(folder, arguments.scale))
        rows = [compare(folder, arguments.rounds, *case) for case in cases]
    titles = ["", "Peer", "Samples/s", "Peer's", "Epoch", "Start and epoch", "First ever"]
    print_table(titles, rows)


if __name__ == "__main__":
    main()
