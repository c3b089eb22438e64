"""`fl.DataLoader` against torch's, with nothing changed but the import.

    image_folder   torchvision's ImageFolder with the ImageNet training recipe, in batches of 64
    large_tensors  samples of (3, 224, 224) float32 that are ready in memory, in batches of 64
    small_tensors  a TensorDataset with 32 numbers to a sample, in batches of 64

Both have a persistent worker for each core, and have run one loop before they are timed. A run is
one epoch. Beside the rate is its like by CPU time: samples for each second that the trainer and
its workers computed. That varies less on a busy machine.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch.utils import data
from torchvision import datasets, transforms

import feedline as fl
from harness import alternating, chosen_parts, print_table, ratio, scratch_folder
from inputs import photographs

BATCH, PAGE = 64, 4096


class Repeated(data.Dataset):
    def __init__(self, dataset: data.Dataset, length: int) -> None:
        self.dataset, self.length = dataset, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> object:
        return self.dataset[index % len(self.dataset)]


def image_folder(images: Path) -> tuple[data.Dataset, int, str]:
    recipe = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return datasets.ImageFolder(images, transforms.Compose(recipe)), 40, "1.2"


def large_tensors(images: Path) -> tuple[data.Dataset, int, str]:
    return data.TensorDataset(torch.rand(512, 3, 224, 224), torch.arange(512)), 100, "3"


def small_tensors(images: Path) -> tuple[data.Dataset, int, str]:
    return data.TensorDataset(torch.rand(10**5, 32), torch.arange(10**5)), 1500, "none"


def cpu_seconds() -> float:
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def runner(kind: type, dataset: data.Dataset, by_cpu: list[float]) -> Callable[[], float]:
    cores = len(os.sched_getaffinity(0))
    loader = kind(dataset, BATCH, shuffle=True, num_workers=cores, persistent_workers=True)

    def run() -> float:
        cpu, start = cpu_seconds(), time.perf_counter()
        for samples, _ in loader:
            samples.numpy().ravel()[:: PAGE // 4].sum()  # A trainer reads every page.
        seconds = time.perf_counter() - start
        by_cpu.append(len(dataset) / (cpu_seconds() - cpu))
        return len(dataset) / seconds

    run()
    by_cpu.clear()
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "images", nargs="?", type=photographs, default="", help="a folder of classes"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="of each run's length")
    arguments = chosen_parts(parser, [image_folder, large_tensors, small_tensors])
    rows = []
    with scratch_folder():
        for part in arguments.parts:
            dataset, batches, target = part(arguments.images)
            dataset = Repeated(dataset, BATCH * round(batches * arguments.scale))
            by_cpu: tuple[list[float], list[float]] = [], []
            # Torch's first, so that its workers are not forked beside Feedline's threads.
            runs = map(runner, (data.DataLoader, fl.DataLoader), [dataset] * 2, by_cpu)
            theirs, ours = alternating(arguments.rounds, *runs)
            rates = (f"{statistics.median(each):,.0f}" for each in (ours, theirs))
            rows.append((part.__name__, *rates, ratio(ours, theirs), target, ratio(*by_cpu[::-1])))
    print_table(["Samples a second", "Feedline", "torch", "Ratio", "Target", "By CPU time"], rows)


if __name__ == "__main__":
    main()
