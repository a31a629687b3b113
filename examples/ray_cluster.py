"""Runs a costly Python function on a Ray cluster's CPUs, and gets the batches that local threads would make.

    python examples/ray_cluster.py                          # on a private cluster on this machine
    RAY_ADDRESS=auto python examples/ray_cluster.py         # on a running cluster

This table is in memory, so it is sent to the workers. Files are read by the workers themselves, and must be
at the same path or URL on every node.
"""

import numpy as np

import stoker


def spectrum(row):
    time = np.arange(4096) / 4096
    signal = np.sin(2 * np.pi * row["pitch"] * time) + stoker.rng().normal(0, 0.5, len(time))
    return {"spectrum": np.abs(np.fft.rfft(signal)).astype(np.float32), "pitch": row["pitch"]}


def epoch(executor):
    tones = stoker.from_table({"pitch": np.arange(20, 2000)}).map(spectrum)
    with stoker.Loader(tones, batch_size=64, shuffle=True, executor=executor, output="numpy") as loader:
        batches = list(loader)
        print(loader.report())
    return batches


if __name__ == "__main__":
    pairs = zip(epoch("ray"), epoch("threads"), strict=True)
    print("identical:", all(np.array_equal(far["spectrum"], near["spectrum"]) for far, near in pairs))
