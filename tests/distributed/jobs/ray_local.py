"""executor="ray" with no cluster running."""

import importlib.util
import os
import sys
import threading
import time

import numpy as np
import psutil
import ray
from ray_data import digests, photos, table
from reports import FOLDER, refusal, report, rows_of

import stoker


def loader(dataset, batch_size, executor="ray", **options):
    return stoker.Loader(dataset, batch_size, executor=executor, output="numpy", **options)


def both_ways(dataset, batch_size, **options):
    results = []
    for executor in ("threads", "ray"):
        with loader(dataset, batch_size, executor, **options) as each:
            epochs = [digests(each), digests(each)]
            results.append([epochs, [str(error) for error in each.report().errors]])
    return results


def module_outside_the_path():
    (FOLDER / "private.py").write_text("def double(row):\n    return {'row': 2 * row['row']}\n")
    spec = importlib.util.spec_from_file_location("private", FOLDER / "private.py")
    sys.modules["private"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def crash_at_5(row):
    return os._exit(1) if row["row"] == 5 else row


def family():
    return [each for each in psutil.Process().children(recursive=True) if each.status() != "zombie"]


def budget():
    """A slow loop over 240 MiB: the most that the loader counted, and that the object store held."""
    large = few.take(120).map(lambda row: {"x": np.ones(2 << 20, np.uint8)})
    stored, room = 0, ray.cluster_resources()["object_store_memory"]
    with loader(large, 2, memory="32MiB") as each:
        for step, _ in enumerate(each):
            if step % 6 == 0:
                time.sleep(0.05)
                stored = max(stored, room - ray.available_resources()["object_store_memory"])
        return each.report().peak_bytes, stored


few = stoker.from_table({"row": np.arange(200)})
results = {}
# While this one is open, the others share its cluster.
with loader(few.map(lambda row: {"pid": os.getpid()}), 50) as first:
    results["ran_here"] = os.getpid() in np.concatenate([batch["pid"] for batch in first]).tolist()
    cluster = family()
    sockets = [each for process in [psutil.Process(), *cluster] for each in process.net_connections("tcp")]
    results["listening"] = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})

    noisy = table().map(lambda row: None if row["row"] % 7 == 0 else {**row, "x": stoker.rng().random()})
    results["batches"] = {
        "blocks": both_ways(table(), 256, shuffle=True, shuffle_window=500),
        "direct": both_ways(few, 64, shuffle=True),
        "images": both_ways(photos(), 8, shuffle=True, on_error="skip", refill=True),
        "lambda": both_ways(noisy, 256, shuffle=True, shuffle_window=500),
        "module": both_ways(few.map(module_outside_the_path().double), 64),
        "mix": both_ways(stoker.mix([few, table().select("row")], [1, 2], length=600), 128, shuffle=True),
        "stream": both_ways(
            few.flat_map(lambda row: [row] * (row["row"] % 3)), 32, shuffle=True, shuffle_window=64
        ),
        "rank": both_ways(table(), 256, shuffle=True, shuffle_window=500, rank=1, world_size=3),
    }
    results["budget"] = budget()
    with loader(table().map(lambda row: {"x": 1 // (row["row"] - 7)}), 64) as each:
        results["error"] = refusal(lambda: list(each))
    with loader(few.take(8).map(crash_at_5), 8, on_error="skip") as each:
        results["crash"] = [rows_of(each), [str(error) for error in each.report().errors]]
    with loader(few.map(lambda row: time.sleep(600 * (row["row"] > 0)) or row), 1, timeout=0.5) as each:
        results["hang"] = refusal(lambda: list(each))
    results["after_hang"] = len(digests(first))

psutil.wait_procs(cluster, timeout=20)
results["left"] = {
    "connected": ray.is_initialized(),
    "processes": [each.name() for each in cluster if each.is_running() and each.status() != "zombie"],
    "threads": [each.name for each in threading.enumerate() if each.name.startswith("stoker")],
}
report(0, **results)
