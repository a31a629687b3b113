"""Installs the peers that need other versions of our packages, each into a folder of its own."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from benchmarks.data.folder import made
from benchmarks.harness.workload import Settings, Unavailable

#: Without its requirement of PySpark, which reading does not use.
_PETASTORM = (
    "petastorm==0.13.1",
    "pyarrow==14.0.2",
    "numpy==1.26.4",
    "pandas==2.1.4",
    *("dill", "diskcache", "future", "pytz", "pyzmq", "six"),
)
#: Among the other packages, it would hold every contender back at this pyarrow.
_DAFT = ("daft==0.7.26", "pyarrow==25.0.1")


def _install(folder: Path, packages: tuple[str, ...], python: tuple[int, int]) -> None:
    """Whatever else they need, such as torch, comes from the main environment."""
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=pyarrow,numpy,pandas"]
    if subprocess.run([*command, "--target", str(folder), *packages]).returncode:
        raise Unavailable(f"pip could not install {packages[0]} for Python {python[0]}.{python[1]}")


def petastorm_packages(settings: Settings) -> Path:
    return made(settings, "petastorm", _install, _PETASTORM, sys.version_info[:2])


def daft_packages(settings: Settings) -> Path:
    return made(settings, "daft", _install, _DAFT, sys.version_info[:2])
