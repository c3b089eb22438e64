import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import join_ranks, local, run_checks, take
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning_model import fit, saving

from support import ids, number_files, number_stream, numbers, run

RANK = join_ranks()
(folder := Path(f"files{RANK}")).mkdir()
INDEXED = numbers(16).shuffle().batch(global_size=4)
STREAM = number_stream(number_files(folder, [9, 11, 7, 8])).shuffle().repeat()
STREAM = STREAM.batch(global_size=4).take(4)
warnings.filterwarnings("error", message=".*(starts again|discards|read again)")


def saved(data, key, name):
    loader = local(data)
    first = take(loader, 2)
    dcp.save({key: loader}, checkpoint_id=name)
    return first


def check_one_key_serves_indexed_data_on_any_number_of_ranks():
    first = saved(INDEXED, "loader", "indexed")
    same, alone = local(INDEXED), local(INDEXED, rank=0, world_size=1)
    for loader in (same, alone):
        dcp.load({"loader": loader}, checkpoint_id="indexed")
    assert ids(first + list(same)) == ids(run(INDEXED))
    assert ids(alone) == ids(run(INDEXED, rank=0, world_size=1))[2:]


def check_a_stream_under_one_key_replays_and_says_so():
    first, loader = saved(STREAM, "loader", "merged"), local(STREAM)
    with warnings.catch_warnings(record=True, action="always") as caught:
        dcp.load({"loader": loader}, checkpoint_id="merged")
    assert ids(first + list(loader)) == ids(run(STREAM))
    warned = [None, None]
    dist.all_gather_object(warned, any("read again" in str(each.message) for each in caught))
    assert sorted(warned) == [False, True]


def check_a_stream_under_a_key_for_each_rank_resumes_at_once():
    first, loader = saved(STREAM, f"loader{RANK}", "apart"), local(STREAM)
    dcp.load({f"loader{RANK}": loader}, checkpoint_id="apart")
    assert ids(first + list(loader)) == ids(run(STREAM))
    alone = local(STREAM, rank=0, world_size=1)
    states = {f"loader{rank}": alone.state_dict() for rank in range(2)}
    dcp.load(states, checkpoint_id="apart")
    alone.load_state_dict(list(states.values()))
    halves = [ids(run(STREAM, rank=rank, world_size=2)) for rank in range(2)]
    assert ids(alone) == [left + right for left, right in zip(*halves, strict=True)][2:]


def check_lightning():
    def fit_on_ranks(data, **options):
        ranks = {"strategy": "ddp", "devices": 2, "plugins": [TorchElasticEnvironment()]}
        return fit(local(data, to="torch"), **ranks, **options).trained

    for name, data in {"first": INDEXED, "second": STREAM}.items():
        whole = fit_on_ranks(data, callbacks=saving(name, every_n_train_steps=5))
        assert whole == ids(run(data, epochs=3))
        # Lightning keeps only rank 0's state.
        is_lost = data is STREAM and RANK
        with pytest.warns(UserWarning, match="read again") if is_lost else nullcontext():
            assert fit_on_ranks(data, resume=f"{name}/step=5.ckpt") == whole[5:]


run_checks(globals())
dist.barrier()
dist.destroy_process_group()
