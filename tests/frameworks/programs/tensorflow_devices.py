from unittest import mock

import numpy as np
import psutil
import tensorflow as tf
from checks import large, local, refused, run_checks, take
from tensorflow.python.eager import context

import feedline as fl
from support import ids, numbers, run

# Making a loader must leave time to configure the devices.
EARLY = local(numbers(24).shuffle().batch(8), to="tensorflow", device="/CPU:1")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def check_slots_are_shared_reused_and_never_written_while_kept():
    with fl.Loader(numbers(200).map(large).batch(2), workers=1, to="tensorflow") as loader:
        addresses = {np.asarray(memoryview(batch["x"])).ctypes.data for batch in loader}
        maps = psutil.Process().memory_maps(grouped=False)
        assert addresses <= {int(m.addr.split("-")[0], 16) for m in maps if "memfd" in m.path}
        assert len(addresses) <= 10
        kept = [tf.reshape(batch["x"], [-1]) for batch in loader]
    assert [int(tf.reduce_max(x)) for x in kept] == list(range(1, 200, 2))


def check_every_type_and_alignment_reaches_a_kernel_unchanged():
    types = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
    fields = {code: np.arange(120).reshape(40, 3).astype(code) for code in types}
    fields |= {"empty": np.zeros((40, 0)), "large": np.full(40, 2**62 + 1)}
    for step, batch in enumerate(run(fl.arrays(fields).batch(2), to="tensorflow")):
        for name, tensor in batch.items():
            expected = fields[name][2 * step : 2 * step + 2]
            np.testing.assert_array_equal(tf.concat([tensor], 0), expected, strict=True)
            assert tf.reduce_all(tensor == tensor)
    with refused("TensorFlow has no type for field 'x'"):
        run(fl.arrays({"x": np.ones(1, np.longdouble)}).batch(1), to="tensorflow")


def check_a_device():
    (batch,) = take(EARLY, 1)
    assert batch["id"].device.endswith("CPU:1")
    data = numbers(24).shuffle().batch(8)
    resumed = local(data, to="tensorflow", device=tf.config.list_logical_devices()[0])
    resumed.load_state_dict(EARLY.state_dict())
    assert ids([batch, *resumed]) == ids(run(data))
    for wrong in ("GPU:0", "CPU:2", "cuda:0", "", 0):
        with refused(f"no device={wrong!r}.*/device:CPU:0, /device:CPU:1"):
            run(data, to="tensorflow", device=wrong)


def check_a_cluster_from_a_resolver_gives_the_ranks():
    """As MultiWorkerMirroredStrategy leaves it. The strategy would listen on every interface."""
    cluster = tf.train.ClusterSpec({"worker": ["b:1", "c:1"], "chief": ["a:1"]}).as_cluster_def()
    server = tf.train.ServerDef(cluster=cluster, job_name="worker", task_index=0)
    with mock.patch.object(context.context(), "_collective_ops_server_def", server):
        assert ids(run(numbers(6))) == [1, 4]


run_checks(globals())
