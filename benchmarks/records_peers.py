"""The work of records.py in other loaders, and that of transport.py. Prints one JSON line.

Those that cannot shuffle all records shuffle the files, and then a buffer of 10,000.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import inputs
from harness import CORES, inputs_folder, steady_rate

BATCH, BUFFER, WINDOW = 256, 10_000, 200


def shifted(sample: dict) -> dict:
    """The cheap function."""
    return {"tokens": sample["tokens"], "label": sample["label"] + 1}


def files_of(folder: Path, write: Callable[[Path], None]) -> list[str]:
    return sorted(map(str, inputs.made(folder / write.__name__, write).iterdir()))


def tf_batches(files: list[str], reader: type, parse: Callable | None = None) -> Iterator[int]:
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False  # For small records it costs more than it gains.
    data = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
    data = data.interleave(reader, len(files)).shuffle(BUFFER).batch(BATCH)
    data = data.map(parse, CORES) if parse else data
    return (BATCH for _ in data.with_options(options).prefetch(8))


def tfrecord(folder: Path) -> Iterator[int]:
    import tensorflow as tf

    shapes = {"tokens": [128], "label": []}
    features = {name: tf.io.FixedLenFeature(shape, tf.int64) for name, shape in shapes.items()}
    files, reader = files_of(folder, inputs.examples), tf.data.TFRecordDataset
    return tf_batches(files, reader, lambda batch: tf.io.parse_example(batch, features))


def lines(folder: Path) -> Iterator[int]:
    import tensorflow as tf

    return tf_batches(files_of(folder, inputs.lines), tf.data.TextLineDataset)


def mapped(folder: Path) -> Iterator[int]:
    """DataLoader, with the reader of the package `tfrecord`, which checks no checksums."""
    from tfrecord import iterator_utils, reader
    from torch.utils import data

    files = files_of(folder, inputs.examples)

    class Examples(data.IterableDataset):
        def __iter__(self):
            own = itertools.cycle(files[data.get_worker_info().id % len(files) :: CORES])
            kinds = {"tokens": "int", "label": "int"}
            read = (each for file in own for each in reader.tfrecord_loader(file, None, kinds))
            return map(shifted, iterator_utils.shuffle_iterator(read, BUFFER))

    return (len(batch["label"]) for batch in data.DataLoader(Examples(), BATCH, num_workers=CORES))


def tar(folder: Path) -> Iterator[int]:
    import webdataset
    from torch.utils.data import DataLoader

    shards = files_of(folder, inputs.members)
    data = webdataset.WebDataset(shards, resampled=True, shardshuffle=False)
    data = data.shuffle(BUFFER, initial=BUFFER).to_tuple("bin").batched(BATCH)
    return (len(batch[0]) for batch in DataLoader(data, None, num_workers=CORES, collate_fn=tuple))


def windows(folder: Path) -> Iterator[int]:
    """The files are alike in size, so each is as likely."""
    from torch.utils import data

    files = files_of(folder, inputs.texts)
    starts = Path(files[0]).stat().st_size - WINDOW

    class Windows(data.IterableDataset):
        def __iter__(self):
            rng = np.random.default_rng(data.get_worker_info().id)
            while True:
                for number, start in rng.integers((len(files), starts), size=(BATCH, 2)).tolist():
                    with open(files[number], "rb", buffering=0) as file:
                        file.seek(start)
                        yield np.frombuffer(file.read(WINDOW), np.uint8).astype(np.int64)

    return map(len, data.DataLoader(Windows(), BATCH, num_workers=CORES))


def ready_batch() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(64, 224, 224, 3), dtype=np.uint8)
    return images, rng.integers(1000, size=64, dtype=np.int32)


def gigabytes(images: np.ndarray, labels: np.ndarray) -> float:
    images.reshape(-1)[::4096].sum()  # Shared pages are really there.
    return (images.nbytes + labels.nbytes) / 1e9


def tcp(folder: Path, pace: float = 0) -> Iterator[float]:
    """A bare socket, which receives every batch into the same memory, or `pace` in a second."""
    batch = ready_batch()

    def send(address):
        with socket.socket() as link, contextlib.suppress(ConnectionError):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # BBR would pace.
            link.connect(address)
            while True:
                for array in batch:
                    link.sendall(array)
                if pace:
                    time.sleep(-time.monotonic() % (1 / pace))

    with socket.create_server(("127.0.0.1", 0)) as server:
        forked = multiprocessing.get_context("fork")
        forked.Process(target=send, args=[server.getsockname()], daemon=True).start()
        link, _ = server.accept()
    with link:
        if pace:  # Few wake-ups cost the least.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2**20)
        while all(link.recv_into(array, array.nbytes, socket.MSG_WAITALL) for array in batch):
            yield gigabytes(*batch)


def local(folder: Path) -> Iterator[float]:
    from torch.utils import data

    class Ready(data.IterableDataset):
        def __iter__(self):
            return itertools.repeat(ready_batch())  # A tensor would be copied only the first time.

    batches = data.DataLoader(Ready(), None, num_workers=1)
    return (gigabytes(images.numpy(), labels.numpy()) for images, labels in batches)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (tfrecord, lines, mapped, tar, windows, tcp, local)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--pace", type=float, help="for tcp: batches a second; gives the CPU's use")
    given = parser.parse_args()
    with inputs_folder() as folder:
        if given.pace:
            next(amounts := tcp(folder, given.pace))
            start, cpu_start = time.perf_counter(), time.process_time()
            result = {"rate": round(steady_rate(amounts, given.seconds), 3)}
            result["core_share"] = (time.process_time() - cpu_start) / (time.perf_counter() - start)
        else:
            result = {"rate": round(steady_rate(cases[given.case](folder), given.seconds), 2)}
    print(json.dumps(result))
