"""Everything that needs a Ray cluster, on one. `test_ray` runs it, with Ray's settings made."""

import logging
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline as fl
import manual
from feedline.service.net.listener import Address
from feedline.service.ray import scaling
from feedline.tools.status import fetch_status
from feedline.workers.wire.trust import load_token
from support import frozen, is_alive, numbers, python, run, wait_until, worker_processes

SMALL = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
NODE = {**SMALL, "num_cpus": 2, "resources": {"spare": 2}}

ANOTHER_DRIVER = """
import time, feedline as fl, feedline.service.ray.scaling
feedline.service.ray.scaling.ROUND_SECONDS = 0.5
service = fl.Service.on_ray(0, 1)
loader = fl.Loader(fl.source(range(3)), service=service.address)
print("got", list(loader), flush=True)
time.sleep(300)
"""


def pipeline(seconds):
    def prepare(sample):
        time.sleep(seconds)
        return {**sample, "noise": np.random.rand(100)}

    return numbers(1000).shuffle().repeat().map(prepare).batch(5)


def workers(service):
    return len(fetch_status(Address.parse(service.address))["workers"])


def actors():
    found = psutil.Process().children(recursive=True)
    return [p for p in found if is_alive(p) and command(p).startswith("ray::FeedlineWorker")]


def command(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def the_number_of_workers_follows_the_trainer_and_no_byte_changes(cluster, node):
    with (
        fl.Service.on_ray(1, 3, ray_options={"resources": {"spare": 1}}) as service,
        fl.Loader(pipeline(0.02), service=service.address) as loader,
    ):
        assert service.address.startswith("127.0.0.1:")
        feed, batches = iter(loader), []

        def train_until(condition, step_seconds=0):
            def step():
                batches.extend(next(feed) for _ in range(1 if step_seconds else 6))
                time.sleep(step_seconds)
                return condition()

            wait_until(step, 90)

        train_until(lambda: len(worker_processes()) == workers(service) == 3)
        # A node for the workers that will be lost. They would be released if training paused.
        with ThreadPoolExecutor(1) as pool:
            training = pool.submit(train_until, (added := threading.Event()).is_set)
            cluster.add_node(wait=False, **NODE)
            added.set(), training.result()
        logging.info("Workers were added.")
        the_settings_arrive_and_the_token_is_on_no_command_line()

        # With two places on each node, both of the first two have a worker.
        before = set(actors())
        cluster.remove_node(node, allow_graceful=False)
        train_until(lambda: not before <= set(actors()) and len(worker_processes()) == 3)
        train_until(lambda: len(actors()) == workers(service) == 3)
        (job,) = fetch_status(Address.parse(service.address))["jobs"]
        assert job["lost"] >= 1
        logging.info("A node was removed, and its workers restarted.")

        train_until(lambda: len(actors()) == workers(service) < 3, step_seconds=0.5)
        logging.info("Workers were released.")
    wait_until(lambda: not actors() and not worker_processes())
    assert frozen(batches) == frozen(run(pipeline(0).take(len(batches))))
    logging.info("All %d batches are the same.", len(batches))


def the_settings_arrive_and_the_token_is_on_no_command_line():
    for process in worker_processes():
        assert process.environ()["FEEDLINE_CACHE_SIZE"] == "123MB"
    everyone = psutil.Process().children(recursive=True)
    assert not [each for each in everyone if load_token().decode() in command(each)]


def ray_has_kept_no_token(folder):
    import ray._private.state
    from ray.experimental import internal_kv

    tables, token = ray._private.state.state, load_token()
    records = [tables.actor_table(None), tables.job_table(), tables.node_table()]
    records += tables._connect_and_get_accessor().get_task_events()
    for space in (None, "fun", "cluster", "session"):
        keys = internal_kv._internal_kv_list("", namespace=space)
        records += [internal_kv._internal_kv_get(key, namespace=space) for key in keys]
    records += [log.read_bytes() for log in Path(folder).rglob("*") if log.is_file()]
    assert "FeedlineWorker.serve" in repr(records) and token.decode() not in repr(records)


def workers_start_from_none_and_end_with_their_driver(cluster):
    with python("-c", ANOTHER_DRIVER, env={"RAY_ADDRESS": cluster.address}) as driver:
        try:
            assert "got [0, 1, 2]\n" in driver.stdout
            theirs = actors() + worker_processes()
            assert len(theirs) == 2
        finally:
            driver.kill()
    wait_until(lambda: not any(map(is_alive, theirs)), 60)
    logging.info("A killed driver left nothing.")


def a_wrong_set_up_is_refused():
    for options in ({"lifetime": "detached"}, {"num_cups": 1}, 3):
        with pytest.raises(fl.FeedlineError, match="ray_options"):
            fl.Service.on_ray(1, 1, ray_options=options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "msgspec.py").write_text("raise ImportError('not on this node')")
        options = {"runtime_env": {"env_vars": {"PYTHONPATH": folder}}}
        with pytest.raises(fl.FeedlineError, match=r"(?s)needs Feedline.*not on this node") as e:
            fl.Service.on_ray(1, 1, ray_options=options)
    logging.info("A node without Feedline is named: %s", e.value)


def a_service_can_be_closed_after_ray_has_been_restarted(cluster):
    import ray

    with fl.Service.on_ray(1, 1):
        ray.shutdown()
        ray.init(cluster.address, _node_ip_address="127.0.0.1")


def main(folder):
    assert os.environ.get("RAY_USAGE_STATS_ENABLED") == "0", "Run this through test_ray.py."
    scaling.ROUND_SECONDS = 0.5
    import ray
    from ray.cluster_utils import Cluster

    from feedline.service.ray import fleet

    fleet._PLACEMENT_SECONDS = 120  # Ray is slow to start an actor on busy cores.
    logging.basicConfig(format="%(relativeCreated)6d %(message)s", level=logging.INFO)
    head = {**NODE, "include_dashboard": False, "temp_dir": folder}
    # Ray's defaults take 15 s to believe that a node is gone.
    head["_system_config"] = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    head["_system_config"] |= {"enable_worker_prestart": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        node = cluster.add_node(**NODE)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        logging.info("The cluster is up.")
        # Only now, so that the nodes do not inherit them. The token is made in a file.
        del os.environ["FEEDLINE_TOKEN"]
        os.environ["FEEDLINE_CACHE_SIZE"] = "123MB"
        a_wrong_set_up_is_refused()
        the_number_of_workers_follows_the_trainer_and_no_byte_changes(cluster, node)
        workers_start_from_none_and_end_with_their_driver(cluster)
        ray_has_kept_no_token(folder)
        a_service_can_be_closed_after_ray_has_been_restarted(cluster)
        manual.run_page("deployment.md")
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
