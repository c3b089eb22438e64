"""Run on two ranks, it saves. Run then on three, it goes on. Any replay is an error."""

import json
import os
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from checks import join_ranks, local, refused, run_checks, take
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning_model import fit, saving

import feedline as fl
from frozen import test_loader_states as released
from support import counter, ids, number_files, number_stream, numbers, run

RANK, ALONE = join_ranks(f"store{os.environ['WORLD_SIZE']}"), {"rank": 0, "world_size": 1}
(FILES := Path(f"files{RANK} of {dist.get_world_size()}")).mkdir()
PATHS = number_files(FILES, [9, 11, 7, 8, 10, 6])
ENDLESS = number_stream(PATHS, lanes=6).shuffle().repeat().batch(global_size=6)
PACKED = numbers(50).map(lambda sample: {"id": [sample["id"]] * (1 + sample["id"] % 4)})
PACKED = PACKED.shuffle().repeat().pack("id", 3)
DATA = {
    "indexed": numbers(24).shuffle().batch(global_size=6),
    "lanes": ENDLESS.take(4),
    "packed": PACKED.batch(global_size=6).take(4),
}
warnings.filterwarnings("error", message=".*read again")
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def from_all(value):
    dist.all_gather_object(every := [None] * dist.get_world_size(), value)
    return every


def joined(own):
    """The global batches."""
    return [np.concatenate(parts).tolist() for parts in zip(*from_all(own), strict=True)]


def whole(data, epochs=1):
    return ids(run(data, epochs=epochs, **ALONE))


class Nested:
    def __init__(self, *loaders):
        self.loaders = loaders

    def state_dict(self):
        return {"data": [each.state_dict() for each in self.loaders], "stream": "something else"}

    def load_state_dict(self, state):
        for loader, own in zip(self.loaders, state["data"], strict=True):
            loader.load_state_dict(own)


def with_dcp(name, data, resumes):
    loader, inner = local(data), local(data)
    if not resumes:
        take(loader, 2), take(inner, 1)
        dcp.async_save(
            {"loader": loader, "app": Nested(inner, loader)}, checkpoint_id=name
        ).result()
        return
    dcp.load({"loader": loader, "app": Nested(inner, local(data))}, checkpoint_id=name)
    assert joined(ids(loader)) == whole(data)[2:]
    assert joined(ids(inner)) == whole(data)[1:]


def with_accelerate(name, data, resumes):
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(loader := local(data))
    if resumes:
        accelerator.load_state(name)
        assert joined(ids(loader)) == whole(data)[2:]
        return
    take(batches := iter(loader), 1)
    if RANK == 0:  # It must not wait for the others.
        accelerator.save_state(f"{name} first")
    take(batches, 1)
    accelerator.save_state(name)


def with_lightning(name, data, resumes):
    def trained(**options):
        ranks = {"strategy": "ddp", "devices": dist.get_world_size()}
        plugins = [TorchElasticEnvironment()]
        return joined(fit(local(data, to="torch"), plugins=plugins, **ranks, **options).trained)

    if not resumes:
        callbacks = saving(name, every_n_train_steps=5) + saving(f"{name} ends")
        assert trained(callbacks=callbacks) == whole(data, 3)
        return
    assert trained(resume=f"{name}/step=5.ckpt") == whole(data, 3)[5:]
    assert trained(resume=f"{name} ends/step=8.ckpt") == whole(data, 3)[8:]


class Trainer(fl.TrainerMixin, transformers.Trainer):
    pass


def trainer_for(model, folder="out", **given):
    options = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **options, **given.pop("options", {}))
    return Trainer(model, arguments, **given)


class Noting(torch.nn.Linear):
    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": super().forward(id.float().reshape(-1, 1)).mean()}


def with_trainer(name, data, resumes):
    (model := Noting(1, 1)).seen = []
    loader = local(data.map(lambda batch: {"id": batch["id"]}), to="torch")
    options = {"num_train_epochs": 2, "save_steps": 100 if resumes else 5}
    trainer = trainer_for(model, name, train_dataset=loader, options=options)
    trainer.train(f"{name}/checkpoint-5" if resumes else None)
    assert joined(model.seen) == whole(data, 2)[5 * resumes :]


def model_of(kind):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 64}
    return kind(kind.config_class(num_hidden_layers=1, initializer_range=0.5, **sizes)).eval()


def document(sample):
    return {"input_ids": (np.arange(2 + sample["id"] * 7 % 11) + sample["id"]) % 64}


