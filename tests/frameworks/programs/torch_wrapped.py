import itertools

import pytest
import torch
from checks import local, refused
from torch.utils.data import DataLoader, IterableDataset

import feedline as fl

data = fl.source(range(100)).shuffle()


class Wrapped(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


wrapped = DataLoader(Wrapped(local(data)), batch_size=None)
first, second = list(wrapped), list(wrapped)
assert sorted(first) == sorted(second) == list(range(100))
assert first != second

for workers, inner in itertools.product(
    [1, 4], [local(data), local(data, rank=0, world_size=1), iter(local(data))]
):
    batches = iter(DataLoader(Wrapped(inner), num_workers=workers, multiprocessing_context="fork"))
    with refused(f"num_workers={workers}.*the same batches would come again"):
        next(batches)
    batches._shutdown_workers()  # Or torch waits 5 s for each when it collects them.

with refused("cannot be pickled"), pytest.warns(UserWarning):
    list(DataLoader(Wrapped(local(data)), num_workers=1, multiprocessing_context="spawn"))
for size in (1, None):
    with refused("Loop over it directly"):
        list(DataLoader(local(data), batch_size=size))
with refused("Wrapped can only be iterated"):
    fl.source(Wrapped(torch.arange(2)))
