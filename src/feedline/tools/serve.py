"""Broadcasts batches of images and labels from tar shards, as serve-imagenet-shards does."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline import image
from feedline.broadcast import messages
from feedline.broadcast.addresses import Address, parse
from feedline.broadcast.outlets import Outlets
from feedline.broadcast.sender import QUEUE_BYTES
from feedline.core.buffers import Array
from feedline.core.errors import FeedlineError, UsageError
from feedline.dataset.dataset import Dataset
from feedline.formats.webdataset import Shards
from feedline.image.ops import Op
from feedline.loader.loader import Loader
from feedline.pipeline.source import Streaming
from feedline.sources.webdataset import webdataset
from feedline.storage.listing.listing import FileNames
from feedline.storage.names import is_remote
from feedline.tools.rates import Meter, until_stopped
from feedline.tools.recognise import as_typed
from feedline.tools.terminal import say

Message = tuple[list[Array], messages.Frames]

_FIELDS = {"image": "png;jpg;jpeg;ppm", "label": "cls"}
_AUGMENTED_SIZE = 224
_QUIET_SECONDS = 2.0
_COMPRESSED = re.compile(r"\.t?(gz|bz2?|xz|zstd?)$")
# A stream holds blocks of decoded images for each open file, so they must be small.
_STREAMING = Streaming(block_size=16)
# The loader's advice is for a program, and here there is only a command line.
_NEEDS = (
    "serve needs an image and a .cls file for each sample, next to each other, and --size or "
    "--augment if the images differ in size."
)


def shard_batches(
    url: str, batch_size: int, shuffle: bool, augment: bool, size: int | None
) -> Dataset:
    ops: list[Op] = []
    if augment:
        ops = [image.RandomResizedCrop(size or _AUGMENTED_SIZE), image.RandomFlip()]
    elif size:
        ops = [image.Resize(size), image.CenterCrop(size)]
    url = as_typed(url)
    data = webdataset(url, _FIELDS, stream=_STREAMING if _is_costly_to_scan(url) else False)
    return (data.shuffle() if shuffle else data).decode_image("image", *ops).batch(batch_size)


def _is_costly_to_scan(url: str) -> bool:
    """Whether a scan would fetch or unpack the shards before the first batch."""
    files = FileNames.of(url)
    if files.has_pipe or any(map(is_remote, files.names)):
        return True
    return any(map(_COMPRESSED.search, files.resolve(Shards.suffixes)))


def run_serve(
    urls: Sequence[str],
    data: Dataset,
    *,
    report: int,
    benchmark: bool,
    parallel: int,
    workers: int | None,
    seed: int,
    epochs: int | None,
) -> None:
    if benchmark and epochs:
        raise UsageError("--benchmark resends one batch, so it has no epochs. Leave out --epochs.")
    addresses = parse(urls, "sender")
    # Parallel servers share one loader, so no sample is made twice. Each has its own connection.
    copies = [a for a in addresses for _ in range(1 if a.scheme.binds else max(1, parallel))]
    workers = parallel * (workers or 1) if parallel else workers
    # With the ranks given, a RANK left in the environment cannot hide part of the data.
    loader = Loader(data, seed=seed, workers=workers, rank=0, world_size=1)
    meter = Meter(report)
    with until_stopped(is_endless=epochs is None):
        outlets = Outlets(copies, QUEUE_BYTES, patient=True)
        try:
            for address in addresses:
                say(f"Serving at {address.url}, for receivers at {address.partner}")
            with loader, meter:
                source = _resent(loader) if benchmark else _messages(loader, epochs)
                _send_all(source, outlets, addresses, meter)
            outlets.close(linger=None)
        finally:
            outlets.close(linger=0)
            if meter.batches:
                say(f"Sent {meter.summary()}")


def _send_all(
    source: Iterator[Message], outlets: Outlets, addresses: Sequence[Address], meter: Meter
) -> None:
    for arrays, frames in source:
        if not outlets.send(frames, _QUIET_SECONDS):
            meter.show(f"Waiting for a receiver at {', '.join(a.partner for a in addresses)}")
            outlets.send(frames, None)
        meter.add(arrays)


def _resent(loader: Loader) -> Iterator[Message]:
    with loader:  # Its workers are not needed again.
        return itertools.repeat(next(_messages(loader, 1)))


def _messages(loader: Loader, epochs: int | None) -> Iterator[Message]:
    for _ in itertools.count() if epochs is None else range(epochs):
        arrays = None
        for batch in _batches(loader):
            arrays = [batch["image"], _labels(batch["label"])]
            yield arrays, messages.encode(arrays, None, multipart=True)
        if arrays is None:
            raise FeedlineError("The shards hold no samples. Check --url with `feedline inspect`.")


def _batches(loader: Loader) -> Iterator[Any]:
    try:
        yield from loader
    except FeedlineError as error:
        error.args = (f"{error}\n{_NEEDS}",)
        raise


def _labels(labels: Any) -> Array:
    if isinstance(labels, np.ndarray) and (labels == (narrow := labels.astype(np.int32))).all():
        return narrow
    raise FeedlineError(
        f"The labels {list(labels)!s:.80} do not fit int32. Each .cls file must hold a class's "
        "number."
    )