def check_each_token_counts_once():
    model = model_of(transformers.LlamaForCausalLM)
    rows = numbers(13).map(document).pack("input_ids", 13)
    (batch,) = run(rows.batch(99).map(fl.text.causal_lm()), to="torch", **ALONE)
    labels, loss = batch["labels"], model(**batch).loss.item()
    assert len(labels) == 7  # So the last step leaves some rank with nothing but filler.
    padded = rows.batch(2, remainder="pad").map(fl.text.causal_lm())
    loaders = {"padded": local(padded, to="torch"), "copies": local(padded, to="torch", **ALONE)}
    metrics = trainer_for(model, eval_dataset=loaders).evaluate()
    assert all(abs(metrics[f"eval_{name}_loss"] - loss) < 1e-5 for name in loaders), (metrics, loss)
    assert np.array_equal(trainer_for(model).predict(loaders["padded"]).label_ids, labels)

    # Here the ranks take different numbers of steps, and the third takes none.
    files = number_files(FILES, [9, 3, 0])
    stream = number_stream(files).map(document).batch(2, pad={"input_ids": 0})

    def labelled(batch):
        tokens, lengths = batch["input_ids"], batch["input_ids_length"]
        is_token = np.arange(tokens.shape[1]) < lengths[:, None]
        return {"input_ids": tokens, "labels": np.where(is_token, tokens, -100)}

    alone = [torch.tensor(document({"id": n})["input_ids"])[None] for n in range(12)]
    weights = [tokens.shape[1] - 1 for tokens in alone]
    loss = np.average([model(each, labels=each).loss.item() for each in alone], weights=weights)
    loader = local(stream.map(labelled), to="torch", uneven=True)
    for _ in range(2):
        assert abs(trainer_for(model).evaluate(loader)["eval_loss"] - loss) < 1e-5


def check_each_row_counts_once():
    model, calls = model_of(transformers.BertForSequenceClassification), []
    data = numbers(7).map(lambda s: {"input_ids": [s["id"], 9], "labels": s["id"] % 2})
    expected = model(**run(data.batch(7), to="torch", **ALONE)[0])

    def note(result, compute_result=True):
        calls.append((result.predictions, result.losses, compute_result))
        return {}

    padded = data.batch(2, remainder="pad")
    for in_batches in (False, True):
        calls.clear()
        options = {"batch_eval_metrics": in_batches, "include_for_metrics": ["loss"]}
        trainer = trainer_for(model, compute_metrics=note, options=options)
        metrics = trainer.evaluate(local(padded, to="torch"))
        logits, losses, ends = zip(*calls, strict=True)
        assert abs(metrics["eval_loss"] - expected.loss) < 1e-5
        assert np.allclose(np.concatenate(logits), expected.logits.detach(), atol=1e-5)
        assert len(np.concatenate(losses)) == 7 and ends == (False,) * (len(ends) - 1) + (True,)
    with refused("__valid__ has been removed"):
        unmarked = padded.map(lambda batch: (batch.pop("__valid__"), batch)[1])
        trainer.evaluate(local(unmarked, to="torch"))
    with refused("would never end"):
        trainer.evaluate(local(data.repeat().batch(2), to="torch"))
    with refused("would not be evaluated once"):
        trainer.evaluate(local(padded, to="torch", rank=0, world_size=2))
    with refused("to='torch'"):
        trainer.evaluate(local(padded))


def check_distributed_checkpoints_of_the_release_open():
    """Their states have other keys than a fresh loader's."""
    entries = json.loads(released.STATES.read_text())
    case = ["pack", "endless pack", "packed mix of endless parts"][RANK]
    loaders, keys = released.ranks(case, None, 2), ["first", "second"]
    for act, values in (dcp.save, entries[case]["states"]), (dcp.load, loaders):
        act(dict(zip(keys, values, strict=True)), checkpoint_id=case, no_dist=True)
    found = released.advance(map(released.endlessly, loaders), released.STEPS_AFTER)
    assert found == entries[case]["batches"]


def check_a_distributed_checkpoint_that_lists_its_ranks_lanes_opens():
    """The sample has the keys of two ranks, as `dcp.save` merged them."""
    saved = json.loads(released.STATES.with_name("distributed_checkpoint.v2.json").read_text())
    dcp.save({"loader": saved}, checkpoint_id=(name := f"listed{RANK}"), no_dist=True)
    for loader in (loaders := released.ranks("lanes", None, 2)):
        dcp.load({"loader": loader}, checkpoint_id=name, no_dist=True)
    found = released.advance(map(released.endlessly, loaders), released.STEPS_AFTER)
    assert found == json.loads(released.STATES.read_text())["lanes"]["batches"]


def check_hosts_share_a_measuring_pass():
    """Each process has a cache of its own, as on a host of its own."""
    noting, notes = counter(Path("measured"))

    def unless_13(sample):
        assert sample["id"] != 13
        return sample

    data = numbers(70).map(unless_13).map(noting).map(document).pack("input_ids", 9)
    data = data.batch(global_size=6, remainder="pad")
    with mock.patch.dict(os.environ, FEEDLINE_CACHE=str(FILES.absolute() / "cache")):
        len(loader := local(data, on_error="replace"))
        dist.barrier()
        assert notes() == [n for n in range(70) if n != 13]
        dist.barrier()
        states = from_all(loader.state_dict())
    assert states == [local(data, on_error="replace", **ALONE).state_dict()] * len(states)
    with refused("sample 13"):  # Whichever rank meets it first, none is left waiting.
        len(local(data))


RESUMES = dist.get_world_size() == 3
for check in (with_dcp, with_accelerate, with_lightning, with_trainer):
    for kind, data in DATA.items():
        if kind == "lanes" and check in (with_lightning, with_trainer):
            continue  # They are slow, and treat all streams alike.
        print(name := f"{check.__name__} {kind}", flush=True)
        check(name, data, RESUMES)
if RESUMES:
    run_checks(globals())
dist.barrier()
dist.destroy_process_group()
