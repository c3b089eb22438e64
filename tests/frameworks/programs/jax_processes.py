import contextlib
import functools
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import keras
import numpy as np
import psutil
from checks import assert_only_loopback, local, refused, run_checks, take
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax
from keras_model import ROWS, model_parallel, new_model

import feedline as fl
from feedline.core.job_store import job_store, wait_for
from support import counter, ids, numbers, run

ADDRESS, RANK = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
DATA = numbers(24).shuffle().batch(global_size=8)
EXPECTED = ids(run(DATA))
UNUSED = local(DATA, to="jax")  # Making a loader must not start JAX's backend.
next(BEGUN := iter(local(DATA)))
# It would listen on the network.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.distributed.initialize(ADDRESS, 2, RANK, coordinator_bind_address=ADDRESS)
MESH = Mesh(np.array(jax.devices()), ("data",))
SPLIT, COPIES = (NamedSharding(MESH, PartitionSpec(*axes)) for axes in (["data"], []))
# Rank 1's rows are longer in the second step.
RAGGED = numbers(12).batch(2).map(lambda b: (np.ones((2, 3 + (b["id"][0] == 6), 1), "f4"), b["id"]))


def check_ranks_count_from_initialize():
    assert ids(UNUSED) == [step[4 * RANK : 4 * RANK + 4] for step in EXPECTED]
    with refused("first used as rank 0 of 1, but jax.distributed now says.*world_size="):
        next(BEGUN)


def check_batches_join_into_one_array():
    for options in ({}, {"rank": 0, "world_size": 1}):
        for batch, step in zip(run(DATA, to="jax", device=SPLIT, **options), EXPECTED, strict=True):
            assert batch["id"].shape == (8,)
            shards = batch["id"].addressable_shards
            assert [shard.data.tolist() for shard in shards] == [step[s.index[0]] for s in shards]
    with refused(f"belongs to process {1 - RANK}"):
        local(DATA, to="jax", device=jax.devices()[2 * (1 - RANK)])


def check_processes_that_hold_the_same_rows_are_one_rank():
    across = Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"))
    assert ids(run(DATA, to="jax", device=COPIES, rank=0, world_size=1)) == EXPECTED
    for sharding in (COPIES, NamedSharding(across, PartitionSpec("data"))):
        with refused("(?s)on each of 2 ranks.*rank=0 and world_size=1.*Shard the first axis"):
            run(DATA, to="jax", device=sharding)


def check_unequal_shapes_are_refused_at_their_step():
    batches = iter(loader := local(RAGGED, to="jax", device=SPLIT, seed=RANK))
    assert next(batches)[0].shape == (4, 3, 1)
    unequal = rf"Process {RANK} has field '0' as \(2, {3 + RANK}, 1\).*fixed length"
    with refused(unequal):
        next(batches)
    with refused(unequal):
        loader.batch_at(1)


def check_hosts_share_their_passes_and_compare_seeds():
    noting, notes = counter(Path("measured"))
    data = numbers(40).map(noting).filter(lambda sample: sample["id"] % 2)
    with mock.patch.dict(os.environ, FEEDLINE_CACHE=os.path.abspath(f"cache-{RANK}")):
        assert len(local(data)) == 10 and notes() == list(range(40))
    data = numbers(30).shuffle()
    if RANK:
        wait_for(job_store(), ["seeded"], 60)
    with refused("on another, so") if RANK else contextlib.nullcontext():
        len(local(data, seed=RANK))
    job_store().values.set("seeded", "yes")


def check_one_process_may_look_alone():
    loader = local(DATA, to="jax", device=SPLIT)
    if RANK == 0:
        with mock.patch("feedline.loader.frameworks.jax_shapes._WAIT_MS", 1):
            assert loader.batch_at(2)["id"].shape == take(loader, 1)[0]["id"].shape == (8,)
    assert len(list(loader)) == 3


def check_the_parts_of_a_keras_model_get_the_same_rows():
    data = ROWS.take(8).batch(4)
    with model_parallel((2, 2), ["model", "batch"]):
        model = new_model(keras.Input((1,)), keras.layers.Rescaling(2), metrics=["mae"])
        loader = local(data)
        assert model.evaluate(fl.for_keras(loader, x="x", y="y"), verbose=0)[1] == 3.5
        assert [batch["y"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        with refused("ModelParallel several processes.*rank=0 and world_size=1"):
            loader = local(data, rank=RANK, world_size=2)
            model.evaluate(fl.for_keras(loader, x="x", y="y"), verbose=0)


def check_keras_joins_only_equal_batches_of_real_rows():
    with model_parallel((2, 2), ["batch", "model"]):
        model = new_model(keras.Input((None, 1)), keras.layers.GlobalAveragePooling1D())
        with refused("Their batches form one JAX array"):
            model.evaluate(fl.for_keras(local(RAGGED)), verbose=0)
        with refused("evaluate must take the rows that are not __valid__"):
            loader = local(ROWS.batch(2, remainder="pad"))
            model.evaluate(fl.for_keras(loader, x="x", y="y"), verbose=0)


run_checks(globals())
assert_only_loopback(psutil.Process())
