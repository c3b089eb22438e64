"""fl.DataLoader against torch's own. DATALOADER_ROUNDS draws more arguments."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import json
import os
import pathlib
import pickle
import random
import sys
import threading
import time
import warnings
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from checks import refused, run_checks, take
from PIL import Image, ImageFile
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence
from torch.utils import data
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

import feedline as fl
from feedline.dataloader import objects
from feedline.dataloader import to_tensor as one_pass
from support import wait_until, worker_processes

warnings.filterwarnings("ignore", "This DataLoader will create")
Point = collections.namedtuple("Point", "x y")


def seen(value):
    """Equal for values of the same classes, layouts and bytes."""
    if isinstance(value, torch.Tensor):
        numbers = (
            value.to_dense() if value.is_sparse else value.as_subclass(torch.Tensor)
        ).tolist()
        return type(value), value.dtype, value.shape, numbers, seen(vars(value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), [(name, seen(part)) for name, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(seen, value)]
    return type(value), seen(vars(value)) if dataclasses.is_dataclass(value) else value


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def kill(loader):
    """One of its workers."""
    wait_until(lambda: not loader._crew.are_starting())
    max(worker_processes(), key=psutil.Process.create_time).kill()
    wait_until(lambda: loader._crew._runner.tally.lost)


class Table(data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if isinstance(index, list):  # From a batch sampler that is given as the sampler.
            return torch.tensor(index)
        views = [torch.full((2,), index), np.float32(index)]
        return {"views": views, "point": Point(index, index / 2), "name": f"n{index}"}


class Together(Table):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Counted(data.IterableDataset):
    """It shards itself unevenly, in either of the usual ways, and counts its own epochs."""

    def __init__(self, length):
        self.length, self.first, self.epoch = length, 0, 0

    def __iter__(self):
        info, self.epoch = data.get_worker_info(), self.epoch + 1
        own = range(self.first, self.length)[info.id :: info.id + 1] if info else range(self.length)
        return ((number, self.epoch) for number in own)


def start_at_own_number(worker):
    data.get_worker_info().dataset.first += worker


class Episodes:
    """It draws as it goes, from the global generators, and fills one list again and again."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        batch = []
        for _ in range(9):
            batch[:] = random.sample(range(self.length), 2)
            batch.append(int(torch.randint(self.length, ())))
            yield batch


class Eager(data.Sampler):
    def __init__(self, length):
        self.length, self.rng = length, np.random.default_rng(5)

    def __iter__(self):
        return iter(self.rng.permutation(self.length))


# The first cases have each choice of arguments once with workers, and once without.
WORKERS = dict(enumerate([1, 2, 1, 1, 2, 1, 1, 1, 2, 3, 1, 2, 3] + [0] * 13))


def drawn_arguments(case):
    draw = random.Random(case)
    length, count = draw.randint(3, 40), WORKERS.get(case, draw.choice([0, 0, 1, 2, 3]))
    generator = draw.choice([None, torch.Generator().manual_seed(case)])
    options = {"num_workers": count, "generator": generator}
    options["collate_fn"] = draw.choice([None, None, list, lambda rows: {"rows": rows}])
    if count:
        options["persistent_workers"] = draw.random() < 0.4
        options["prefetch_factor"] = draw.choice([None, 1, 5])
    size = draw.choice([None, 1, 3, 8])
    sizes = {"batch_size": size, "drop_last": bool(size) and draw.random() < 0.5}
    weights = [draw.random() for _ in range(length)]
    batches = data.BatchSampler(data.RandomSampler(range(length)), 4, False)
    choices = [
        sizes,
        {**sizes, "shuffle": True},
        {**sizes, "sampler": data.RandomSampler(range(length), True, 70, generator)},
        {**sizes, "sampler": data.WeightedRandomSampler(weights, 25, generator=generator)},
        {**sizes, "sampler": data.SubsetRandomSampler(range(1, length))},
        {**sizes, "sampler": data.DistributedSampler(range(length), 3, 1)},
        {**sizes, "sampler": Eager(length)},
        {"batch_sampler": [[0], [2, 1], [1, 1, 1]]},
        {"batch_sampler": Episodes(length), "prefetch_factor": options.get("prefetch_factor")},
        {"sampler": batches, "batch_size": None},
        *[{**sizes, "worker_init_fn": draw.choice([None, start_at_own_number])}] * 3,
    ]
    chosen = choices[case % len(choices)]
    kind = Counted if "worker_init_fn" in chosen else draw.choice([Table, Together])
    return {"dataset": kind(length), **options, **chosen}


