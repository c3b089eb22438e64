"""Small sets in the formats that other projects write."""

import io
import json
import tarfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

HEIGHT, WIDTH = 24, 32
CATEGORIES = {1: "person", 3: "car", 4: "bus"}

PEERS_FILES = Path(__file__).parent / "formats" / "peers_files.tar.xz"  # See write_peers_files.py.
# The large ones lie across Riegeli's markers, and the others have every remainder for its hash.
RECORDS = [bytes(range(n)) for n in range(70)] + [b"%d," % n * 50_000 for n in range(2)] + [b"end"]
RECORD_OPTIONS = [
    "",
    "group_size:1",
    "group_size:1,uncompressed",
    "group_size:7,uncompressed,pad_to_block_boundary",
    "group_size:16,brotli",
    "group_size:16,snappy",
]


def picture(number):
    file = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT), (number * 3 % 256, 90, 200)).save(file, "PNG")
    return file.getvalue()


def write_coco(folder, count=40, split="train2017"):
    """Image n has n % 4 objects. Returns the annotations' file and the images' folder."""
    (root := folder / split).mkdir(parents=True)
    images, annotations = [], []
    for n in range(count):
        (root / f"{n:03}.png").write_bytes(picture(n))
        images.append({"id": 900 - n, "file_name": f"{n:03}.png", "height": HEIGHT, "width": WIDTH})
        for k in range(n % 4):
            x, y = 2.5 + n % 9 + k, 1 + n % 5
            annotations.append(
                {
                    "id": 10 * n + k,
                    "image_id": 900 - n,
                    "category_id": list(CATEGORIES)[(n + k) % 3],
                    "bbox": [x, y, 11.1, 9],
                    "area": 50 if n % 2 else 49.95,
                    "iscrowd": 0,
                    "segmentation": [[x, y, x + 11.1, y + 2, x + 3, y + 9]],
                }
            )
    annotations.sort(key=lambda each: each["id"] % 10)  # An image's lie apart, as in COCO.
    categories = [{"id": number, "name": name} for number, name in CATEGORIES.items()]
    (path := folder / "annotations" / f"instances_{split}.json").parent.mkdir(exist_ok=True)
    whole = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(whole))
    return path, root


def write_pets(folder, suffix=".png"):
    """As Kaggle has them. The test images have the same names, and other pixels."""
    for split, shift in (("test", 40), ("train", 0)):
        (folder / split).mkdir(parents=True)
        for n in range(12):
            (folder / split / f"{n}.png").write_bytes(picture(n + shift))
    for name, step in (("train", 1), ("sample_submission", 0)):
        rows = [f"{n}{suffix},{n * step % 3}\n" for n in range(12)]
        (folder / f"{name}.csv").write_text("".join(["file,label\n", *rows]))
    return folder


def mds_sample(n):
    """Each column's name starts with its encoding."""
    image = Image.new("RGB", (3, 2), (n, 90, 200))
    return {
        "bytes": b"\0" * n,
        "str": "é" * n,
        "int": -n,
        "json": {"n": [n, None]},
        "pkl": {n},
        "uint16": np.uint16(n),
        "int8": np.int8(-n),
        "float32": np.float32(n / 3),
        "str_int": 10**20 + n,
        "str_float": n / 7,
        "str_decimal": Decimal(n) / 8,
        "ndarray": np.full((1 + n % 2, 1 + 299 * (n == 1)), n, ["i2", "f8"][n % 2]),
        "ndarray:uint32": np.arange(n + 1, dtype="u4"),
        "ndarray:float16:2,3": np.arange(n, n + 6, dtype="f2").reshape(2, 3),
        "pil": image,
        "png": image,
        "jpeg": image,
        "list[pil]": [image.convert("L")] * (n % 3),
        "list[png]": [image] * (n % 2),
    }


def write_all(folder):
    with tarfile.open(PEERS_FILES) as archive:
        archive.extractall(folder, filter="data")
    for name in ("rows", "arrow"):
        (folder / name).mkdir()
    for file, numbers in enumerate([range(30), range(30, 41), range(41, 66)]):
        lines = [f'{n},"line\n{n}",{n if file else n / 4}\n' for n in numbers]
        (folder / "rows" / f"{file}.csv").write_text("".join(["id,text,score\n", *lines]))
        table = pa.table({"id": numbers, "text": [f"line {n}" for n in numbers]})
        new = pa.ipc.new_file if file else pa.ipc.new_stream
        options = pa.ipc.IpcWriteOptions(compression="lz4" if file == 2 else None)
        with new(folder / "arrow" / f"{file}.arrow", table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=7)
    write_coco(folder / "coco")
    write_pets(folder / "pets")
    return folder
