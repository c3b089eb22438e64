"""Train a Mask R-CNN on files in COCO's layout. Boxes and masks follow their images.

python examples/detection.py annotations/instances_train2017.json train2017
"""

import argparse

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("annotations")
parser.add_argument("images")
parser.add_argument("--image-size", type=int, default=800, help="of the short side")
parser.add_argument("--proposals", type=int, default=512, help="to learn from in each image")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--steps", type=int, default=360_000)
args = parser.parse_args()
short, long = args.image_size, args.image_size * 5 // 3


def visible(sample):
    """Feedline drops no box, so that labels stay in step, but the model refuses empty ones."""
    keep = (sample["boxes"][:, 2:] > sample["boxes"][:, :2]).all(1)
    return {name: value if name == "image" else value[keep] for name, value in sample.items()}


fields = ["image", "boxes", "labels", "masks"]
objects = fl.coco(args.annotations, args.images, fields=fields, masks=True)
data = (
    objects.shuffle()
    .repeat()
    .decode_image(
        "image",
        fl.image.Resize(short, max_size=long),
        fl.image.RandomFlip(),
        fl.image.ChannelsFirst(),
        boxes="boxes",
        masks="masks",
    )
    .map(visible)
    .batch(args.batch_size, collate=list)  # The images differ in size, and the model pads them.
)

device = "cuda" if torch.cuda.is_available() else "cpu"
backbone = resnet_fpn_backbone(
    backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
)
options = {"min_size": short, "max_size": long, "box_batch_size_per_image": args.proposals}
model = MaskRCNN(backbone, len(objects.classes), **options).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.02 * args.batch_size / 16, 0.9)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.001, total_iters=1000)

with fl.Loader(data, to="torch", device=device) as loader:
    for step, batch in zip(range(1, args.steps + 1), loader, strict=False):
        loss = sum(model([sample["image"] / 255 for sample in batch], batch).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()
        if step % 100 == 0 or step == args.steps:
            print(f"Step {step}: loss {loss.item():.3f}", flush=True)
