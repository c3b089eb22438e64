"""Small sets in the formats that other projects write."""

import io
import json

from PIL import Image

HEIGHT, WIDTH = 24, 32
CATEGORIES = {1: "person", 3: "car", 4: "bus"}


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


def write_all(folder):
    write_coco(folder / "coco")
    return folder
