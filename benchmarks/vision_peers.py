"""The recipes of vision.py in other loaders, each set up as its documentation advises for speed.

Where one lacks a step it gets a cheaper one, never a dearer. docs/performance.md lists those.
"""

import ctypes
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
BATCH = {"deit": 64, "dino": 16, "detection": 4}
MEAN, STD, FILL = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (124, 116, 104)
POLICY = "rand-m9-mstd0.5-inc1"
# For each: its side, its share of the area, and the chances of a blur and of solarising.
DINO_VIEWS = [(224, (0.4, 1), 1, 0), (224, (0.4, 1), 0.1, 0.2), *[(96, (0.05, 0.4), 0.5, 0)] * 8]


def keep_freed_memory() -> None:
    """As Feedline's workers do. glibc would map each large array anew, and fault its pages in."""
    trim_threshold, most_mappings = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 1 << 30)
        mallopt(most_mappings, 0)


def data_loader(recipe: str, folder: Path, load: Callable) -> Iterator[object]:
    """`load` gets a path and, for detection, its boxes and masks. Its images are uint8 (C, H, W).

    As in timm's loader, the trainer normalises them, since floats are slow to cross to it.
    """
    import numpy as np
    import torch
    from pycocotools import mask
    from pycocotools.coco import COCO
    from timm.data import FastCollateMixup
    from timm.data.random_erasing import RandomErasing

    keep_freed_memory()
    torch.set_num_threads(1)  # The workers have the cores.
    files = sorted(map(str, folder.rglob("*.jpg")))
    coco = COCO(folder / "coco.json") if recipe == "detection" else None

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return len(files) * 100

        def __getitem__(self, number):
            number %= len(files)
            if not coco:
                return load(files[number]), 0
            objects = coco.imgToAnns[number]
            masks = mask.decode([coco.annToRLE(each) for each in objects]).transpose(2, 0, 1)
            boxes = np.float32([each["bbox"] for each in objects])
            boxes[:, 2:] += boxes[:, :2]
            return load(files[number], boxes, np.ascontiguousarray(masks))

    mean, std = (255 * torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    erase = RandomErasing(0.25, mode="pixel", device="cpu")

    def normalised(images):
        return images.float().sub_(mean).div_(std)

    collate = {"deit": FastCollateMixup(0.8, 1.0), "dino": None, "detection": list}[recipe]
    options = {"shuffle": True, "num_workers": CORES, "collate_fn": collate}
    for batch in torch.utils.data.DataLoader(Samples(), BATCH[recipe], **options):
        if recipe == "deit":
            yield erase(normalised(batch[0])), batch[1]
        elif recipe == "dino":
            yield list(map(normalised, batch[0]))
        else:
            yield [(normalised(image), *rest) for image, *rest in batch]


def torchvision(recipe: str, folder: Path) -> Iterator[object]:
    from PIL import Image
    from timm.data import create_transform
    from torchvision import tv_tensors
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    if recipe == "deit":
        options = {"interpolation": "bicubic", "use_prefetcher": True}
        transform = create_transform(224, is_training=True, auto_augment=POLICY, **options)
        return data_loader(recipe, folder, lambda path: transform(Image.open(path).convert("RGB")))
    if recipe == "detection":
        ops = v2.RandomHorizontalFlip(), v2.Resize(800, max_size=1333), v2.ToPureTensor()
        transform = v2.Compose(ops)

        def load(path, boxes, masks):
            image = tv_tensors.Image(decode_image(path, "RGB"))
            boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:])
            return transform(image, boxes, tv_tensors.Mask(masks))

        return data_loader(recipe, folder, load)
    # On tensors, this was a little faster than on Pillow images.
    views = [
        v2.Compose(
            [
                v2.RandomResizedCrop(size, scale, interpolation=v2.InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9)], blur),
                *[v2.RandomSolarize(128, solarize)] * (solarize > 0),
            ]
        )
        for size, scale, blur, solarize in DINO_VIEWS
    ]

    def viewed(path):
        image = decode_image(path, "RGB")
        return [view(image) for view in views]

    return data_loader(recipe, folder, viewed)


