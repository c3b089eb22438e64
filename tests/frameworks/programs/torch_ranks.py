import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import join_ranks, local, refused, run_checks, take
from lightning import Callback
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_model import fit, saving
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import feedline as fl
from feedline.core import machine
from support import ids, number_files, number_stream, numbers, run

RANK = join_ranks()
(folder := Path(f"files{RANK}")).mkdir()
INDEXED = numbers(16).shuffle().batch(global_size=4)
STREAM = number_stream(number_files(folder, [9, 11, 7, 8])).shuffle().repeat()
STREAM = STREAM.batch(global_size=4).take(4)
warnings.filterwarnings("error", message=".*read again")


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


def check_a_seed_for_each_rank_is_refused():
    data = numbers(22).shuffle().batch(1)
    assert len(local(data, seed=1)) == len(local(data, seed=2)) == 11
    assert len(local(numbers(22).batch(1), seed=RANK)) == 11
    if RANK == 0:
        len(local(data, seed=5))
    dist.barrier()
    if RANK == 1:
        with pytest.raises(fl.FeedlineError, match="seed=6 on rank 1, and seed=5"):
            len(local(data, seed=6))


def check_a_stream_under_one_key_resumes_at_once_with_a_lane_for_each_old_rank():
    first = saved(STREAM, "loader", "one")
    same, alone = local(STREAM), local(STREAM, rank=0, world_size=1)
    for loader in (same, alone):
        dcp.load({"loader": loader}, checkpoint_id="one")
    assert ids(first + list(same)) == ids(run(STREAM))
    halves = [ids(run(STREAM, rank=rank, world_size=2)) for rank in range(2)]
    assert ids(alone) == [left + right for left, right in zip(*halves, strict=True)][2:]


def check_a_checkpoint_with_one_ranks_state_replays_and_says_so():
    first, loader = take(old := local(STREAM), 2), local(STREAM)
    dcp.save({"loader": old.state_dict()}, checkpoint_id="merged")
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
        assert fit_on_ranks(data, resume=f"{name}/step=5.ckpt") == whole[5:]


def check_lightnings_ranks_divide_the_host():
    class Counting(Callback):
        def on_train_start(self, *_):
            memories.append(machine.rank_memory())

    memories, ranks = [], {"strategy": "ddp", "devices": 2, "plugins": [TorchElasticEnvironment()]}
    with mock.patch("feedline.core.launchers._group", return_value=(2, "another-host")):
        with mock.patch.object(machine, "local_ranks", return_value=(1, "")):
            whole = machine.rank_memory()
        fit(local(INDEXED, to="torch"), callbacks=[Counting()], max_steps=1, **ranks)
    assert memories == [whole // 2]


def check_a_trainer_of_one_device_is_not_given_a_share():
    with refused("one device.*2 ranks.*rank=0 and world_size=1"):
        fit(local(INDEXED, to="torch"), devices=1)
    whole = fit(local(INDEXED, to="torch", rank=0, world_size=1), devices=1, max_steps=1)
    assert len(whole.trained[0]) == 4


def check_the_stages_of_deepspeeds_pipeline_get_the_same_rows():
    """Against a stand-in. The first stage takes a batch's inputs, and the last its labels."""
    layout = SimpleNamespace(get_data_parallel_rank=int, get_data_parallel_world_size=lambda: 1)
    len(early := local(INDEXED))
    with mock.patch.dict(sys.modules, {"deepspeed.utils.groups": SimpleNamespace(mpu=layout)}):
        assert ids(run(INDEXED)) == ids(run(INDEXED, rank=0, world_size=1))
        with refused("DeepSpeed's engine now says 0 of 1"):
            iter(early)
        with refused("DeepSpeed's engine several processes.*rank=0 and world_size=1"):
            run(INDEXED, rank=RANK, world_size=2)
        layout.initialize_sequence_parallel = None
        assert ids(run(INDEXED)) == ids(early)


def check_an_uneven_stream_refuses_the_state_of_another_rank():
    data = number_stream(number_files(folder, [3, 11])).batch(2)
    loader, resumed = local(data, uneven=True), local(data, uneven=True)
    take(loader, 1 + 3 * RANK)
    states = [None, None]
    dist.all_gather_object(states, loader.state_dict())
    with refused("another rank's state.*all ranks' states"):
        resumed.load_state_dict(states[1 - RANK])


# These come last, since their meshes stay.


def check_tensor_parallelism_on_a_mesh_without_names_is_refused():
    mesh = init_device_mesh("cpu", (2,))
    sharded = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)
    assert sharded and len(run(INDEXED)[0]["id"]) == 2
    layer = parallelize_module(torch.nn.Linear(2, 2), mesh, ColwiseParallel())
    with refused("one of 2 in a mesh that was given to parallelize_module"):
        run(INDEXED)
    layer._forward_pre_hooks.clear()


def check_a_mesh_of_unknown_use_is_refused():
    by_rows = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    assert by_rows and len(run(INDEXED)[0]["id"]) == 2
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    with refused("one of 2 in a mesh axis or group named 'tp'.*rank= and world_size="):
        run(INDEXED)
    assert mesh and len(run(INDEXED, rank=0, world_size=1)[0]["id"]) == 4


def check_the_parts_of_a_lightning_model_get_the_same_rows():
    def fit_in_parts(parts, **ranks):
        strategy = ModelParallelStrategy(2 // parts, parts)
        cluster = {"devices": 2, "plugins": [TorchElasticEnvironment()]}
        return fit(local(INDEXED, to="torch", **ranks), strategy=strategy, **cluster).trained

    assert fit_in_parts(2) == ids(run(INDEXED, epochs=3, rank=0, world_size=1))
    assert fit_in_parts(1) == ids(run(INDEXED, epochs=3, rank=RANK, world_size=2))
    with refused("ModelParallelStrategy several processes.*rank=0 and world_size=1"):
        fit_in_parts(2, rank=RANK, world_size=2)


run_checks(globals())
dist.barrier()
dist.destroy_process_group()
