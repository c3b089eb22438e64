"""What Feedline itself costs: moving batches, running a torch dataset, and starting up.

Prints one JSON line. The jobs are those of the peers' scripts, through the public interface.

    tcp, local     a ready (64, 224, 224, 3) uint8 batch with int32 labels, from one worker
                   process, of a service on loopback or of the loader's own, to a trainer that
                   reads a byte of every page
    small-batches  batches of 256 numbers from arrays in memory, so nearly all is fixed cost
    torch-dataset  a torchvision dataset with the ImageNet training recipe, through `fl.source`
    torch-tensors  a dataset of small tensors likewise; `--peer` gives it to torch's DataLoader
    import         `import feedline` in a fresh interpreter
    first-batch    from making a loader to its first batch of the recipe, in a fresh interpreter
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import feedline as fl
from harness import Commands, scratch_folder

BATCH, SIDE, PAGE = 64, 224, 4096
STARTS = 7

_IMPORT = """
import time
start = time.perf_counter()
import feedline
print(time.perf_counter() - start)
"""

_FIRST_BATCH = """
import sys, time
import feedline as fl
ops = fl.image.RandomResizedCrop(224), fl.image.RandomFlip()
data = fl.image_folder(sys.argv[1]).shuffle().decode_image("image", *ops).batch(64)
start = time.perf_counter()
with fl.Loader(data) as loader:
    next(iter(loader))
    print(time.perf_counter() - start)
"""


class Ready:
    """A dataset whose every item is a whole batch."""

    def __init__(self) -> None:
        rng = np.random.default_rng(1)
        self.images = rng.integers(256, size=(BATCH, SIDE, SIDE, 3), dtype=np.uint8)
        self.labels = rng.integers(1000, size=BATCH, dtype=np.int32)

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.images, self.labels


def rate(step: Callable[[], float], seconds: float) -> float:
    """The sum of what `step` returns, for each second, after a second to warm up."""
    step()
    for limit in (1, seconds):
        total, start = 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < limit:
            total += step()
    return total / elapsed


def ready_gigabytes(seconds: float, **where: object) -> float:
    ready = Ready()
    expected = ready.images.ravel()[::PAGE].sum()

    def step() -> float:
        images, labels = next(batches)
        assert images.ravel()[::PAGE].sum() == expected
        return (images.nbytes + labels.nbytes) / 1e9

    with fl.Loader(fl.source(ready), **where) as loader:
        batches = iter(loader)
        return rate(step, seconds)


def tcp(arguments: argparse.Namespace) -> float:
    with Commands() as commands:
        commands.dispatcher()
        commands.worker(1)
        return ready_gigabytes(arguments.seconds, service=commands.address)


def local(arguments: argparse.Namespace) -> float:
    return ready_gigabytes(arguments.seconds, workers=1)


def small_batches(arguments: argparse.Namespace) -> float:
    with fl.Loader(fl.arrays({"x": np.arange(10**6)}).repeat().batch(256)) as loader:
        batches = iter(loader)
        return rate(lambda: bool(next(batches)), arguments.seconds)


def torch_samples(dataset: object, arguments: argparse.Namespace) -> float:
    import torch

    with contextlib.ExitStack() as stack:
        if arguments.peer:
            cores = len(os.sched_getaffinity(0))
            loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=cores)
        else:
            data = fl.source(dataset).shuffle().batch(BATCH)
            loader = stack.enter_context(fl.Loader(data, to="torch"))

        def epochs() -> Iterator[int]:
            while True:
                yield from (len(labels) for _, labels in loader)

        return rate(epochs().__next__, arguments.seconds)


def torch_dataset(arguments: argparse.Namespace) -> float:
    import torch
    from torchvision import io
    from torchvision.transforms import v2

    class Photographs(torch.utils.data.Dataset):
        def __init__(self, folder: Path) -> None:
            found = (path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
            self.paths = sorted(map(str, found))
            self.augment = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])

        def __len__(self) -> int:
            return 1000 * len(self.paths)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            image = io.decode_image(self.paths[index % len(self.paths)], mode="RGB")
            return self.augment(image), 0

    return torch_samples(Photographs(arguments.images), arguments)


def torch_tensors(arguments: argparse.Namespace) -> float:
    import torch

    features, labels = torch.randn(10**6, 32), torch.randint(10, (10**6,))
    return torch_samples(torch.utils.data.TensorDataset(features, labels), arguments)


def seconds_in_fresh_interpreters(program: str, *arguments: object) -> float:
    """The median. An uncounted first run leaves bytecode, as `pip install` does, and any index."""
    environment = {name: value for name, value in os.environ.items() if "BYTECODE" not in name}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    runs = [float(subprocess.check_output(command, env=environment)) for _ in range(STARTS + 1)]
    return statistics.median(runs[1:])


def importing(arguments: argparse.Namespace) -> float:
    return seconds_in_fresh_interpreters(_IMPORT)


def first_batch(arguments: argparse.Namespace) -> float:
    return seconds_in_fresh_interpreters(_FIRST_BATCH, arguments.images)


CASES = {
    "tcp": (tcp, "GB/s"),
    "local": (local, "GB/s"),
    "small-batches": (small_batches, "batches/s"),
    "torch-dataset": (torch_dataset, "images/s"),
    "torch-tensors": (torch_tensors, "samples/s"),
    "import": (importing, "s"),
    "first-batch": (first_batch, "s"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument(
        "--images", type=Path, help="a folder with a folder of JPEGs for each class"
    )
    parser.add_argument("--peer", action="store_true", help="torch's DataLoader, for torch-*")
    arguments = parser.parse_args()
    if arguments.case in ("torch-dataset", "first-batch") and not arguments.images:
        parser.error(f"{arguments.case} needs --images FOLDER")
    measure, unit = CASES[arguments.case]
    with scratch_folder():
        result = float(f"{measure(arguments):.4g}")
    print(json.dumps({"case": arguments.case, "rate": result, "unit": unit}))


if __name__ == "__main__":
    main()
