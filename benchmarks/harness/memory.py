"""The peak PSS of a process and its workers."""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.harness.process import Process


class Peak:
    """Made while the process is idle with torch imported, which is the level that it counts from."""

    def __init__(self, process: Process) -> None:
        self._process = process
        private, self._files = self._read()
        self._idle = self._most = private + self._files

    @property
    def megabytes(self) -> float | None:
        """None where the system does not tell."""
        return (self._most - self._idle) / 1e6 if self._idle else None

    def sample(self) -> None:
        private, self._files = self._read()
        self._most = max(self._most, private + self._files)

    def sample_later(self) -> None:
        """Contenders started since then share its libraries, which must not make it look smaller."""
        private, files = self._read()
        self._most = max(self._most, private + max(files, self._files))

    def _read(self) -> tuple[int, int]:
        """The bytes that are not backed by files, and those that are."""
        sizes = {"Pss:": 0, "Pss_File:": 0}
        for member in self._process.family():
            with contextlib.suppress(OSError):
                for line in Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines():
                    name, size, *_ = line.split()
                    if name in sizes:
                        sizes[name] += int(size) * 1024
        return sizes["Pss:"] - sizes["Pss_File:"], sizes["Pss_File:"]
