"""What the harness's tests run in its processes."""

import subprocess
import sys
import time

import numpy as np

from benchmarks.harness.workload import Epochs


def squares(data, wrong=None):
    def epoch():
        for ids in np.arange(data.rows).reshape(-1, 10):
            yield {"id": ids, "square": ids**2 + (ids == wrong)}

    return Epochs(epoch)


def square_of(batch):
    return batch["square"]


def start_a_busy_worker(file):
    """It leaves the process group, so stopping the group alone would miss it."""
    script = "import sys, time\nwhile True: open(sys.argv[1], 'a').write('.'); time.sleep(0.001)"
    subprocess.Popen([sys.executable, "-c", script, file], start_new_session=True)
    wait_for_more(file, 0)


def wait_for_more(file, size):
    while file.stat().st_size <= size:
        time.sleep(0.01)


def start_a_large_worker(size):
    script = f"import time; held = b'x' * {size}; print(flush=True); time.sleep(600)"
    subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout.readline()
