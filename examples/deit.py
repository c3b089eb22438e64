"""Train a DeiT on a folder for each class, with the paper's augmentation.

python examples/deit.py /data/imagenet/train
"""

import argparse

import timm
import torch

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--model", default="deit_small_patch16_224", help="any of timm's")
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--steps", type=int, default=1_500_000)
args = parser.parse_args()

photos = fl.image_folder(args.folder)
classes = len(photos.classes)
data = (
    photos.shuffle()
    .repeat_each(3)  # Repeated augmentation: each copy gets draws of its own.
    .repeat()
    .decode_image(
        "image",
        fl.image.RandomResizedCrop(args.image_size, interpolation="bicubic"),
        fl.image.RandomFlip(),
        fl.image.RandAugment("rand-m9-mstd0.5-inc1", interpolation="bicubic", fill=(124, 116, 104)),
        fl.image.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        fl.image.ChannelsFirst(),
        fl.image.RandomErasing(0.25, value="random"),
    )
    .batch(args.batch_size)
    .map(fl.image.mixup(classes, smoothing=0.1))
)

device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model(args.model, num_classes=classes, img_size=args.image_size).to(device)
rate = 5e-4 * args.batch_size / 512
optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.05)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

with fl.Loader(data, to="torch", device=device) as loader:
    for step, batch in zip(range(1, args.steps + 1), loader, strict=False):
        loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == args.steps:
            print(f"Step {step}: loss {loss.item():.3f}", flush=True)
