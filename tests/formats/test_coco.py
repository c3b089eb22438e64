import itertools
import json

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO

import feedline as fl
from feedline.formats.coco_masks import draw_masks
from packed_by_others import HEIGHT, WIDTH, write_coco
from support import frozen, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture
def edited(tmp_path):
    path, root = write_coco(tmp_path, 12)

    def edit(change):
        whole = json.loads(path.read_text())
        change(whole)
        path.write_text(json.dumps(whole))
        return path, root

    return edit


def with_every_kind_of_mask(whole):
    draw = np.random.default_rng(0)
    shapes = [draw.random((HEIGHT, WIDTH)) < share for share in (0, 0.02, 0.5, 1)]
    shapes.append(np.arange(HEIGHT * WIDTH).reshape(WIDTH, HEIGHT).T > 700)
    for annotation, pixels in zip(whole["annotations"], shapes, strict=False):
        runs = rle.encode(np.asfortranarray(pixels, np.uint8))
        annotation["segmentation"] = {**runs, "counts": runs["counts"].decode()}
    crowd = {"size": [HEIGHT, WIDTH], "counts": [100, 30, 5, 200, 433]}
    whole["annotations"][5] |= {"segmentation": crowd, "iscrowd": 1}
    whole["annotations"][6]["segmentation"].append([-3, 15, 40, 18, 20, 30])


@pytest.mark.parametrize("scheme", ["disk", "http"])
def test_samples_are_what_pycocotools_reads(edited, publish, scheme):
    path, root = edited(with_every_kind_of_mask)
    data = fl.coco(publish(scheme, path), publish(scheme, root), masks=True)
    reference = COCO(path)
    for sample, (number, image) in zip(run(data), reference.imgs.items(), strict=True):
        found = reference.loadAnns(reference.getAnnIds(number))
        boxes = np.array([each["bbox"] for each in found]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        masks = np.array([reference.annToMask(each) for each in found], np.uint8)
        expected = {
            "image": (root / image["file_name"]).read_bytes(),
            "image_id": number,
            "file_name": image["file_name"],
            "height": HEIGHT,
            "width": WIDTH,
            "boxes": boxes.astype(np.float32),
            "labels": np.array([each["category_id"] for each in found], np.int64),
            "area": np.array([each["area"] for each in found], np.float64),
            "annotation_id": np.array([each["id"] for each in found], np.int64),
            "iscrowd": np.array([each["iscrowd"] for each in found], np.int64),
            "segmentation": [each["segmentation"] for each in found],
            "masks": masks.reshape(-1, HEIGHT, WIDTH),
        }
        assert frozen(sample) == frozen(expected)
    assert data.classes == ["", "person", "", "car", "bus"]


def test_run_lengths_of_any_shape_are_drawn_exactly():
    draw = np.random.default_rng(0)
    for height, width, share in itertools.product(
        [1, 2, 7, 40], [1, 3, 70], [0, 0.03, 0.5, 0.97, 1]
    ):
        pixels = np.asfortranarray(draw.random((height, width)) < share, np.uint8)
        assert (draw_masks([{"segmentation": rle.encode(pixels)}], height, width) == pixels).all()


def test_boxes_and_masks_follow_the_image_into_a_padded_batch(edited):
    data = fl.coco(*edited(len), fields=["image", "boxes", "labels"], masks=True)
    data = data.decode_image("image", fl.image.Resize((48, 64)), boxes="boxes", masks="masks")
    batch = run(data.batch(4, pad={"boxes": 0, "labels": -1, "masks": 0}))[0]
    assert batch["masks"].shape == (4, 3, 48, 64)
    assert batch["labels"][:2].tolist() == [[-1, -1, -1], [3, -1, -1]]
    assert batch["boxes"][1, 0].tolist() == pytest.approx([7, 4, 29.2, 22])


def test_captions_keypoints_and_other_tools_habits(edited):
    def habits(whole):
        whole["annotations"][0] |= {"image_id": "899", "keypoints": [1, 2, 2], "score": np.nan}
        del whole["images"][1]["file_name"]
        whole["images"][1]["coco_url"] = "http://127.0.0.1/train2017/001.png"

    sample = run(fl.coco(*edited(habits), fields=["file_name", "keypoints", "score"]))[1]
    assert sample.pop("keypoints").tolist() == [[[1, 2, 2]]]
    assert sample == {"file_name": "train2017/001.png", "score": [None]}
    captions = [{"id": n, "image_id": 900, "caption": text} for n, text in enumerate("ab")]
    paths = edited(lambda whole: whole.update(annotations=captions))
    assert run(fl.coco(*paths, fields=["caption"]))[:2] == [
        {"caption": ["a", "b"]},
        {"caption": []},
    ]


def first(**changes):
    return lambda whole: whole["annotations"][0].update(changes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda whole: whole.pop("images"), "not COCO's annotations.*`images`"),
        (lambda whole: whole["images"][1].update(id=900), "two images have the id 900"),
        (lambda whole: whole.update(images=whole["images"][:1]), "no annotation's image_id"),
        (lambda whole: whole["images"][1].update(width=10**9), "FEEDLINE_MAX_PIXELS"),
        (first(bbox=[1, 2, 3]), r"001.png.*annotation 10 has the bbox \[1, 2, 3\]"),
        (first(segmentation=[]), "annotation 10 cannot be drawn: it has none"),
        (first(segmentation=[[0, 0, 1e12, 5, 3, 3]]), "far outside"),
        (first(segmentation={"size": [HEIGHT, WIDTH], "counts": "52"}), "do not add up"),
        (first(segmentation={"size": [HEIGHT, WIDTH], "counts": "5o"}), "cut short"),
        (first(segmentation={"size": [HEIGHT, WIDTH], "counts": [-1, 769]}), "do not add up"),
        (first(segmentation={"size": [HEIGHT, WIDTH], "counts": [0, 769]}), "do not add up"),
    ],
)
def test_refusals(edited, change, words):
    with pytest.raises(fl.FeedlineError, match=words):
        run(fl.coco(*edited(change), masks=True))


def test_a_wrong_field_lists_the_right_ones(edited):
    with pytest.raises(fl.FeedlineError, match=r"no field 'bbox'.*'boxes'"):
        len(fl.coco(*edited(len), fields=["bbox"]))
