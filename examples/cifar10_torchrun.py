"""Train a small network on CIFAR-10 with DistributedDataParallel, on any number of ranks.

torchrun --nproc-per-node 2 examples/cifar10_torchrun.py data/cifar10 --download
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="a folder with CIFAR-10, in any layout")
parser.add_argument("--download", action="store_true", help="fetch it if it is not there")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
parser.add_argument("--global-size", type=int, default=256, help="samples in one update")
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)

shared = {"batch_size": args.batch_size, "download": args.download}
train = fl.presets.cifar10(args.path, "train", global_size=args.global_size, **shared)
test = fl.presets.cifar10(args.path, "test", **shared)


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(8, outputs), nn.ReLU()


def logits(batch):
    return model(train.on_device(batch["image"]).permute(0, 3, 1, 2))


torch.manual_seed(0)
head = nn.Flatten(), nn.Linear(128 * 4 * 4, train.num_classes)
model = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), *head)
model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)

# There is no sampler: each loader finds its rank, and all take the same number of steps.
with (
    fl.Loader(train.data, to="torch", device=device) as training,
    fl.Loader(test.data, to="torch", device=device) as testing,
):
    for epoch in range(args.epochs):
        totals = torch.zeros(3, device=device)
        for step, batch in enumerate(training, 1):
            updates = step % train.accumulate == 0  # Always true of an epoch's last step.
            with contextlib.nullcontext() if updates else model.no_sync():
                loss = nn.functional.cross_entropy(logits(batch), batch["label"])
                (loss / train.accumulate).backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
            totals[0] += loss.detach() / len(training) / dist.get_world_size()
        with torch.no_grad():
            for batch in testing:
                totals[1] += (
                    (logits(batch).argmax(1) == batch["label"]) & batch["__valid__"]
                ).sum()
                totals[2] += batch["__valid__"].sum()
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            print("Epoch {}: loss {:.3f}, {:.0f} of {:.0f} right".format(epoch, *totals.tolist()))
dist.destroy_process_group()
