import warnings

import jax
import numpy as np
import psutil
import pytest
from checks import large, local, refused, run_checks, take
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl
from support import ids, numbers, run

ROWS = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))


def one(values):
    return run(fl.arrays({"x": np.array(values)}).batch(len(values)), to="jax")[0]["x"]


def check_slots_are_shared_reused_and_never_written_while_kept():
    with fl.Loader(numbers(200).map(large).batch(2), workers=1, to="jax") as loader:
        addresses = {batch["x"].unsafe_buffer_pointer() for batch in loader}
        maps = psutil.Process().memory_maps(grouped=False)
        assert addresses <= {int(m.addr.split("-")[0], 16) for m in maps if "memfd" in m.path}
        assert len(addresses) <= 10
        kept = list(loader)
    assert all((b["id"] == np.asarray(b["x"]).T).all() and b["name"] == ["n"] * 2 for b in kept)


def check_work_that_is_still_queued_keeps_its_slot():
    @jax.jit
    def slow(x):
        return jax.lax.fori_loop(0, 20, lambda _, y: jax.numpy.maximum(y, x[:, ::-1]), x).max(1)

    with fl.Loader(numbers(200).map(large).batch(4), workers=1, to="jax", device=ROWS) as loader:
        results = [slow(batch["x"]) for batch in loader]
    assert np.ravel(results).tolist() == list(range(200))


def check_no_value_changes_in_silence():
    with warnings.catch_warnings(action="error"):
        assert one([-(2**31), 2**31 - 1]).tolist() == [-(2**31), 2**31 - 1]
        assert one([0.5, np.nan, np.inf]).dtype == np.float32
    for values in ([1, 2**31], [-(2**31) - 1], np.array([2**32], np.uint64), [1e39], [1.7e9 + 5]):
        with refused("field 'x', the value .* does not fit in .*32.*jax_enable_x64"):
            one(values)
    with pytest.warns(UserWarning, match="rounds field 'x' from float64") as caught:
        run(fl.arrays({"x": np.full(3, 0.1)}).batch(1), to="jax")
    assert len(caught) == 1
    with jax.enable_x64():
        assert one([2**40]).tolist() == [2**40]
        assert one([0.1]).tolist() == [0.1]
    with refused("JAX has no type for field 'x'"):
        one(np.ones(1, np.longdouble))


def check_a_device_and_a_sharding():
    data, device = numbers(24).shuffle().batch(8), jax.devices()[2]
    assert local(data, to="jax", device=device).batch_at(1)["id"].devices() == {device}
    loader = local(data, to="jax", device=ROWS)
    (batch,) = take(loader, 1)
    assert batch["id"].sharding == ROWS
    assert [shard.data.shape for shard in batch["id"].addressable_shards] == [(2,)] * 4
    resumed = local(data)
    resumed.load_state_dict(loader.state_dict())
    assert ids([batch, *resumed]) == ids(run(data))


def check_a_short_batch_fails_at_its_own_step():
    batches = iter(local(numbers(10).batch(4), to="jax", device=ROWS))
    assert len(take(batches, 2)) == 2
    with refused(r"(?s)field 'id', of shape \(2,\).*remainder='drop'"):
        next(batches)
    with refused("device='gpu'.*jax.local_devices"):
        local(numbers(1), to="jax", device="gpu")


run_checks(globals())
