"""`loader.report()`."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.engine.stats import RowError, Stats


@dataclass(frozen=True)
class Report:
    """Where an epoch's time went."""

    rows: int
    rows_per_second: float
    wait_fraction: float
    stages: dict[str, float]
    peak_bytes: int
    repeated: int
    skipped: int
    errors: list[RowError]

    @staticmethod
    def of(stats: Stats) -> Report:
        seconds = max(stats.latest - stats.started, 1e-9)
        with stats.lock:
            stages = {name: total.seconds for name, total in stats.totals.items()}
        return Report(
            stats.rows,
            stats.rows / seconds,
            stats.waited / seconds,
            stages,
            stats.peak_bytes,
            stats.repeated,
            stats.skipped,
            list(stats.errors),
        )
