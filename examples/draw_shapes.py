"""Draw the pictures that the guide to images trains on, in `shapes/` and `scenes/`.

python examples/draw_shapes.py
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=500, help="training pictures in each class")
args = parser.parse_args()

WIDTH, HEIGHT = 160, 120
CORNERS = {"circle": 40, "square": 4, "triangle": 3}
random.seed(0)


def colour(least, most):
    return tuple(random.randint(least, most) for _ in range(3))


def draw(picture, shape, centre, radius):
    """Returns the shape's corners, as rows of (x, y)."""
    angles = 2 * np.pi * (np.arange(CORNERS[shape]) / CORNERS[shape] + random.random())
    corners = (centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)).round(1)
    ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), colour(120, 255))
    return corners


def save(picture, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


for split, count in {"train": args.count, "val": args.count // 5}.items():
    for shape in CORNERS:
        for number in range(count):
            picture = Image.new("RGB", (WIDTH, HEIGHT), colour(0, 100))
            centre = random.randint(65, 95), random.randint(50, 70)
            draw(picture, shape, centre, random.randint(28, 45))
            save(picture, f"shapes/{split}/{shape}/{number}.jpg")

rows = [f"{shape}/{number}.jpg,{shape}" for shape in CORNERS for number in range(args.count)]
Path("shapes/train.csv").write_text("\n".join(["file,kind", *rows]))

# A scene has two shapes. A mask labels its pixels, and a file in COCO's format lists its objects.
categories = [{"id": label, "name": shape} for label, shape in enumerate(CORNERS, 1)]
coco = {"categories": categories, "images": [], "annotations": []}
for number in range(16):
    picture = Image.new("RGB", (WIDTH, HEIGHT), colour(0, 100))
    mask = Image.new("L", picture.size)
    for x in (42, 118):
        category = random.choice(categories)
        centre = x, random.randint(38, 82)
        corners = draw(picture, category["name"], centre, random.randint(20, 36))
        outline = corners.ravel().tolist()
        ImageDraw.Draw(mask).polygon(outline, category["id"])
        box = [*corners.min(0), *np.ptp(corners, axis=0)]
        ids = {"id": len(coco["annotations"]), "image_id": number, "category_id": category["id"]}
        coco["annotations"].append({**ids, "bbox": box, "segmentation": [outline]})
    size = {"width": WIDTH, "height": HEIGHT}
    coco["images"].append({"id": number, "file_name": f"{number}.jpg", **size})
    save(picture, f"scenes/images/{number}.jpg")
    save(mask, f"scenes/masks/{number}.png")
Path("scenes/objects.json").write_text(json.dumps(coco))
