"""The recipe of recipe.py in other loaders, each set up as its documentation advises for speed.

Prints one JSON line. docs/performance.md says where a loader's work differs.
"""

import argparse
import itertools
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness import CORES, inputs_folder, steady_rate
from inputs import jpegs, made, write_tar, write_tfrecord

BATCH, SIDE = 64, 224


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """Left, top, width and height, drawn as by torchvision."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    return 0, 0, width, height


def epochs(loader: object) -> Iterator[object]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def torch(files: list[str], place: Path) -> Iterator[object]:
    from torch.utils.data import DataLoader
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])

    class Photographs:
        def __len__(self):
            return 100 * len(files)

        def __getitem__(self, number):
            return augment(decode_image(files[number % len(files)], mode="RGB")), 0

    yield from DataLoader(Photographs(), BATCH, shuffle=True, num_workers=CORES)


def tensorflow(files: list[str], place: Path) -> Iterator[object]:
    """As TensorFlow's own ResNet: only the crop is decoded."""
    import tensorflow as tf

    records = (Path(file).read_bytes() for file in files)
    made(place, lambda folder: write_tfrecord(folder / "all.tfrecord", records))

    def prepare(data):
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], size[:2]], 0), channels=3)
        resized = tf.cast(tf.image.resize(crop, (SIDE, SIDE)), tf.uint8)
        return tf.image.random_flip_left_right(resized)

    data = tf.data.TFRecordDataset(str(place / "all.tfrecord")).repeat().shuffle(200)
    data = data.map(prepare, tf.data.AUTOTUNE, deterministic=False)
    yield from data.batch(BATCH).prefetch(2)


def dali(files: list[str], place: Path) -> Iterator[object]:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def recipe():
        data, label = fn.readers.file(files=files, labels=[0] * len(files), random_shuffle=True)
        crop = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1])
        width = SIDE - 2.0 * SIDE * fn.random.coin_flip()  # A negative size flips at no cost.
        return fn.resize(crop, resize_x=width, resize_y=SIDE), label

    pipeline = recipe()
    while True:
        yield pipeline.run()


def turboloader(files: list[str], place: Path) -> Iterator[object]:
    """Its fused path, which reads one tar file and gives only float32."""
    import turboloader

    members = ((f"{number}.jpg", Path(file).read_bytes()) for number, file in enumerate(files))
    archive = str(made(place, lambda folder: write_tar(folder / "all.tar", members)) / "all.tar")
    options = {"image_size": SIDE, "output_format": "pytorch", "train_aug": True}
    loader = turboloader.DataLoader(archive, BATCH, CORES, shuffle=True, drop_last=True, **options)
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        yield from loader


def spdl(files: list[str], place: Path) -> Iterator[object]:
    """FFmpeg's filters crop and resize before the colours are converted."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def prepare(file):
        packets = spdl.io.demux_image(file)
        left, top, width, height = random_box(packets.codec.width, packets.codec.height)
        filters = [f"crop={width}:{height}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        filters += ["hflip"] * random.getrandbits(1) + ["format=rgb24"]
        return spdl.io.decode_packets(packets, filter_desc=",".join(filters))

    prepare(files[0])  # Without FFmpeg, the pipeline would skip every file for ever.
    builder = PipelineBuilder().add_source(epochs(random.sample(files, len(files))))
    builder = builder.pipe(prepare, concurrency=2 * CORES).aggregate(BATCH)
    pipeline = builder.pipe(spdl.io.convert_frames).add_sink(2).build(num_threads=CORES + 1)
    with pipeline.auto_stop():
        yield from pipeline


def grain(files: list[str], place: Path) -> Iterator[object]:
    """It has no decoder of its own. OpenCV releases the GIL, so threads are enough."""
    import cv2
    import grain

    def prepare(file):
        image = cv2.imread(file, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        left, top, width, height = random_box(*image.shape[1::-1])
        image = cv2.resize(image[top : top + height, left : left + width], (SIDE, SIDE))
        return cv2.flip(image, 1) if random.getrandbits(1) else image

    cv2.setNumThreads(0)
    data = grain.MapDataset.source(files).shuffle(seed=0).repeat().map(prepare).batch(BATCH)
    yield from data.to_iter_dataset(grain.ReadOptions(CORES, prefetch_buffer_size=CORES + 1))


def ffcv(files: list[str], place: Path) -> Iterator[object]:
    """From pixels that it has stored beforehand, shrunk to at most 500."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip
    from ffcv.writer import DatasetWriter
    from PIL import Image

    class Photographs:
        def __len__(self):
            return len(files)

        def __getitem__(self, number):
            return np.asarray(Image.open(files[number]).convert("RGB")), 0

    def convert(folder):
        fields = {"image": RGBImageField("raw", max_resolution=500), "label": IntField()}
        writer = DatasetWriter(str(folder / "all.beton"), fields, num_workers=CORES)
        writer.from_indexed_dataset(Photographs())

    steps = {"image": [RandomResizedCropRGBImageDecoder((SIDE, SIDE)), RandomHorizontalFlip()]}
    path = str(made(place, convert) / "all.beton")
    yield from epochs(Loader(path, BATCH, CORES, order=OrderOption.RANDOM, pipelines=steps))


if __name__ == "__main__":
    peers = {
        peer.__name__: peer for peer in (torch, tensorflow, dali, turboloader, spdl, grain, ffcv)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=5)
    given = parser.parse_args()
    with inputs_folder() as inputs:
        place = inputs / f"{given.peer}-{given.folder.name}"
        batches = peers[given.peer](list(map(str, jpegs(given.folder))), place)
        print(json.dumps({"rate": round(steady_rate((BATCH for _ in batches), given.seconds))}))
        batches.close()