class Copied(Episodes):
    """For torch's workers, which would see the list as it is when a thread gets to send it."""

    def __iter__(self):
        return map(list, super().__iter__())


def two_epochs(loader, first=0, draws=True):
    """With a draw of the trainer's own after each batch."""
    for epoch in range(first, 2):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, seen(batch), torch.rand(()).item() if draws else None


def with_states(case, draws):
    seed_all(case)
    loader = fl.DataLoader(**drawn_arguments(case))
    return [(step, saved(loader)) for step in two_epochs(loader, draws=draws)]


def any_arguments_give_torchs_batches():
    for case in range(26 * int(os.environ.get("DATALOADER_ROUNDS", "1"))):
        theirs = drawn_arguments(case)
        if is_lazy := isinstance(theirs.get("batch_sampler"), Episodes):
            theirs["batch_sampler"] = Copied(theirs["batch_sampler"].length)
        seed_all(case)
        expected = list(two_epochs(data.DataLoader(**theirs)))
        whole = with_states(case, draws=True)
        assert [step for step, _ in whole] == expected, (case, theirs)
        if is_lazy or (case % 3 == 0 and whole):
            # These two promise to resume only if the trainer leaves the generators alone.
            draws = not (is_lazy or isinstance(theirs["dataset"], Counted))
            resumes_anywhere(case, whole if draws else with_states(case, draws), draws)


def resumes_anywhere(case, whole, draws):
    seed_all(case + 1)
    stop, loader = random.Random(case).randrange(len(whole)), fl.DataLoader(**drawn_arguments(case))
    (epoch, *_), state = whole[stop]
    loader.load_state_dict(state)
    assert list(two_epochs(loader, epoch, draws)) == [step for step, _ in whole[stop + 1 :]], case


# Three ordinary scripts. Each takes the class that it would import, and returns its loader.


class Pictures(data.Dataset):
    def __init__(self):
        self.images, self.labels = torch.rand(300, 3, 12, 12), torch.arange(300) // 270
        self.transform = v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip()])
        self.rng = np.random.default_rng()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.transform(self.images[index]) * random.random() + self.rng.random()
        return image + np.random.rand(), self.labels[index]


def weighted_sampling(loader_class, **options):
    dataset = Pictures()
    weights = 1 / dataset.labels.bincount()[dataset.labels]
    return loader_class(dataset, 4, sampler=data.WeightedRandomSampler(weights, 80), **options)


class Scenes(data.Dataset):
    flip = v2.RandomHorizontalFlip()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        image = tv_tensors.Image(torch.full((3, 6, 4 + index), index, dtype=torch.uint8))
        corners = torch.tensor([[0, 0, 2, 3]] * (index % 3)).reshape(-1, 4)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.shape[1:])
        return self.flip(image, {"boxes": boxes, "labels": torch.arange(len(boxes)), "id": index})


def detection(loader_class, **options):
    return loader_class(
        Scenes(), 2, shuffle=True, collate_fn=lambda rows: tuple(zip(*rows, strict=True)), **options
    )


class Lines(data.IterableDataset):
    package = v2  # A service imports anew for each set of packages, so all here have the same.

    def __iter__(self):
        info, buffer = data.get_worker_info(), []
        with open(os.path.join(HERE, "lines.txt")) as file:
            for number, line in enumerate(file):
                if number % info.num_workers == info.id:
                    buffer.append(torch.tensor(list(line.encode())))
                if len(buffer) > 5:
                    yield buffer.pop(random.randrange(5))
        yield from buffer


def iterable_text(loader_class, **options):
    pathlib.Path("lines.txt").write_text("".join(f"line {n**3}\n" for n in range(123)))
    return loader_class(Lines(), 4, collate_fn=lambda r: pad_sequence(r, True), **options)


HERE = os.getcwd()


