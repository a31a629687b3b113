"""Loaders take turns, and fork their workers again and again beside other loaders at work."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import stoker
from benchmarks.soak.sources import checked
from benchmarks.soak.trouble import OPTIONS, memory_in_use, require, watch_for_a_hang

STEP_SECONDS = 0.03


class Shifted:
    """A step whose result the script changes before each loop. It uses NumPy, so each loop forks anew."""

    shift = 0

    def __call__(self, row: dict) -> dict:
        forked = int(hasattr(sys, "is_the_soak"))
        return {"x": row["x"], "level": np.add(row["level"], self.shift), "forked": forked}


def multiply(row: dict) -> dict:
    """Keeps OpenBLAS's threads at work, which a fork must not interrupt."""
    ones = np.ones((200, 200))
    return {**row, "level": int((ones @ ones).mean()) * row["level"] // 200}


@contextlib.contextmanager
def busy_loaders(data: stoker.Dataset, local: stoker.Dataset, events: Counter[str]) -> Iterator[None]:
    """Loops on other threads: one on Stoker's own threads, one with a function on them, one with workers."""
    stop = threading.Event()

    def loop(dataset: stoker.Dataset, **options: object) -> None:
        with stoker.Loader(dataset, 16, **OPTIONS, **options) as loader:
            while not stop.is_set():
                for batch in loader:
                    events["rows beside them"] += len(checked(batch))
                    # Without a training step, these loops would keep the GIL from the one under test.
                    if stop.wait(STEP_SECONDS):
                        return

    with ThreadPoolExecutor() as pool:
        loops = [
            pool.submit(loop, local),
            pool.submit(loop, local.map(multiply), executor="threads", num_workers=1),
            pool.submit(loop, data),
        ]
        try:
            yield
        finally:
            stop.set()
        for each in loops:
            each.result()


def alternate(local: stoker.Dataset, remote: stoker.Dataset, starts: int, events: Counter[str]) -> list[int]:
    """Runs `starts` loops, of five loaders in turn. Returns the process's memory after each."""
    # Only a fork sees this.
    sys.is_the_soak = True
    step, sizes = Shifted(), []
    parts = [part for data in (local, remote) for part in data.take(range(16)).split(0.75, 0.25)]
    expected = [sorted(row["x"] for row in part) for part in parts]
    parts, expected = [*parts, parts[0].stream()], [*expected, expected[0]]
    with contextlib.ExitStack() as stack:
        options = {**OPTIONS, "on_error": "raise"}
        loaders = [stack.enter_context(stoker.Loader(part.map(step), 2, **options)) for part in parts]
        for start in range(starts):
            watch_for_a_hang()
            step.shift, seen, forked = start, [], True
            for batch in loaders[start % len(loaders)]:
                seen += checked({**batch, "level": batch["level"] - start})
                forked &= batch["forked"].all()
            require(sorted(seen) == expected[start % len(loaders)], f"Start {start} gave the rows {seen}.")
            events["starts of workers"] += 1
            events["of them in fresh interpreters"] += int(not forked)
            sizes.append(memory_in_use())
    return sizes
