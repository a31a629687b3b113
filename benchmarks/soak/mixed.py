"""Epochs of one long-lived loader over a mix of local and remote sources, whose reads fail at times."""

from __future__ import annotations

import random
from collections import Counter

import stoker
from benchmarks.soak.sources import ROWS, checked, survives
from benchmarks.soak.trouble import (
    OPTIONS,
    kill_a_worker,
    memory_in_use,
    require,
    through_json,
    watch_for_a_hang,
)

WEIGHTS = [4, 3, 2, 1]


def troubled_epoch(loader: stoker.Loader, epoch: int, chance: random.Random, events: Counter[str]):
    """The epoch's rows, and the loader that finished it."""
    seen: Counter[int] = Counter()
    loader.set_epoch(epoch)
    killed = False
    while True:
        for batch in loader:
            seen.update(checked(batch))
            # One death a loop: a row that is there at two would rightly be skipped.
            if not killed and chance.random() < 0.02:
                killed = kill_a_worker(chance, events)
            if chance.random() < 0.02:
                break
        else:
            return seen, loader
        events["breaks"] += 1
        state = through_json(loader.state_dict())
        if chance.random() < 0.5:
            loader = stoker.Loader(loader.dataset, chance.randint(16, 64), **OPTIONS)
            events["new loaders"] += 1
        loader.load_state_dict(state)
        loader.set_epoch(epoch)


def check_passes(total: Counter[int], epochs: int) -> None:
    """A part of a mix repeats no row before it has used all, so its weight tells how often each comes."""
    for part, weight in enumerate(WEIGHTS):
        passes = epochs * weight / WEIGHTS[0]
        for number in range(part * ROWS, (part + 1) * ROWS):
            expected = passes if part != 1 or survives(number) else 0
            require(
                abs(total[number] - expected) < 1, f"{epochs} epochs gave row {number} {total[number]} times."
            )


def run(data: stoker.Dataset, epochs: int, seed: int, events: Counter[str]) -> list[int]:
    """Returns the process's memory after each epoch."""
    chance, sizes, total = random.Random(seed), [], Counter[int]()
    loader = stoker.Loader(data, 32, **OPTIONS)
    with stoker.Loader(data, 500, executor="threads", **OPTIONS) as calm:
        for epoch in range(epochs):
            watch_for_a_hang()
            planned = Counter(row for batch in calm for row in checked(batch))
            seen, loader = troubled_epoch(loader, epoch, chance, events)
            require(seen == planned, f"Epoch {epoch} lost {planned - seen} and added {seen - planned}.")
            total += seen
            check_passes(total, epoch + 1)
            events["rows"] += seen.total()
            sizes.append(memory_in_use())
    return sizes
