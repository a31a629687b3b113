import subprocess
import sys
from pathlib import Path


def test_a_short_soak_passes():
    command = [sys.executable, "-m", "benchmarks.soak", "--epochs", "3", "--starts", "8"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 epochs" in done.stdout
    assert "failed reads" in done.stdout
    assert "8 starts of workers" in done.stdout
