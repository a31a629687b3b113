"""A progress bar on standard error."""

from __future__ import annotations

import sys
import time


class ProgressBar:
    """On a terminal it is redrawn ten times a second. Elsewhere it prints one line, at the end."""

    def __init__(self, label: str, total: int | None, done: int = 0) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[rate]:,.0f} rows/s"),
            console=Console(file=sys.stderr),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task(label, total=total, completed=done, rate=0.0)
        self._started = self._drawn = time.perf_counter()
        self._latest = (done, 0)
        self._bar.start()

    def update(self, done: int, rows: int) -> None:
        self._latest = (done, rows)
        if time.perf_counter() - self._drawn > 0.1:
            self._draw()

    def _draw(self) -> None:
        self._drawn = time.perf_counter()
        done, rows = self._latest
        self._bar.update(self._task, completed=done, rate=rows / (self._drawn - self._started), refresh=True)

    def close(self) -> None:
        self._draw()
        self._bar.stop()
