"""The budget holds for the memory that the process really takes. Each check runs in a process of its own."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PRELUDE = """
import time
import numpy as np
import stoker

def mebibytes(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) >> 10

def growth(data, **options):
    before, rows = mebibytes("VmRSS"), 0
    for batch in stoker.Loader(data, 4, memory="64MiB", output="numpy", num_workers=2, **options):
        rows += len(next(iter(batch.values())))
        time.sleep(0.001)
    assert rows == len(data)
    print(mebibytes("VmHWM") - before)
"""
#: The budget, what the docs allow above it, and the two batches that the loop itself holds.
MOST = 64 + 150 + 2 * 16


def printed(folder, program):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + program], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def test_small_files_followed_by_large_ones(tmp_path):
    for name, count, size in (("small", 1500, 100), ("very large", 200, 4 << 20)):
        (first := tmp_path / f"{name}-0.bin").write_bytes(bytes(size))
        for number in range(1, count):
            os.link(first, tmp_path / f"{name}-{number}.bin")
    assert printed(tmp_path, "growth(stoker.read_files('.'))") < MOST


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_function_whose_results_grow(tmp_path, executor):
    program = f"""
def make(row):
    return {{"x": np.ones(10 if row["n"] < 4000 else 4 << 20, np.uint8)}}
growth(stoker.from_table({{"n": np.arange(4200)}}).map(make), executor={executor!r})
"""
    assert printed(tmp_path, program) < MOST


def test_a_batch_function_whose_results_grow(tmp_path):
    program = """
def make(batch):
    return {"x": np.ones((4, 10 if batch["n"][0] < 4000 else 2 << 20), np.uint8)}
growth(stoker.from_table({"n": np.arange(4400)}).map_batches(make), executor="threads")
"""
    assert printed(tmp_path, program) < MOST


def test_small_row_groups_followed_by_large_ones(tmp_path):
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"x": pa.binary()})) as writer:
        for size, groups, rows in ((10, 20, 200), (2 << 20, 40, 8)):
            for _ in range(groups):
                writer.write_table(pa.table({"x": [bytes([row % 256]) * size for row in range(rows)]}))
    assert printed(tmp_path, "growth(stoker.read('a.parquet'))") < MOST


def test_idle_loaders_give_their_memory_back(tmp_path):
    values = np.random.default_rng(0).random((8, 500_000))
    pq.write_table(pa.table(dict(zip("abcdefgh", values, strict=True))), tmp_path / "a.parquet", 50_000)
    program = """
loaders = [stoker.Loader(stoker.read("a.parquet"), 5000, shuffle=True, output="numpy") for _ in range(9)]
sum(1 for _ in loaders[0])
before = mebibytes("VmRSS")
for loader in loaders[1:]:
    sum(1 for _ in loader)
deadline = time.monotonic() + 30
while mebibytes("VmRSS") - before > 32 and time.monotonic() < deadline:
    time.sleep(0.2)
print(mebibytes("VmRSS") - before)
assert sum(len(batch["a"]) for batch in loaders[3]) == 500_000
"""
    assert printed(tmp_path, program) <= 32
