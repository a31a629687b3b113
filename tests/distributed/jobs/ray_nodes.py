"""A cluster that the user has started: a head, a second node that gets killed, and Ray Train."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray_data import digests, table
from reports import FOLDER, refusal, report, rows_of, warnings_of

import stoker

MEMORY = 100 << 20


def start_node():
    # The head comes from `ray.init`: one that `Cluster` starts tells Ray's makers that statistics are off.
    cluster = Cluster()
    cluster.head_node = ray._private.worker.global_worker.node
    return cluster.add_node(num_cpus=1, object_store_memory=MEMORY)


def slowly(columns):
    time.sleep(0.03)
    node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
    return {"x": stoker.rng().random(len(columns["row"])), "node": [node] * len(columns["row"])}


def batches(executor, on_other_node=lambda: None):
    dataset, here = table().map_batches(slowly, merge=True), ray.get_runtime_context().get_node_id()
    options = {"shuffle": True, "shuffle_window": 500, "executor": executor, "output": "numpy"}
    with stoker.Loader(dataset, 50, **options) as loader:
        # The second node's worker may be slow to start, so epochs are repeated until it has taken part.
        while True:
            loader.set_epoch(0)
            epoch, met = [], executor != "ray"
            for batch in loader:
                if set(batch.pop("node")) != {here} and not met and len(epoch) < len(loader) // 2:
                    met = on_other_node() or True
                epoch.append(batch)
            if met:
                return digests(epoch)


def kill(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    for process in [raylet, *raylet.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def train(config):
    import torch

    dataset = stoker.from_table({"row": np.arange(101)}).map(lambda row: {**row, "pid": os.getpid()})
    results = {}
    for executor in ("threads", "ray"):
        with stoker.Loader(dataset, 8, shuffle=True, executor=executor) as loader:
            results[executor] = {"rows": [], "elsewhere": True}
            for batch in loader:
                torch.distributed.all_reduce(torch.ones(1))
                results[executor]["rows"].append(batch["row"].tolist())
                results[executor]["elsewhere"] &= os.getpid() not in batch["pid"].tolist()
    everyone = [None, None]
    torch.distributed.all_gather_object(everyone, results)
    ray.train.report({"ranks": everyone}, ray.train.Checkpoint.from_directory(config["empty"]))


def starved():
    """A loader finds every CPU reserved, and gets one a moment later."""
    group = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    ray.get(group.ready())
    threading.Timer(0.5, ray.util.remove_placement_group, [group]).start()
    dataset = stoker.from_table({"row": np.arange(4)}).map(lambda row: row)
    assert rows_of(stoker.Loader(dataset, 4, executor="ray", output="numpy")) == [[0, 1, 2, 3]]


def join_by_address():
    """Another program, which exits in mid-epoch. Returns the node that it ran on."""
    code = """
import ray, stoker
rows = stoker.from_table({"row": range(999)})
rows = rows.map(lambda row: {"node": ray.get_runtime_context().get_node_id()})
batches = iter(stoker.Loader(rows, 1, executor="ray", output="numpy"))
print(next(batches)["node"][0])
"""
    variables = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    return subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)


def shut_down_under_a_loader():
    with stoker.Loader(
        stoker.from_table({"row": [1]}).map(dict), 1, executor="ray", output="numpy"
    ) as loader:
        rows_of(loader)
        ray.shutdown()
        return refusal(lambda: rows_of(loader))


health = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=MEMORY, _system_config=health)
second = start_node()
results = {"local": batches("threads"), "two_nodes": batches("ray")}
results["killed"] = batches("ray", lambda: kill(second))
while sum(node["Alive"] for node in ray.nodes()) > 1:
    time.sleep(0.1)
results["starved"] = warnings_of(starved)
results["joined"] = ray.get_runtime_context().get_node_id() in join_by_address()
(FOLDER / "empty").mkdir()
trainer = TorchTrainer(
    train,
    train_loop_config={"empty": str(FOLDER / "empty")},
    scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
    torch_config=TorchConfig(backend="gloo"),
    run_config=RunConfig(storage_path=str(FOLDER / "runs")),
)
results["train"] = trainer.fit().metrics["ranks"]
report(0, **results, connected=ray.is_initialized(), shut_down=shut_down_under_a_loader())
