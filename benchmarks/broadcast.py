"""`feedline serve` beside tensorcom: resending one batch (-B), and serving real shards.

Every server is a process of its own that pushes batches of 32 over loopback TCP to the same
receiver, real tensorcom in this process. Only what arrives is counted, after a warm-up, and zpush
drops nothing. Each round runs both servers, in alternating order; ratios are taken within a round.

serve-imagenet-shards no longer starts, so its loops are written out here. For -B it calls
`Connection.send` on one batch of 224 x 224 images. Its queue holds 1,000 batches, or 4.8 GB, and is
cut to 20, which spares it the page faults. For shards it is WebDataset in torch's DataLoader, with
a worker for each core as Feedline has. "photographs" are the JPEGs as they are, with a random
resized crop and a flip. "stored at 224" are the same, cropped beforehand and only decoded, which is
what the original served.
"""

import argparse
import functools
import io
import os
import signal
import socket
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import tensorcom
from PIL import Image, ImageOps

from harness import alternating, print_table, ratio, scratch_folder
from inputs import photographs

BATCH, SIDE, SHARDS, SAMPLES = 32, 224, 4, 2048
CORES = len(os.sched_getaffinity(0))


def write_shards(folder: Path, images: list[bytes]) -> str:
    folder.mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(shard, SAMPLES, SHARDS):
                for kind, data in ("jpg", images[number % len(images)]), ("cls", b"%d" % number):
                    member = tarfile.TarInfo(f"{number}.{kind}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return f"{folder}/{{0..{SHARDS - 1}}}.tar"


def cropped(image: bytes) -> bytes:
    file = io.BytesIO()
    square = ImageOps.fit(Image.open(io.BytesIO(image)).convert("RGB"), (SIDE, SIDE))
    square.save(file, "JPEG", quality=90)
    return file.getvalue()


def serve_with_tensorcom(url: str, shards: str, option: str) -> None:
    connection = tensorcom.Connection()
    connection.context.sndhwm = 20
    connection.connect(url)
    if option == "-B":
        images = np.random.default_rng(0).integers(0, 256, (BATCH, SIDE, SIDE, 3), np.uint8)
        while True:
            connection.send([images, np.zeros(BATCH, np.int32)])

    import torch
    import webdataset

    steps = [np.array]
    if option == "--augment":
        from torchvision import transforms

        steps[:0] = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    data = webdataset.WebDataset(shards, shardshuffle=False, empty_check=False)
    data = data.decode("pil").to_tuple("jpg", "cls")
    for step in steps:
        data = data.map_tuple(step, None)
    for images, labels in torch.utils.data.DataLoader(data.repeat(), BATCH, num_workers=CORES):
        connection.send([images.numpy(), labels.numpy().astype(np.int32)])


def images_per_second(server: str, shards: str, option: str, seconds: float) -> float:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        place = f"://127.0.0.1:{holder.getsockname()[1]}"
    receiver = tensorcom.Connection()
    receiver.context.rcvhwm, receiver.context.rcvtimeo = 20, 120_000
    receiver.connect(f"zpull{place}")
    if server == "feedline":
        arguments = ["-m", "feedline", "serve", f"zpush{place}", "-u", shards, *option.split()]
    else:
        arguments = [__file__, "--as-tensorcom", f"zpush{place} {option}", shards]
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, process_group=0) as process:
        try:
            receiver.recv()
            for duration in (0.5, seconds):  # The first is the warm-up.
                count, start = 0, time.perf_counter()
                while (elapsed := time.perf_counter() - start) < duration:
                    count += len(receiver.recv()[1])
            return count / elapsed
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            receiver.context.destroy(linger=0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=photographs, default="")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--as-tensorcom", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_tensorcom:
        url, _, option = arguments.as_tensorcom[0].partition(" ")
        serve_with_tensorcom(url, arguments.as_tensorcom[1], option)
    paths = sorted(p for p in arguments.images.glob("*/*") if p.suffix.lower() in (".jpeg", ".jpg"))
    if not paths:
        parser.error(f"{arguments.images} holds no class folders of JPEGs. Pass --images.")

    images, rows = [path.read_bytes() for path in paths[:SAMPLES]], []
    with scratch_folder() as folder:
        whole = write_shards(folder / "whole", images)
        small = write_shards(folder / "small", [cropped(image) for image in images])
        for name, shards, option, target in [
            ("One batch, resent", small, "-B", "1"),
            ("Shards: photographs", whole, "--augment", "2"),
            ("Shards: stored at 224", small, "", "2"),
        ]:
            runs = [
                functools.partial(images_per_second, server, shards, option, arguments.seconds)
                for server in ("feedline", "tensorcom")
            ]
            ours, theirs = alternating(arguments.rounds, *runs)
            medians = [f"{statistics.median(rates):,.0f}" for rates in (ours, theirs)]
            rows.append([name, *medians, ratio(ours, theirs), target])
    print(f"Images a second: medians of {arguments.rounds} rounds on {CORES} cores")
    print_table(["Case", "Feedline", "tensorcom", "Ratio (range)", "Target"], rows)


if __name__ == "__main__":
    main()