def ordinary_scripts(service):
    def made(script, loader_class=fl.DataLoader, **options):
        seed_all(1)
        return script(loader_class, **{"num_workers": 2, **options})

    def epochs(loader):
        return [seen(batch) for _ in range(2) for batch in loader]

    for script, undrawn in [
        (weighted_sampling, lambda batch: batch[1]),
        (detection, lambda batch: [target["id"] for target in batch[1]]),
        (iterable_text, lambda batch: batch),  # Even its draws are torch's.
    ]:
        expected = [seen(undrawn(batch)) for batch in made(script, data.DataLoader)]
        loader = made(script)
        whole = [batch for _ in range(2) for batch in loader]
        assert [seen(undrawn(batch)) for batch in whole[: len(expected)]] == expected
        whole = [*map(seen, whole)]
        assert whole[: len(expected)] != whole[len(expected) :]

        loader = made(script)
        head = [*map(seen, take(batches := iter(loader), 1))]
        kill(loader)
        head += map(seen, take(batches, 2))
        state = saved(loader)
        assert [*head, *map(seen, batches), *map(seen, loader)] == whole

        loader = made(script, service=service)
        seed_all(2)
        loader.load_state_dict(state)
        assert epochs(loader) == whole[3:]
        loader.close()
        if script is not iterable_text:
            assert epochs(made(script, num_workers=0)) == whole


@dataclasses.dataclass
class Holder:
    value: object

    def factor(self):
        return FACTOR[0]


FACTOR = [1]


class Side(enum.Enum):
    LEFT = 1


class OddError(Exception):
    pass


def things(kind):
    large = torch.arange(60_000).reshape(2, 3, 100, 100).float()
    plain = [
        large.bfloat16().contiguous(memory_format=torch.channels_last),
        [large[:, ::2], torch.tensor(True), torch.empty(0, 4), torch.ones(2, dtype=torch.cfloat)],
        data.default_collate([large[0], large[1]]),
        {(1, 2): np.arange(9000.0), "set": {1}, "size": large.shape, 3: np.str_("a"), 4: 2**70},
        collections.OrderedDict(path=pathlib.Path("a"), side=Side.LEFT, point=Point(1, np.int8(2))),
        tv_tensors.Mask(torch.ones(2, 2)),
        pack_sequence([torch.ones(3, 1), torch.ones(2, 1)]),
    ]
    if kind == "error":
        raise OddError("of its own")
    if kind == "stop":
        raise StopIteration
    return plain if kind == "plain" else Holder([plain, torch.eye(2).to_sparse(), np.array(["a"])])


def objects_arrive_and_a_service_can_send_only_data(service):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (os.path.join(HERE, "sprung"),)

    def made(kind):
        return Trap() if kind == "trap" else things(kind)

    def loop(*kinds, **options):
        return iter(fl.DataLoader(kinds, None, collate_fn=made, **options))

    batches = loop("plain", "error", "stop", "other", num_workers=1)
    assert seen(plain := next(batches)) == seen(things("plain"))
    assert plain[0].is_contiguous(memory_format=torch.channels_last)
    assert type(plain[-1]) is PackedSequence
    with pytest.raises(OddError, match=r"(?s)worker process 0.*in things.*of its own"):
        next(batches)
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(batches)
    assert seen(holder := next(batches)) == seen(things("other"))
    FACTOR[0] = 2
    assert holder.factor() == 2  # The class still has its own methods.

    batches = loop("plain", "trap", "other", "error", service=service)
    assert seen(next(batches)) == seen(things("plain"))
    for name in ("Trap", "Holder"):
        with refused(f"{name}.*trust_service=True"):
            next(batches)
    with pytest.raises(Exception, match="OddError: of its own"):
        next(batches)
    del batches
    trusting = loop("other", service=service, trust_service=True)
    assert seen(next(trusting)) == seen(things("other"))
    # What a worker that does not keep to the rules could send.
    for answer in [
        ("pickle", (pickle.dumps(Trap()), [])),
        ("error", (("pickle", (pickle.dumps(Trap()), [])), "", "")),
        ("tree", ("object", ("", "subprocess", "Popen"), [["mkdir", "sprung"]])),
        ("tree", ("object", ("", "os", "mkdir"), ["sprung"])),
        ("tree", ("object", ("", "this", "s"), [])),
        ("tree", ("converted", "eval", "1")),
    ]:
        with refused("A worker has sent"):
            objects.unpacked(answer, is_trusted=False)
    assert not os.path.exists("sprung") and "this" not in sys.modules


