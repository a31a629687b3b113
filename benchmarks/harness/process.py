"""A contender's process, seen from outside. It and all its workers are frozen except during its turns."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.workload import Unavailable

ROOT = Path(__file__).parents[2]
_PATIENCE = 900
_SAMPLE_SECONDS = 0.1
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class Failure(Exception):
    """A process raised an exception, died or hung."""


class Process:
    """Runs functions in a new interpreter that has empty caches. See `turns.py` for the other side."""

    def __init__(self, work: Path, packages: Path | None = None) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self._scratch = tempfile.TemporaryDirectory(prefix="run-", dir=work)
        self.folder = Path(self._scratch.name)
        self._pipe, theirs = multiprocessing.Pipe()
        paths = [packages, ROOT, os.environ.get("PYTHONPATH")]
        environment = {
            **os.environ,
            **_OFFLINE,
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            # Compiling a module at every import would count toward first batches. Installed packages do not.
            "PYTHONDONTWRITEBYTECODE": "",
            "STOKER_CACHE_DIR": str(self.folder / "stoker"),
            "HF_HOME": str(self.folder / "huggingface"),
        }
        with theirs, open(self.folder / "log", "wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.harness.turns", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=environment,
            )
        self._frozen: list[psutil.Process] = []

    def family(self) -> list[psutil.Process]:
        try:
            head = psutil.Process(self._child.pid)
            return [head, *head.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def cpu_seconds(self) -> float:
        total = 0.0
        for member in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(member.cpu_times()[:4])
        return total

    def turn(self, function: Callable[..., Any], *args: Any, watch: Callable[[], None] | None = None) -> Any:
        """Thaws the process for one call, and calls `watch` every so often until that returns."""
        _signal(reversed(self._frozen), signal.SIGCONT)
        self._frozen = []
        deadline = time.monotonic() + _PATIENCE
        try:
            self._pipe.send((function, args))
            while not self._pipe.poll(_SAMPLE_SECONDS if watch else 1.0):
                if time.monotonic() > deadline or self._child.poll() is not None:
                    raise EOFError
                if watch:
                    watch()
            outcome, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            log = (self.folder / "log").read_text(errors="replace")[-2000:]
            raise Failure(f"the process died or hung. Its last output:\n{log}") from None
        # It stops its own group at once. Workers that have left the group are stopped from here.
        os.waitpid(self._child.pid, os.WUNTRACED)
        self._frozen = self.family()
        _signal(self._frozen, signal.SIGSTOP)
        if outcome == "unavailable":
            raise Unavailable(value)
        if outcome == "failed":
            raise Failure(value)
        return value

    def close(self) -> None:
        # Resource trackers outlive the rest, so that they remove its semaphores and shared memory.
        family = self.family()
        trackers = [member for member in family if _is_tracker(member)]
        _signal([member for member in family if member not in trackers], signal.SIGKILL)
        _signal(trackers, signal.SIGCONT)
        self._child.wait()
        self._pipe.close()
        self._scratch.cleanup()


def _is_tracker(member: psutil.Process) -> bool:
    try:
        return "resource_tracker" in " ".join(member.cmdline())
    except psutil.Error:
        return False


def _signal(members: Any, number: int) -> None:
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(number)


def apart(work: Path, function: Callable[..., Any], *args: Any) -> Any:
    """One call in a process of its own, so that this one never loads the libraries that are measured."""
    with contextlib.closing(Process(work)) as process:
        return process.turn(function, *args)
