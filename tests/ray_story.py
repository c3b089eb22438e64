"""Everything that needs a Ray cluster, on one. `test_ray` runs it, with Ray's settings made."""

import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline as fl
import manual
from feedline.service.network import Address
from feedline.service.trust import load_token
from feedline.tools.status import fetch_status
from support import frozen, is_alive, numbers, python, run, wait_until, worker_processes

SMALL = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
NODE = {**SMALL, "num_cpus": 2, "resources": {"spare": 2}}

ANOTHER_DRIVER = """
import time, feedline as fl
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


def the_number_of_workers_follows_the_trainer_and_no_byte_changes(cluster, nodes):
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
        logging.info("Workers were added.")
        the_settings_arrive_and_the_token_is_on_no_command_line()

        # With two places on each node, both have a worker, and there is room for those lost.
        cluster.add_node(wait=False, **NODE)
        before = set(actors())
        cluster.remove_node(nodes[0], allow_graceful=False)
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


def main(folder):
    assert os.environ.get("RAY_USAGE_STATS_ENABLED") == "0", "Run this through test_ray.py."
    import ray
    from ray.cluster_utils import Cluster

    logging.basicConfig(format="%(relativeCreated)6d %(message)s", level=logging.INFO)
    head = {**SMALL, "num_cpus": 1, "include_dashboard": False, "temp_dir": folder}
    # Ray's defaults take 15 s to believe that a node is gone.
    head["_system_config"] = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        nodes = [cluster.add_node(**NODE) for _ in range(2)]
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        logging.info("The cluster is up.")
        # Only now, so that the nodes do not inherit them. The token is made in a file.
        del os.environ["FEEDLINE_TOKEN"]
        os.environ["FEEDLINE_CACHE_SIZE"] = "123MB"
        a_wrong_set_up_is_refused()
        the_number_of_workers_follows_the_trainer_and_no_byte_changes(cluster, nodes)
        workers_start_from_none_and_end_with_their_driver(cluster)
        manual.run_page("deployment.md")
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