def check_against_torch_and_on_a_service():
    """Importing torchvision takes longest, so the service and this process each do it once."""
    with fl.Service(workers=1) as service:
        loader = detection(fl.DataLoader, service=service.address)
        waiting = iter(loader)  # The service makes its imports meanwhile.
        detection(fl.DataLoader, num_workers=1)  # Its forker also serves plain torch.
        any_arguments_give_torchs_batches()
        next(waiting)
        loader.close()
        ordinary_scripts(service.address)
        objects_arrive_and_a_service_can_send_only_data(service.address)


def check_workers_have_numbers_and_the_scripts_settings():
    class Reporting(data.Dataset):
        numbers, epoch = (), 0

        def __len__(self):
            return 30

        def __getitem__(self, index):
            wait_until(lambda: all(os.path.exists(f"{HERE}/began {n}") for n in (0, 1)))
            assert self.numbers == (data.get_worker_info().id,)
            self.buffer[:] = index
            return self.buffer, self.mapped[index], self.epoch, ImageFile.LOAD_TRUNCATED_IMAGES

    def begin(number):
        data.get_worker_info().dataset.numbers += (number,)
        pathlib.Path(HERE, f"began {number}").touch()

    np.save("mapped.npy", np.arange(100))
    dataset = Reporting()
    dataset.buffer, dataset.mapped = torch.zeros(20_000), np.load("mapped.npy", mmap_mode="r")[5::2]
    loader = fl.DataLoader(dataset, None, num_workers=2, worker_init_fn=begin)
    with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True):
        for dataset.epoch in (0, 1):
            got = [(*buffer.unique().tolist(), *rest) for buffer, *rest in list(loader)]
            assert got == [(n, 5 + 2 * n, dataset.epoch, True) for n in range(30)]
        assert all("mapped.npy" in str(worker.memory_maps()) for worker in worker_processes())
        pairs = zip(loader, loader, strict=True)
        assert [(a[1], b[1]) for a, b in pairs] == [(n, n) for n in range(5, 65, 2)]
        assert len(copy.deepcopy(loader)) == 30
    gc.disable()
    del loader, pairs
    wait_until(lambda: not worker_processes())
    gc.enable()


def check_what_cannot_be_made_again_is_refused():
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(lambda: os.urandom(8), None)

    loader = fl.DataLoader(Unseeded(), 2, num_workers=1)
    take(batches := iter(loader), 5)
    state = saved(loader)
    kill(loader)
    with refused("Worker 0 was lost, and its successor got other batches"):
        take(batches, 10_000)
    loader.load_state_dict(state)
    with refused("first 5 batches are not those"):
        iter(loader)

    loader = fl.DataLoader(Table(9), batch_sampler=Episodes(9))
    for _ in take(batches := iter(loader), 1):
        random.random()
    take(batches, 3)
    loader.load_state_dict(saved(loader))
    with refused("needs a generator of its own"):
        iter(loader)
    other = fl.DataLoader(Table(9), 2)
    other.load_state_dict(saved(loader))
    with refused("this has batch_size=2 and 5 batches"):
        iter(other)
    for state in ({}, None, {"places": "[", "version": 1}, {"places": "", "version": 2}):
        with refused("not the state of a DataLoader|has version 2"):
            other.load_state_dict(state)
    with refused("dataset or a function cannot be sent.*num_workers=0"):
        iter(fl.DataLoader([threading.Lock()], num_workers=1))
    with refused("fl.Loader"):
        fl.DataLoader(fl.source([1]))
    with pytest.raises(ValueError, match="mutually exclusive"):
        fl.DataLoader([1], shuffle=True, sampler=[0])


def check_a_state_from_between_epochs_begins_the_next():
    for stop in (0, 1):
        seed_all(3)
        loader = fl.DataLoader(range(20), 4, shuffle=True)
        for _ in range(stop):
            list(loader)
        state, expected = saved(loader), seen(list(loader))
        loader = fl.DataLoader(range(20), 4, shuffle=True)
        loader.load_state_dict(state)
        assert seen(list(loader)) == expected


