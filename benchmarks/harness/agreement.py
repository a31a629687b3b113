"""Records what contenders deliver, and checks that it is the same."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness.workload import Batch, Check


class Disagreement(Exception):
    """A contender does not do the job that the others do."""


class Recorder(ExitStack):
    """Writes to files, so that the record does not count as the contender's memory."""

    def __init__(self, check: Check, folder: Path) -> None:
        super().__init__()
        self._check, self._folder, self._batches = check, folder, 0
        self._keys, self._samples = (self.enter_context((folder / n).open("wb")) for n in ("keys", "samples"))

    def see(self, batch: Batch) -> None:
        keys = as_array(batch[self._check.key]).astype(np.int64, copy=False)
        keys = keys.reshape(len(keys), -1)[:, 0]
        self._keys.write(keys.tobytes())
        if self._batches % self._check.every == 0:
            sample = np.column_stack([keys, self._check.values(batch)]).astype(np.float64, copy=False)
            self._samples.write(sample.tobytes())
            if not self._batches:
                (self._folder / "form").write_text(json.dumps([sample.shape[1], _form_of(batch)]))
        self._batches += 1


def as_array(value: object) -> np.ndarray:
    return value.cpu().numpy() if hasattr(value, "cpu") else np.asarray(value)


def _form_of(batch: Batch) -> dict[str, str]:
    """The type and row shape of each floating-point column. Peers differ in the width of their integers."""
    columns = {name: value for name, value in batch.items() if "float" in str(getattr(value, "dtype", ""))}
    return {name: f"{value.dtype}{list(value.shape[1:])}" for name, value in columns.items()}


@dataclass(frozen=True)
class Record:
    keys: np.ndarray
    #: The distinct keys among the sampled rows, ascending, and the mean of each one's values.
    sampled: np.ndarray
    values: np.ndarray
    form: dict[str, str]

    @staticmethod
    def read(folder: Path) -> Record:
        width, form = json.loads((folder / "form").read_text())
        samples = np.fromfile(folder / "samples", np.float64).reshape(-1, width)
        sampled, group, counts = np.unique(samples[:, 0], return_inverse=True, return_counts=True)
        sums = np.column_stack([np.bincount(group, column) for column in samples[:, 1:].T])
        return Record(np.fromfile(folder / "keys", np.int64), sampled, sums / counts[:, None], form)


def check_epoch(record: Record, check: Check, rows: float | None) -> None:
    """`rows` is what a whole epoch holds, or None if the record may be of a part."""
    if check.unique and (repeats := int((np.diff(np.sort(record.keys)) == 0).sum())):
        raise Disagreement(f"{repeats:,} rows came twice in one epoch")
    if rows is not None and abs(len(record.keys) - rows) >= max(1, check.slack * rows):
        raise Disagreement(f"an epoch had {len(record.keys):,} rows, not {rows:,.0f}")


def check_against(record: Record, reference: Record, check: Check) -> int:
    """Returns the number of keys that were compared."""
    if record.form != reference.form:
        raise Disagreement(f"it delivers {record.form}, not {reference.form}")
    common, here, there = np.intersect1d(record.sampled, reference.sampled, True, return_indices=True)
    if not len(common):
        raise Disagreement("it delivered none of the rows that it could be compared on")
    check.compare(record.values[here], reference.values[there])
    return len(common)


def equal(ours: np.ndarray, theirs: np.ndarray, tolerance: float = 0.0) -> None:
    differing = ~(np.abs(ours - theirs).mean(axis=1) <= tolerance)
    if differing.any():
        raise Disagreement(f"{differing.sum():,} of {len(ours):,} rows differ")


def alike(ours: np.ndarray, theirs: np.ndarray) -> None:
    """For random steps: each value follows its key, and has the same mean within sampling error."""
    for index, (one, other) in enumerate(zip(ours.T, theirs.T, strict=True)):
        noise = 4 / np.sqrt(len(one))
        if not abs(np.mean(one - other)) <= 0.15 * np.std(other) + noise * np.std(one - other):
            raise Disagreement(f"value {index} has the mean {one.mean():.3f}, not {other.mean():.3f}")
    # Unrelated rows give 0 here, and two random crops of the same photos about 0.7.
    following = np.mean([np.corrcoef(pair)[0, 1] for pair in zip(ours.T, theirs.T, strict=True)])
    if not following > 0.4:
        raise Disagreement(f"rows with the same key are unrelated (correlation {following:.2f})")
