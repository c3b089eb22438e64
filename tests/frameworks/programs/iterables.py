"""torch's and Hugging Face's IterableDatasets, on two ranks."""

import random

import datasets
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch.distributed import get_rank
from torch.utils.data import IterableDataset, get_worker_info

import feedline as fl
from support import frozen, ids, run

dist.init_process_group("gloo")
ALONE = {"rank": 0, "world_size": 1}
SMALL = fl.Streaming(open_files=2, block_size=4)


def on_all_ranks(data):
    shares = [None, None]
    dist.all_gather_object(shares, ids(run(data, uneven=True)))
    return sorted(shares[0] + shares[1])


class Dividing(IterableDataset):
    """As tutorials write it."""

    def __init__(self):
        self.generator = torch.Generator()

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        rank, ranks = (get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        order = torch.randperm(30, generator=self.generator)
        for n in order[rank * workers + worker :: ranks * workers]:
            yield {"id": n, "noise": torch.rand(2)}


class OwnIterator(IterableDataset):
    def __init__(self, first=0, step=1):
        self.next, self.step = first, step

    def __iter__(self):
        return self

    def __next__(self):
        if self.next >= 30:
            raise StopIteration
        self.next += self.step
        return {"id": self.next - self.step}


class Wrapping(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)


for obj in Dividing(), OwnIterator():
    assert on_all_ranks(fl.iterable(obj, stream=SMALL)) == list(range(30)), obj
assert dist.is_initialized()


def is_refused_on_a_rank(data, message, **options):
    try:
        run(data, uneven=True, **options)
    except fl.FeedlineError as error:
        assert message in str(error), error
        refused = torch.ones(1)
    else:
        refused = torch.zeros(1)
    dist.all_reduce(refused)
    return bool(refused)


assert is_refused_on_a_rank(fl.iterable(OwnIterator(get_rank(), 2)), "starts with other samples")
assert is_refused_on_a_rank(fl.iterable(Dividing()), "same seed", seed=get_rank())


def numbers(start, stop, shards):
    return datasets.Dataset.from_dict({"id": range(start, stop)}).to_iterable_dataset(shards)


plain, other = numbers(0, 30, 3), numbers(100, 140, 4)
shuffled = plain.shuffle(seed=1, buffer_size=8)
mapped = shuffled.map(lambda row: {"noise": random.random()}).filter(lambda row: row["id"] != 3)
for dataset, parts in [
    (plain, 3),
    (mapped.with_format("torch"), 3),
    (datasets.concatenate_datasets([plain, other]), 7),
    (plain.map(lambda row, index: {"id": index}, with_indices=True), 1),
    (shuffled.take(12), 1),
    (shuffled.skip(12), 1),
    (datasets.interleave_datasets([plain, other], [0.3, 0.7], seed=2), 1),
]:
    data = fl.iterable(dataset, stream=SMALL)
    assert len(data._pipeline.source.list_parts()) == parts
    assert on_all_ranks(data) == sorted(ids(dataset))

two_epochs = ids(run(fl.iterable(shuffled), epochs=2, **ALONE))
assert sorted(two_epochs[:30]) == sorted(two_epochs[30:]) and two_epochs[:30] != two_epochs[30:]
assert shuffled.epoch == 0
shuffled.set_epoch(1)
assert ids(run(fl.iterable(shuffled), **ALONE)) == two_epochs[30:]
for obj in (held_out := shuffled.take(12)), Wrapping(held_out):
    assert ids(run(fl.iterable(obj), epochs=2, **ALONE)) == ids(held_out) * 2

share = split_dataset_by_node(plain, get_rank(), 2)
assert ids(run(fl.iterable(share), **ALONE)) == ids(share)
for obj, message in [
    (Wrapping(share), "split_dataset_by_node"),
    (plain.shuffle(), "without a seed"),
]:
    with pytest.raises(fl.FeedlineError, match=message):
        run(fl.iterable(obj), uneven=True)

if get_rank():  # Its worker has this rank's variables, and no process group.
    both = [fl.iterable(each, stream=SMALL).map(dict) for each in (Dividing(), mapped)]
    data = fl.concat(both)
    options = {"rank": 1, "world_size": 4, "uneven": True, "epochs": 2}
    assert frozen(run(data, workers=1, **options)) == frozen(run(data, **options))
dist.barrier()
dist.destroy_process_group()
