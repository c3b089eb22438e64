"""A packed mix under torchrun, saved by torch.distributed.checkpoint.

On two ranks it loses a worker and stops. It goes on with three, and then with four, which also
change the weights.
"""

import os
import warnings

import numpy as np
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import join_ranks, local, take

import feedline as fl
from support import numbers, worker_processes

RANKS, STEPS, ALONE = int(os.environ["WORLD_SIZE"]), 6, {"rank": 0, "world_size": 1}
RANK, FIRST = join_ranks(f"store{RANKS}"), {"a": 10_000, "b": 20_000}
warnings.filterwarnings("error", message=".*read again")


def mixed(**weights):
    def part(first):
        """No token comes twice."""
        return numbers(400).map(lambda s: {"id": first + 9 * s["id"] + np.arange(1 + s["id"] % 9)})

    mix = fl.mix({name: part(FIRST[name]) for name in weights}, weights, by="id")
    return mix.shuffle().repeat().pack("id", 5).batch(global_size=12)


class Noting(dcp.DefaultLoadPlanner):
    states = 0

    def load_bytes(self, item, value):
        self.states += item.dest_index.fqn.startswith("loader.ranks.")
        super().load_bytes(item, value)


def tokens(batches):
    return np.array([batch["id"] for batch in batches])


def joined(batches):
    dist.all_gather_object(every := [None] * RANKS, tokens(batches))
    return np.concatenate(every, axis=1)


data = mixed(a=3, b=1)
with fl.Loader(data, workers=int((RANKS, RANK) == (2, 1))) as loader:
    if RANKS > 2:
        dcp.load({"loader": loader}, checkpoint_id=f"of{RANKS - 1}", planner=(planner := Noting()))
        assert planner.states == 1 + (0 < RANK < RANKS - 1)  # Only those with its own lanes.
    batches = take(loader, 2)
    for worker in worker_processes():
        worker.kill()
    batches += take(loader, STEPS - 2)
    assert loader.stats()["lost_workers"] == ((RANKS, RANK) == (2, 1))
    dcp.save({"loader": loader}, checkpoint_id=f"of{RANKS}")
found = joined(batches)
if RANK == 0:
    unbroken = tokens(take(local(data, **ALONE), STEPS * (RANKS - 1)))
    assert np.array_equal(found, unbroken[-STEPS:])

if RANKS == 4:
    dcp.load({"loader": (loader := local(mixed(b=3, a=1), remix=True))}, checkpoint_id="of4")
    later = joined(take(loader, STEPS))
    assert abs(np.mean(later >= FIRST["b"]) - 0.75) < 0.1
    for name, first in FIRST.items() if RANK == 0 else ():
        run = np.concatenate([unbroken, later])
        alone = tokens(take(local(mixed(**{name: 1}), **ALONE), len(run)))
        for lane in range(12):
            given = [token for token in run[:, lane].flat if first <= token < first + 10_000]
            assert given == alone[:, lane].ravel()[: len(given)].tolist()
dist.barrier()
print(f"Rank {RANK} is right", flush=True)
dist.destroy_process_group()
