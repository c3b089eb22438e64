"""Train a small classifier on clips from a folder of videos, with a subfolder for each class.

python examples/video_classes.py UCF-101
"""

import argparse

import torch
from torch import nn

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", help="a folder, a bucket's prefix or a zip archive")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--size", type=int, default=112, help="of a frame's sides")
parser.add_argument("--workers", type=int)
args = parser.parse_args()

videos = fl.video_folder(args.root)
train, held_out = videos.split([0.8, 0.2])
spacing = {"frames": 8, "fps": 8}  # The same second of action, whatever a video's own rate.
augment = fl.image.RandomResizedCrop(args.size, scale=(0.4, 1)), fl.image.RandomFlip()
middle = fl.image.Resize(args.size), fl.image.CenterCrop(args.size)
train = train.shuffle().decode_video("video", *augment, **spacing).batch(args.batch_size)
held_out = held_out.decode_video("video", *middle, clip="center", **spacing).batch(args.batch_size)


def block(inputs, outputs):
    convolution = nn.Conv3d(inputs, outputs, 3, stride=(1, 2, 2), padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
head = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, len(videos.classes))
model = nn.Sequential(block(3, 16), block(16, 32), block(32, 64), *head).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def predict(batch):
    # Clips travel as uint8 (batch, frames, height, width, 3). Conv3d takes the channels second.
    return model(batch["video"].permute(0, 4, 1, 2, 3) / 127.5 - 1)


options = {"to": "torch", "device": device, "workers": args.workers}
with (
    fl.Loader(train, on_error="replace", **options) as training,  # Some downloads are damaged.
    fl.Loader(held_out, **options) as evaluation,
):
    for epoch in range(1, args.epochs + 1):
        for batch in training:
            loss = nn.functional.cross_entropy(predict(batch), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            right = torch.cat([predict(each).argmax(1) == each["label"] for each in evaluation])
        print(
            f"Epoch {epoch}: loss {loss.item():.3f}, {right.sum()} of {len(right)} held out right"
        )
