"""The figures in docs/image-decoding.md. Run with `PHOTOGRAPHS=250` and -s to see them."""

import functools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from feedline.image import CenterCrop, RandomResizedCrop, Resize
from image.pictures import FILTERS, difference, draw, some


@pytest.mark.parametrize("interpolation", FILTERS)
def test_crops_of_photographs_match_pillow(photographs, interpolation):
    op = RandomResizedCrop(224, interpolation=interpolation)
    worst_mean = worst = 0
    for number, path in enumerate(some(photographs, 25)):
        image, data = Image.open(path).convert("RGB"), path.read_bytes()
        for key in range(4 * number, 4 * number + 4):
            top, left, height, width = op.box(image.size[::-1], random.Random(key).random)
            crop = image.crop((left, top, left + width, top + height))
            error = difference(
                draw(data, op, key=key), crop.resize((224, 224), FILTERS[interpolation])
            )
            worst_mean, worst = max(worst_mean, error.mean()), max(worst, error.max())
    print(f"{interpolation}: worst mean {worst_mean:.4f}, worst pixel {worst}")
    assert worst_mean <= 0.5
    assert worst <= 2


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("square", [1, 2, 3])
def test_a_fine_checkerboard_does_not_alias(interpolation, square):
    board = ((np.indices((896, 896)) // square).sum(0) % 2 * 255).astype(np.uint8)
    image = Image.fromarray(board).convert("RGB")
    error = difference(
        draw(image, Resize(224, interpolation)), image.resize((224, 224), FILTERS[interpolation])
    )
    print(f"{interpolation}, squares of {square}: mean {error.mean():.4f}, worst {error.max()}")
    assert error.mean() <= 0.5
    assert error.max() <= 2


def test_a_pretrained_model_sees_what_it_sees_in_pillows_pixels(photographs, request):
    import timm

    photographs = some(photographs, 10)
    # On busy cores, torch's threads spin while they wait for each other.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])

    @torch.inference_mode()
    def top_classes(images):
        batches = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).split(10)
        return torch.cat([model(normalise(batch / 255)).argmax(1) for batch in batches])

    reference = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    theirs = top_classes([reference(Image.open(path).convert("RGB")) for path in photographs])
    ours = top_classes([draw(p.read_bytes(), Resize(256), CenterCrop(224)) for p in photographs])
    agreed = int((ours == theirs).sum())
    print(f"the same top class for {agreed} of {len(photographs)}")
    assert len(theirs.unique()) > 0.8 * len(photographs)  # One answer would agree with anything.
    assert agreed >= 0.99 * len(photographs)
