"""fl.DataLoader on two ranks: by itself, and under Lightning, accelerate and Trainer."""

import logging
import os
import warnings

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from checks import join_ranks, refused, run_checks, take
from torch.utils import data

import feedline as fl

RANK = join_ranks()
warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def listed(batches):
    return [batch.tolist() for batch in batches]


def of_rank_0(value):
    dist.broadcast_object_list(values := [value])
    return values[0]


class OwnShare(data.IterableDataset):
    def __iter__(self):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return iter(range(rank, 24, size))


class Everything(data.IterableDataset):
    def __iter__(self):
        return iter(range(24))


class Model(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.layer, self.make, self.seen = torch.nn.Linear(1, 1), make, []

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.layer(batch[:, None].float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def fitted(make, folder=None, checkpoint=None, datamodule=None):
    torch.manual_seed(RANK)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        callbacks=[saving] if folder else [],
        enable_checkpointing=bool(folder),
        **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
    )
    trainer.fit(model := Model(make), ckpt_path=checkpoint, datamodule=datamodule)
    return model.seen


def check_a_lightning_data_module_with_workers():
    """It comes first, so that the class is made while Lightning is recording arguments."""

    class Numbers(lightning.LightningDataModule):
        def collate(self, rows):
            return torch.tensor(rows)

        def train_dataloader(self):
            options = {"collate_fn": self.collate, "num_workers": 1, "trust_service": True}
            return fl.DataLoader(range(24), 4, shuffle=True, **options)

    whole = fitted(None, "module", datamodule=(module := Numbers()))
    assert module.trainer.train_dataloader.trust_service
    assert whole == fitted(lambda: data.DataLoader(range(24), 4, shuffle=True))
    assert fitted(None, None, "module/step=3.ckpt", Numbers()) == whole[3:]


def check_lightning():
    for name, make in {
        "map": lambda kind: kind(range(24), 4, shuffle=True),
        "iterable": lambda kind: kind(OwnShare(), 4),
    }.items():
        whole = fitted(lambda make=make: make(fl.DataLoader), name)
        assert len(whole) == 9 and whole == fitted(lambda make=make: make(data.DataLoader))
        for step in (4, 6):
            tail = fitted(lambda make=make: make(fl.DataLoader), None, f"{name}/step={step}.ckpt")
            assert tail == whole[step:], (name, step, tail, whole)


def check_ranks_are_left_to_the_sampler_and_the_dataset():
    def made(**options):
        return fl.DataLoader(range(24), 3, **options)

    assert list(fl.DataLoader(OwnShare(), None, num_workers=1)) == [*range(RANK, 24, 2)]
    torch.manual_seed(RANK)
    sampler = data.DistributedSampler(range(24))
    whole = listed(data.DataLoader(range(24), 3, sampler=sampler))
    head = listed(take(loader := made(sampler=sampler), 1))
    (resumed := made(sampler=sampler)).load_state_dict(of_rank_0(loader.state_dict()))
    assert head + listed(resumed) == whole

    take(loader := made(shuffle=True), 1)
    loader.load_state_dict(of_rank_0(loader.state_dict()))
    if RANK:
        with refused("state of rank 0"):
            iter(loader)


def check_accelerate():
    accelerator = Accelerator(cpu=True)

    def prepared(kind, dataset, **options):
        torch.manual_seed(0)
        return accelerator.prepare(kind(dataset, 2, **options))

    for dataset, options in [(range(22), {"shuffle": True}), (Everything(), {})]:
        theirs = prepared(data.DataLoader, dataset, **options)
        assert type(theirs.base_dataloader) is data.DataLoader
        whole = listed(theirs)
        assert listed(ours := prepared(fl.DataLoader, dataset, num_workers=1, **options)) == whole
        assert type(ours.base_dataloader) is fl.DataLoader
        ours = prepared(fl.DataLoader, dataset, **options)
        assert type(accelerator.skip_first_batches(ours, 2).base_dataloader) is fl.DataLoader
        for step, _ in enumerate(ours):
            state = ours.state_dict() if step == 1 else None if step == 0 else state  # noqa: F821
        (ours := prepared(fl.DataLoader, dataset, **options)).load_state_dict(state)
        assert listed(ours) == whole[2:]


def check_trainer():
    class Recording(torch.nn.Linear):
        def forward(self, x):
            seen.append(x.tolist())
            return {"loss": super().forward(x[:, None].float()).sum()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            rows = [{"x": number} for number in range(24)]
            return self.accelerator.prepare(kind(rows, 3, shuffle=True))

    def trained(checkpoint=None):
        quiet = {"disable_tqdm": True, "report_to": [], "logging_strategy": "no"}
        arguments = transformers.TrainingArguments(
            "trainer", num_train_epochs=2, save_steps=5, use_cpu=True, **quiet
        )
        seen.clear()
        Trainer(Recording(1, 1), arguments).train(checkpoint)
        dist.barrier()
        return seen.copy()

    seen, kind = [], data.DataLoader
    whole, kind = trained(), fl.DataLoader
    assert len(whole) == 8 and trained() == whole
    assert trained("trainer/checkpoint-5") == whole[5:]


run_checks(globals())
os._exit(0)  # Gloo's threads may abort a process that ends normally.
