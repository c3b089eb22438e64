"""What the programs share."""

import itertools
import os

import numpy as np
import pytest

import feedline as fl


def refused(message):
    return pytest.raises(fl.FeedlineError, match=message)


def take(batches, count):
    return list(itertools.islice(batches, count))


def large(sample):
    return {"id": sample["id"], "x": np.full(100_000, sample["id"], np.int32), "name": "n"}


def local(data, **options):
    return fl.Loader(data, workers=0, **options)


def join_ranks(store="store"):
    """Through a file, since torch's own store would listen on every interface."""
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{store}", rank=rank, world_size=size)
    return rank


def assert_only_loopback(process):
    sockets = process.net_connections()
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, sockets


def run_checks(names):
    for name, check in list(names.items()):
        if name.startswith("check_"):
            print(name, flush=True)
            check()
