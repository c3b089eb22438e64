import sys

import jax
import numpy as np
import psutil
from checks import assert_only_loopback, local, refused
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from support import ids, numbers, run

address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
data = numbers(24).shuffle().batch(global_size=8)
expected = ids(run(data))
early = local(data, to="jax")  # Making a loader must not start JAX's backend.
jax.config.update("jax_cpu_collectives_implementation", None)  # It would listen on the network.
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
assert ids(early) == [step[4 * rank : 4 * rank + 4] for step in expected]
assert_only_loopback(psutil.Process())

del jax.distributed.is_initialized  # As in older releases. The ranks must still be found.

mesh = Mesh(np.array(jax.devices()), ("data",))
rows, copies = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
for options in ({}, {"rank": 0, "world_size": 1}):
    for batch, step in zip(run(data, to="jax", device=rows, **options), expected, strict=True):
        assert batch["id"].shape == (8,)
        shards = batch["id"].addressable_shards
        assert [shard.data.tolist() for shard in shards] == [step[s.index[0]] for s in shards]

assert ids(run(data, to="jax", device=copies, rank=0, world_size=1)) == expected
with refused("(?s)on each of 2 ranks.*Shard the first axis"):
    run(data, to="jax", device=copies)
with refused(f"belongs to process {1 - rank}"):
    local(data, to="jax", device=jax.devices()[2 * (1 - rank)])
