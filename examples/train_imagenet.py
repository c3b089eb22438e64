"""Train a ResNet-18 on WebDataset shards. Run it again and it resumes at the very next batch.

python examples/train_imagenet.py 'train-{0000..0147}.tar' [--service HOST:PORT]
"""

import argparse
import os
from pathlib import Path

import torch
import torchvision

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shards", help="tar files with a jpg and a cls for each sample")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
parser.add_argument("--checkpoint-every", type=int, default=500, metavar="STEPS")
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--service", metavar="HOST:PORT", help="prepare the batches there")
args = parser.parse_args()

data = (
    fl.webdataset(args.shards, fields={"image": "jpg;jpeg;png", "label": "cls"})
    .shuffle()
    .decode_image("image", fl.image.RandomResizedCrop(args.image_size), fl.image.RandomFlip())
    .batch(args.batch_size, remainder="drop")
)

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.resnet18().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
mean = 255 * torch.tensor([0.485, 0.456, 0.406], device=device)
std = 255 * torch.tensor([0.229, 0.224, 0.225], device=device)

with fl.Loader(data, seed=0, service=args.service, to="torch") as loader:
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step, last_step = 0, args.epochs * len(loader)
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        print(f"Resumed at step {step}", flush=True)

    for epoch in range(loader.epoch, args.epochs):
        for group in optimizer.param_groups:
            group["lr"] = 0.1 * args.batch_size / 256 * 0.1 ** (epoch // 30)
        for batch in loader:
            # Images travel as uint8, a quarter of the bytes, and are normalised on the device.
            images = ((batch["image"].to(device) - mean) / std).permute(0, 3, 1, 2)
            loss = torch.nn.functional.cross_entropy(model(images), batch["label"].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.checkpoint_every == 0 or step == last_step:
                # Renamed into place, so that a kill while saving spoils nothing.
                partial = args.checkpoint.with_suffix(".partial")
                torch.save({"step": step} | {n: p.state_dict() for n, p in parts.items()}, partial)
                os.replace(partial, args.checkpoint)
                print(f"Epoch {epoch}, step {step}: loss {loss.item():.3f}", flush=True)