def albumentations(recipe: str, folder: Path) -> Iterator[object]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or it asks a server for its newest version.
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    last = A.ToTensorV2()

    def read(path):
        return cv2.imread(path, cv2.IMREAD_COLOR_RGB)

    def crop(size, scale):
        return A.RandomResizedCrop((size, size), scale, interpolation=cv2.INTER_CUBIC)

    if recipe == "detection":
        usual, narrow = (
            A.Compose([A.HorizontalFlip(), resize, last], A.BboxParams("pascal_voc", clip=True))
            for resize in (A.SmallestMaxSize(800), A.LongestMaxSize(1333))
        )

        def load(path, boxes, masks):
            sides = masks.shape[1:]
            transform = usual if 800 * max(sides) <= 1333 * min(sides) else narrow
            sample = transform(image=read(path), bboxes=boxes, masks=masks)
            return sample["image"], sample["bboxes"], sample["masks"]

        return data_loader(recipe, folder, load)
    if recipe == "deit":
        warp, factor = {"interpolation": cv2.INTER_CUBIC, "fill": FILL}, (0.19, 1.81)
        steps = [
            *(
                A.AutoContrast(),
                A.Equalize(),
                A.InvertImg(),
                A.Posterize(1),
                A.Solarize((0.1, 0.1)),
            ),
            *[A.RandomBrightnessContrast(0.3, 0)] * 2,  # One stands for timm's SolarizeAdd.
            *(A.RandomBrightnessContrast(0, 0.8), A.ColorJitter(0, 0, factor, 0), A.Sharpen()),
            A.Affine(rotate=(-27, 27), **warp),
            *(A.Affine(shear={axis: (-15, 15), rest: 0}, **warp) for axis, rest in ("xy", "yx")),
            *(A.Affine(translate_percent={a: (-0.4, 0.4), b: 0}, **warp) for a, b in ("xy", "yx")),
        ]
        ops = crop(224, (0.08, 1)), A.HorizontalFlip(), A.SomeOf(steps, 2, replace=True)
        transform = A.Compose([*ops, last])
        return data_loader(
            recipe, folder, lambda path: transform(image=read(path))["image"].contiguous().numpy()
        )
    views = [
        A.Compose(
            [
                crop(size, scale),
                A.HorizontalFlip(),
                A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
                A.ToGray(p=0.2),
                A.GaussianBlur((9, 9), (0.1, 2), p=blur),
                A.Solarize(p=solarize),
                last,
            ]
        )
        for size, scale, blur, solarize in DINO_VIEWS
    ]

    def viewed(path):
        image = read(path)
        return [view(image=image)["image"] for view in views]

    return data_loader(recipe, folder, viewed)


def dali(recipe: str, folder: Path) -> Iterator[object]:
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug import rand_augment

    keep_freed_memory()
    files, cubic = sorted(map(str, folder.rglob("*.jpg"))), types.INTERP_CUBIC
    options = {"batch_size": BATCH[recipe], "num_threads": CORES, "device_id": None}
    define = pipeline_def(enable_conditionals=True, **options)
    levels = {"mean": [255 * each for each in MEAN], "std": [255 * each for each in STD]}

    def chance(p):
        return fn.random.coin_flip(probability=p, dtype=types.BOOL)

    def uniform(low, high):
        return fn.random.uniform(range=(low, high))

    @define
    def deit():
        data, label = fn.readers.file(files=files, labels=[0] * len(files), random_shuffle=True)
        image = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1])
        image = fn.resize(image, size=(224, 224), interp_type=cubic)
        # One step that is always taken, for timm's two with even chances.
        image = rand_augment.rand_augment(image, 1, 27, shape=(224, 224), fill_value=128)
        if chance(0.25):
            image = fn.erase(image, anchor=(50, 50), shape=(90, 90), axis_names="HW")
        other = fn.permute_batch(image, indices=list(reversed(range(BATCH[recipe]))))
        if chance(0.5):
            share = uniform(0, 1)
            image = fn.cast(image * share + other * (1 - share), dtype=types.UINT8)
        image = fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), **levels)
        return image, fn.one_hot(label, num_classes=1000)

    @define
    def dino():
        data, _ = fn.readers.file(files=files, labels=[0] * len(files), random_shuffle=True)
        whole, views = fn.decoders.image(data, device="cpu"), []
        for size, scale, blur, solarize in DINO_VIEWS:
            image = fn.random_resized_crop(whole, size=size, random_area=scale, interp_type=cubic)
            jitter = {"brightness": uniform(0.6, 1.4), "contrast": uniform(0.6, 1.4)}
            # Jitter and grey are one matrix.
            saturation = uniform(0.8, 1.2) * chance(0.8)
            if chance(0.84):
                image = fn.color_twist(image, saturation=saturation, hue=uniform(-36, 36), **jitter)
            if chance(blur):
                image = fn.gaussian_blur(image, window_size=9, sigma=uniform(0.1, 2))
            if solarize and chance(solarize):
                inverted = list(range(127, -1, -1))
                image = fn.lookup_table(
                    image, keys=list(range(256)), values=[*range(128), *inverted], dtype=types.UINT8
                )
            views.append(fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), **levels))
        return tuple(views)

    @define
    def detection():
        where = {"file_root": str(folder), "annotations_file": str(folder / "coco.json")}
        data, boxes, labels, mask = fn.readers.coco(
            pixelwise_masks=True, ratio=True, ltrb=True, random_shuffle=True, **where
        )
        size, flip = {"resize_shorter": 800, "max_size": 1333}, fn.random.coin_flip()
        image = fn.resize(fn.decoders.image(data, device="cpu"), **size)
        mask = fn.flip(fn.cast(mask, dtype=types.UINT8), horizontal=flip)
        mask = fn.resize(mask, interp_type=types.INTERP_NN, **size)
        image = fn.crop_mirror_normalize(image, mirror=flip, **levels)
        return image, fn.bb_flip(boxes, ltrb=True, horizontal=flip), labels, mask

    pipeline = {"deit": deit, "dino": dino, "detection": detection}[recipe]()
    return (pipeline.run() for _ in itertools.count())


LOADERS = {"torch": torchvision, "albumentations": albumentations, "dali": dali}
