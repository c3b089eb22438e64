"""The training recipe, run in each of Feedline's ways, with the bytes compared."""

import contextlib
import json
import os
import signal
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from feedline.core.errors import FeedlineError
from feedline.core.machine import rank_cores
from feedline.core.progress import with_progress
from feedline.core.text import counted
from feedline.dataset.dataset import Dataset
from feedline.formats.webdataset import Shards
from feedline.image import RandomFlip, RandomResizedCrop
from feedline.loader.loader import Loader
from feedline.service.service import Service
from feedline.sources.image_folder import image_folder
from feedline.sources.webdataset import webdataset
from feedline.storage import disk
from feedline.storage.listing.listing import walk
from feedline.storage.names import shown
from feedline.tools.photographs import write_shards
from feedline.tools.recognise import as_typed
from feedline.tools.terminal import say

_BATCH, _STEPS = 64, 60
_SHARDS, _PER_SHARD = 4, 128
_FIELDS = {"image": "jpg;jpeg;png;webp"}


def run_demo(data: str | None) -> None:
    with contextlib.ExitStack() as cleanup:
        origin = f"generated, in {_SHARDS} tar shards" if data is None else f"from {shown(data)}"
        images = _open(_generate(cleanup) if data is None else as_typed(data))
        say(f"{len(images):,} photographs, {origin}", bold=True)
        say(f"Shuffle, decode, random crop to 224, flip: {_STEPS} batches of {_BATCH}", "")
        ops = (RandomResizedCrop(224), RandomFlip())
        _compare_runs(images.shuffle().repeat().decode_image("image", *ops).batch(_BATCH))


def _generate(cleanup: contextlib.ExitStack) -> str:
    with disk.explained("in the temporary folder, which TMPDIR names", "write"):
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="feedline-demo-"))
        photographs = write_shards(Path(folder), _SHARDS, _PER_SHARD)
        for _ in with_progress(photographs, _SHARDS * _PER_SHARD, "Generating photographs"):
            pass
    return folder


def _open(data: str) -> Dataset:
    if os.path.isdir(data) and not any(walk(data, Shards.suffixes)):
        return image_folder(data)
    return webdataset(data, fields=_FIELDS)


def _compare_runs(data: Dataset) -> None:
    cores, half = min(rank_cores(), 8), _STEPS // 2
    with Loader(data, workers=0) as loader:
        expected = _run("In this process", loader, _STEPS)
    with Loader(data, workers=cores) as loader:
        _run(counted(cores, "local worker"), loader, _STEPS, expected)
    with Service(workers=cores) as service:

        def kill_a_worker(step: int) -> None:
            if step == half:
                os.kill(min(service._worker.process_ids), signal.SIGKILL)

        with Loader(data, service=service.address) as loader:
            _run("A service, over TCP", loader, _STEPS, expected)
        say("Now the demo kills one of the service's workers, which the log will report.")
        with Loader(data, service=service.address) as loader:
            _run("The same, with a worker killed", loader, _STEPS, expected, kill_a_worker)
    with Loader(data, workers=cores) as loader:
        for _ in zip(range(half), loader, strict=False):
            pass
        checkpoint = json.dumps(loader.state_dict())
    with Loader(data, workers=cores) as loader:
        loader.load_state_dict(json.loads(checkpoint))
        _run(f"Resumed from a {len(checkpoint)}-byte state", loader, half, expected[half:])
    say("", "Every run gave the same bytes.", bold=True)


def _run(
    title: str,
    loader: Loader,
    steps: int,
    expected: list[int] | None = None,
    after_step: Callable[[int], None] = lambda step: None,
) -> list[int]:
    checksums, times = [], []
    for step, batch in zip(with_progress(range(steps), steps, title), loader, strict=False):
        checksums.append(zlib.crc32(batch["image"]))
        times.append(time.perf_counter())
        after_step(step)
    if expected is not None and checksums != expected:
        raise FeedlineError(f"{title}: the batches differ from the first run's. Please report it.")
    # The first batches include starting the workers, and then arrive all at once.
    warm = steps // 4
    rate = (steps - 1 - warm) * _BATCH / (times[-1] - times[warm])
    say(f"{title:<34}{rate:>7,.0f} images/s{'   same bytes' if expected else ''}")
    return checksums
