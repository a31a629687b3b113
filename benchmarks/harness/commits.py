"""Races the working tree against the Stoker of another commit."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness.process import ROOT, Failure
from benchmarks.harness.workload import Settings, Target, Workload

#: A change may cost this much of a released workload's rate, which is about the noise of a measurement.
LEAST_RATIO = 0.95
#: An editable install puts a finder ahead of the import path, which would load the working tree after all.
_SITECUSTOMIZE = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "stoker" not in type(finder).__module__]
"""


def resolve(commit: str) -> str | None:
    """Returns the short hash of a commit, a branch or a tag, or None if the repository has no such thing."""
    command = ["git", "rev-parse", "--verify", "--short", "--end-of-options", f"{commit}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def against(workload: Workload, commit: str) -> Workload:
    """Returns the workload with each of Stoker's contenders beside its twin from `commit`, and no peers."""
    contenders, targets = [], []
    for own in (one for one in workload.contenders if one.role == "stoker"):
        twin = replace(own, name=f"{own.name} at {commit}", environment=partial(installed, commit))
        contenders += [own, twin]
        targets.append(Target(LEAST_RATIO, (twin.name,), own.name))
    return replace(workload, contenders=tuple(contenders), targets=tuple(targets))


def installed(commit: str, settings: Settings) -> Path:
    """Builds the commit once, native modules included, and returns the folder that holds its package."""
    folder = settings.work / "commits" / commit
    if not (folder / "sitecustomize.py").exists():
        with tempfile.TemporaryDirectory() as scratch:
            archive = f"{scratch}/stoker.tar.gz"
            _run("git", "archive", "--prefix=stoker/", f"--output={archive}", commit)
            _run(sys.executable, "-m", "pip", "install", "--no-deps", "-U", f"--target={folder}", archive)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return folder


def _run(*command: str) -> None:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
