"""One loader on one of three vision recipes, on every core. Prints one JSON line.

    deit       bicubic crop to 224, flip, timm's RandAugment, normalising, erasing, mixup
    dino       two views of 224 and eight of 96, each with jitter, grey, blur and normalising
    detection  COCO's layout: short side 800, flip, normalising, boxes, a mask for each object

Images end as float32, channels first. The loaders other than Feedline are in vision_peers.py.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import vision_peers
from vision_peers import BATCH, DINO_VIEWS, FILL, MEAN, POLICY, STD

OBJECTS = 7  # In an image, as in COCO on average.


def write_annotations(folder: Path) -> None:
    """Invented objects on the photographs of a folder, as `coco.json` in it."""
    from PIL import Image

    rng, images, objects = random.Random(0), [], []
    for number, path in enumerate(sorted(folder.rglob("*.jpg"))):
        with Image.open(path) as image:
            width, height = image.size
        name = str(path.relative_to(folder))
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for _ in range(OBJECTS):
            w, h = rng.uniform(0.05, 0.5) * width, rng.uniform(0.05, 0.5) * height
            x, y = rng.uniform(0, width - w), rng.uniform(0, height - h)
            turns = [math.tau * n / 24 for n in range(24)]
            points = [(x + w * (1 + math.cos(t)) / 2, y + h * (1 + math.sin(t)) / 2) for t in turns]
            outline = [round(each, 2) for point in points for each in point]
            shape = {"bbox": [x, y, w, h], "area": w * h, "segmentation": [outline], "iscrowd": 0}
            objects.append({"id": len(objects), "image_id": number, "category_id": 1, **shape})
    coco = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "oval"}]}
    (folder / "coco.json").write_text(json.dumps(coco))


def feedline(recipe: str, folder: Path) -> Iterator[object]:
    import feedline as fl

    with fl.Loader(pipeline(recipe, folder)) as loader:
        yield from loader


def pipeline(recipe: str, folder: Path) -> object:
    import feedline as fl
    from feedline import image

    last = image.Normalize(MEAN, STD), image.ChannelsFirst()
    if recipe == "detection":
        fields = ["image", "boxes", "labels", "masks"]
        data = fl.coco(folder / "coco.json", folder, fields=fields, masks=True).shuffle()
        ops = image.Resize(800, max_size=1333), image.RandomFlip(), *last
        data = data.decode_image("image", *ops, boxes="boxes", masks="masks")
        return data.repeat().batch(BATCH[recipe], collate=list)
    data = fl.image_folder(folder).shuffle().repeat()
    if recipe == "deit":
        data = data.decode_image(
            "image",
            image.RandomResizedCrop(224, interpolation="bicubic"),
            image.RandomFlip(),
            image.RandAugment(POLICY, interpolation="bicubic", fill=FILL),
            *last,
            image.RandomErasing(0.25, value="random"),
        )
        return data.batch(BATCH[recipe]).map(image.mixup(1000, smoothing=0.1))
    views = [
        [
            image.RandomResizedCrop(size, scale, interpolation="bicubic"),
            image.RandomFlip(),
            image.RandomApply([image.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            image.RandomGrayscale(0.2),
            image.RandomApply([image.GaussianBlur(9)], blur),
            image.RandomSolarize(128, solarize),
            *last,
        ]
        for size, scale, blur, solarize in DINO_VIEWS
    ]
    data = data.decode_image("image", views={"global": views[:2], "local": views[2:]})
    return data.batch(BATCH[recipe])


def cpu_seconds(pid: int) -> float:
    """Of a process and its descendants."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            seconds += sum(cpu_seconds(int(child)) for child in listing.read_text().split())
    return seconds


def measure(batches: Iterator[object], size: int, warm_up: int, seconds: float) -> dict[str, float]:
    """Workers finish their batches in step, so a whole number of rounds is timed."""

    def one_round() -> int:
        return size * sum(1 for _ in itertools.islice(batches, vision_peers.CORES))

    count, start = one_round(), time.perf_counter()
    while count < warm_up or time.perf_counter() - start < 1:  # Any loader's memory grows at first.
        count += one_round()
    count, start, cpu_start = 0, time.perf_counter(), cpu_seconds(os.getpid())
    while (elapsed := time.perf_counter() - start) < seconds:
        count += one_round()
    cpu = cpu_seconds(os.getpid()) - cpu_start
    return {"rate": round(count / elapsed, 1), "cpu_ms": round(1000 * cpu / count, 2)}


if __name__ == "__main__":
    loaders = {"feedline": feedline, **vision_peers.LOADERS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("loader", choices=loaders)
    parser.add_argument("recipe", choices=BATCH)
    parser.add_argument("folder", type=Path, help="with a folder for each class, and coco.json")
    parser.add_argument("--seconds", type=float, default=3)
    given = parser.parse_args()
    # Feedline's first epoch makes its seek tables, so that later epochs are what is timed.
    files = len(list(given.folder.rglob("*.jpg")))
    warm_up = files if given.loader == "feedline" and given.recipe != "detection" else 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_CACHE"] = scratch
        batches, size = loaders[given.loader](given.recipe, given.folder), BATCH[given.recipe]
        with contextlib.closing(batches):
            result = measure(batches, size, max(warm_up, 4 * size), given.seconds)
    print(json.dumps(result))
