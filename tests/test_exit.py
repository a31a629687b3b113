"""The interpreter may exit while a user's daemon thread is inside a native module."""

import subprocess
import sys
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[1] / "native"

PROGRAM = """
import sys, threading, time
import numpy as np, pyarrow as pa, pyarrow.parquet as pq
from stoker import _files, _image, _parquet, _records, _rows, _tokens
from stoker.image import kernel

data, one, sizes = np.zeros(1 << 22, np.uint8), np.zeros(1, np.int64), np.ones(50_000, np.int64)
whole = one + len(data)
pq.write_table(pa.table({"x": np.arange(99)}), "x.parquet", row_group_size=1)
stored = open("x.parquet", "rb").read()
footer = stored[-8 - int.from_bytes(stored[-8:-4], "little") : -8]
program = _image.Program(None, [_image.Chain([], [], 3)], 3, False, 1 << 30, _image.INSTRUCTIONS[0])
pixels, keys = np.zeros((9, 200, 200, 3), np.uint8), np.zeros(9, np.uint64)
calls = [
    (_files.read_ranges, b"x.parquet", len(stored), 0, one, one + len(stored), data),
    (_parquet.find_row_groups, footer),
    (_records.crc32c, data, one, whole),
    (_rows.concatenate, [data], data.copy()),
    (_tokens.best_fit, sizes, 9),
    (program.measure, kernel.images_of(pixels, 3), keys),
]

def repeat(function, *arguments):
    while True:
        function(*arguments)

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

sys.modules["slow_exit"] = SlowExit()
threads = [threading.Thread(target=repeat, args=call, daemon=True) for call in calls]
for thread in threads:
    thread.start()
time.sleep(0.2)
print(all(thread.is_alive() for thread in threads))
"""


def test_exit_is_clean_with_a_daemon_thread_in_every_native_module(tmp_path):
    pytest.importorskip("stoker._rows")
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_native_modules_release_the_gil_through_the_shared_header_alone():
    found = [
        path.name
        for path in NATIVE.rglob("*")
        if path.suffix in (".cpp", ".h")
        and any(call in path.read_text() for call in ("gil_scoped_release", "SaveThread", "ALLOW_THREADS"))
    ]
    assert found == ["without_gil.h"]
