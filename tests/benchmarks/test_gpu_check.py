import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check


def test_without_a_gpu_each_loader_trains_on_the_cpu_and_nothing_is_claimed(tmp_path):
    pytest.importorskip("stoker._image")
    settings = [f"VENV={tmp_path}/none", f"PYTHON={sys.executable}", f"WORK={tmp_path}", "ARGS=--no-tests"]
    done = subprocess.run(
        ["make", "gpu-check", *settings],
        cwd=gpu_check.ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    trained = re.findall(r"^(\w[\w ]*?) +[\d.]+ +[\d.]+%$", done.stdout, re.MULTILINE)
    assert trained[:3] == ["No loader", "Stoker", "DataLoader"]
    assert "prove nothing about a GPU" in done.stdout
    assert not Path(tmp_path, "none").exists()


def test_a_build_without_the_jpeg_kernel_is_refused_naming_the_wheel(monkeypatch):
    monkeypatch.setattr("stoker.image.kernel.native", None)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="repaired wheel"):
        gpu_check.main()


def test_the_idle_share_is_the_time_between_steps(monkeypatch):
    import torch

    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    def batches():
        while True:
            spend(1)
            yield torch.empty(2, 3, 224, 224), torch.empty(2)

    for clock in ("perf_counter", "monotonic"):
        monkeypatch.setattr(gpu_check.time, clock, lambda: now[0])
    job = gpu_check.Job("cpu", batch_size=2, warm_up=2, seconds=20)
    assert gpu_check.train(batches(), lambda *batch: spend(3), job) == (0.5, 0.25)
