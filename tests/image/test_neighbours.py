"""Images from Hugging Face's datasets, and into torchvision's transforms."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

import feedline as fl
from image.pictures import encode, noise
from support import run

PICTURE, LABELS = noise(6, 8, 3), noise(6, 8, seed=1)
FLIP = v2.RandomHorizontalFlip(1)
SAMPLES = fl.source([{"image": encode(PICTURE, "PNG"), "label": 3}])
DECODED = SAMPLES.decode_image("image")


def test_a_dict_of_bytes_and_path_is_an_image_or_a_mask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def forms(array, name):
        (tmp_path / name).write_bytes(data := encode(array, "PNG"))
        named = ({"bytes": None, "path": path} for path in (name, str(tmp_path / name)))
        return [{"bytes": data, "path": "gone.png"}, *named]

    masks = forms(LABELS, "mask.png")
    columns = {"image": forms(PICTURE, "image.png"), "mask": masks, "parts": [masks] * 3}
    pq.write_table(pa.table(columns), "a.parquet")
    for stream in (False, True):
        data = fl.parquet("a.parquet", stream=stream)
        found = run(data.decode_image("image", fl.image.RandomFlip(1), masks=["mask", "parts"]))
        assert np.array_equal([s["image"] for s in found], [PICTURE[:, ::-1]] * 3)
        assert np.array_equal(
            [[s["mask"], *s["parts"]] for s in found], [[LABELS[:, ::-1]] * 4] * 3
        )


@pytest.mark.parametrize("scheme", ["disk", "http"])
def test_a_path_that_lies_elsewhere_needs_read(tmp_path, publish, scheme):
    (tmp_path / "a.png").write_bytes(png := encode(PICTURE, "PNG"))
    path = "a.png" if scheme == "disk" else publish(scheme, tmp_path / "a.png")
    data = fl.source([{"image": {"bytes": each, "path": path}} for each in (png, None)])
    with pytest.raises(fl.FeedlineError, match=r"a\.png.*\.read\(field, root="):
        run(data.decode_image("image"))
    (batch,) = run(data.read("image", root=tmp_path).decode_image("image").batch(2))
    assert np.array_equal(batch["image"], [PICTURE] * 2)


@pytest.mark.parametrize("transform", [FLIP, transforms.RandomHorizontalFlip(1)])
def test_the_advice_for_a_transform_works(transform):
    (batch,) = run(SAMPLES.decode_image("image", transform).batch(1))
    assert np.array_equal(batch["image"][0], PICTURE[:, ::-1])
    with pytest.raises(fl.FeedlineError, match="among the ops of decode_image") as raised:
        run(DECODED.map(lambda sample: transform(sample["image"])))
    (advice,) = re.findall(r"\.map\(.*\)", str(raised.value))
    (batch,) = run(eval(f"DECODED{advice}", {**globals(), "transform": transform}).batch(1))
    assert np.array_equal(batch["image"][0], PICTURE[:, ::-1].transpose(2, 0, 1))


@pytest.mark.parametrize(
    "data",
    [
        DECODED.map(FLIP),
        DECODED.map(v2.Compose([v2.ColorJitter(0.5), v2.ToImage()])),
        DECODED.map(lambda s: {**s, "image": v2.RandomHorizontalFlip(0.01)(s["image"])}),
        DECODED.map(lambda s: FLIP({**s, "label": torch.tensor(s["label"])})),
        DECODED.map(lambda s: {**s, "boxes": np.ones((2, 4))}).map(v2.ToImage()),
        DECODED.batch(1).map(FLIP),
        SAMPLES.map(FLIP),
    ],
)
def test_a_transform_that_would_pass_over_the_image_is_refused(data):
    with pytest.raises(fl.FeedlineError, match=r"to_image\(s\['image'\]\)"):
        run(data)
    assert FLIP(PICTURE) is PICTURE  # Outside a pipeline, torchvision is left alone.


@pytest.mark.parametrize("convert", [v2.ToImage(), v2.ToPILImage()])
def test_transforms_that_convert_the_image_first_work(convert):
    (sample,) = run(DECODED.map(v2.Compose([convert, FLIP, v2.PILToTensor()])))
    assert np.array_equal(sample["image"], PICTURE[:, ::-1].transpose(2, 0, 1))