def check_a_validation_loaders_state_does_not_rewind_the_training():
    """Each step draws, as dropout does."""

    def run(loaders, first):
        for number in range(first, 6):
            for batch in loaders[number % 2]:
                yield number, batch.tolist(), torch.rand(()).item(), [*map(saved, loaders)]
            yield number + 1, None, None, [*map(saved, loaders)]

    def made():
        return [fl.DataLoader(range(6), 2, shuffle=is_training) for is_training in (True, False)]

    seed_all(4)
    whole = list(run(made(), 0))
    for stop, (number, _, _, states) in enumerate(whole[:16]):
        seed_all(5)
        for loader, state in zip(loaders := made(), states, strict=True):
            loader.load_state_dict(state)
        assert [s[:3] for s in run(loaders, number)] == [s[:3] for s in whole[stop + 1 :]], stop


def check_an_iterable_with_no_workers_follows_the_trainers_seeds():
    """Ranks that shuffle alike and then take a share each would otherwise overlap."""

    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return zip(random.sample(range(12), 12), np.random.permutation(12), strict=True)

    def epochs(torchs_seed):
        seed_all(0)
        torch.manual_seed(torchs_seed)
        loader = fl.DataLoader(Shuffled(), 4)
        head = take(batches := iter(loader), 1)
        return saved(loader), seen([*head, *batches, *loader])[1]

    state, whole = epochs(1)
    assert epochs(2)[1] == whole and whole[:3] != whole[3:]
    (loader := fl.DataLoader(Shuffled(), 4)).load_state_dict(state)
    assert seen([*loader, *loader])[1] == whole[1:]
    before = random.getstate()
    list(fl.DataLoader(Counted(5)))
    assert random.getstate() == before


def check_to_tensor_and_normalize_give_torchvisions_bytes():
    noise = np.random.default_rng(0).integers(256, size=(37, 51, 3), dtype=np.uint8)
    picture, to_tensor = Image.fromarray(noise), transforms.ToTensor()
    usual = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    cases = [
        (picture, [transforms.CenterCrop((30, 17)), to_tensor, usual]),
        (picture, [to_tensor, transforms.Normalize((0.5,), (3,), inplace=True)]),
        (picture, [to_tensor, transforms.Normalize(0.1, 0.3)]),
        (picture.convert("L"), [to_tensor, transforms.Normalize([0.1], [0.3])]),
        (noise, [to_tensor, usual]),
        (picture, [to_tensor]),
        (picture.crop((0, 0, 1, 1)), [to_tensor, usual]),
        (picture, [to_tensor, transforms.Normalize([[[0.1]], [[0.2]], [[0.3]]], [1])]),
    ]

    def doubled(function):
        return functools.wraps(function)(lambda *arguments: 2 * function(*arguments))

    def replaced(owner, name):
        return mock.patch.object(owner, name, doubled(getattr(owner, name)))

    def centre(module, inputs, output):
        return output - output.mean() if torch.is_tensor(output) else output

    interferences = [
        lambda normalize: contextlib.nullcontext(),
        lambda normalize: normalize.register_forward_hook(centre),
        lambda normalize: torch.nn.modules.module.register_module_forward_hook(centre),
        lambda normalize: replaced(normalize, "forward"),
        lambda normalize: replaced(transforms.ToTensor, "__call__"),
        lambda normalize: replaced(transforms.functional, "to_tensor"),
    ]
    cases = [(*case, 0) for case in cases] + [(*cases[0], n) for n in range(1, len(interferences))]

    def made(case):
        image, steps, number = case
        with interferences[number](steps[-1]):
            tensor = transforms.Compose(steps)(image)
        return tensor.numpy().tobytes(), tensor.shape, tensor.stride(), tensor.dtype

    def on_worker(case):
        with mock.patch.object(one_pass, "_tables", wraps=one_pass._tables) as tables:
            return made(case), tables.called

    got = list(fl.DataLoader(cases, None, num_workers=1, collate_fn=on_worker))
    assert got == [(made(case), n < 2) for n, case in enumerate(cases)]


def check_timeout_and_pinning():
    class Pinnable(Holder):
        def pin_memory(self):
            return "pinned", self.value

    with pytest.raises(RuntimeError, match=r"timed out after 0\.1 seconds"):
        list(fl.DataLoader([60], None, num_workers=1, collate_fn=time.sleep, timeout=0.1))
    loader = fl.DataLoader(range(30), None, num_workers=1, collate_fn=Pinnable, pin_memory=True)
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        assert next(iter(loader)) == Pinnable(0)
    with mock.patch.object(torch, "accelerator") as accelerator:
        assert list(loader) == [("pinned", number) for number in range(30)]
    assert accelerator.set_device_index.called


run_checks(globals())
