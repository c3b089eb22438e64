"""The first run trains unbroken, trains again, and is killed. The second finishes that."""

import os
import signal
import sys

import numpy as np
import psutil
import torch
import torch.distributed as dist
from checks import assert_only_loopback, join_ranks

import feedline as fl


def noisy(sample):
    return sample[0] + np.random.rand(4).astype("f4"), sample[1]


def train(resume=False, kill_at=None):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    rows = np.random.default_rng(0).random((50, 4), "f4")
    data = fl.arrays((rows, np.arange(50) % 3)).shuffle().map(noisy).batch(4, remainder="drop")
    with fl.Loader(data, workers=1, to="torch", device="cpu") as loader:
        parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
        if resume:
            saved = torch.load("checkpoint.pt")
            step = saved["step"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        first = step
        for _ in range(loader.epoch, 3):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                step += 1
                if kill_at and step % 4 == 0 and dist.get_rank() == 0:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save({"step": step, **states}, "checkpoint.pt")
                if step == kill_at and dist.get_rank() == 1:
                    print(f"Killed at step {step}", flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)
    return first, torch.nn.utils.parameters_to_vector(model.parameters())


join_ranks(sys.argv[1])
assert_only_loopback(psutil.Process())
assert_only_loopback(psutil.Process().parent())
if sys.argv[1] == "first":
    torch.save(train()[1], f"unbroken{dist.get_rank()}.pt")
    train(kill_at=10)
else:
    step, weights = train(resume=True)
    if torch.equal(weights, torch.load(f"unbroken{dist.get_rank()}.pt")):
        print(f"Resumed at step {step}: the same weights")
dist.destroy_process_group()
