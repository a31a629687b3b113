"""Runs a job's loops on 1 to 3 ranks, whose number and batch size change whenever the loop is broken off."""

from __future__ import annotations

import contextlib
import random
from collections import Counter
from typing import Any

import stoker
from benchmarks.soak.jobs import Job
from benchmarks.soak.trouble import (
    OPTIONS,
    kill_a_worker,
    memory_in_use,
    require,
    through_json,
    watch_for_a_hang,
)

#: The chances at each step. A loop has some twenty steps, so most are broken off, and many lose a worker.
BREAK_CHANCE, KILL_CHANCE = 0.07, 0.1


class Training:
    """The ranks of one job, all in this process. Only their saved state lasts from one start to the next."""

    def __init__(self, job: Job, seed: int, events: Counter[str]) -> None:
        self.job, self.seed, self.events = job, seed, events
        self.chance = random.Random(f"{job.name} {seed}")
        self.state: Any = None
        #: What has been delivered and not yet checked, in order, and how many rows of it filled up batches.
        self.items: list[int] = []
        self.repeated = 0
        #: The steps of the current loop so far, and the passes that have been checked.
        self.steps = self.checked_passes = 0

    def loop(self, epoch: int) -> None:
        self.steps = 0
        while not self._start_and_step(epoch):
            self.events["breaks"] += 1
        if steps := self.job.options.get("steps"):
            self._require(self.steps == steps, f"loop {epoch} had {self.steps} steps")
            self._check_whole_passes()
        else:
            self._check(self.items, self.job.expected(epoch), f"epoch {epoch}")
            self.items, self.repeated = [], 0

    def _start_and_step(self, epoch: int) -> bool:
        """Makes new loaders, resumes, and steps until a break or the loop's end. Returns whether it ended."""
        job, chance = self.job, self.chance
        world_size, batch_size = chance.randint(1, job.most_ranks), chance.randint(*job.batch_sizes)
        options = OPTIONS | {"seed": self.seed, "world_size": world_size}
        options |= {"num_workers": 2 if world_size == 1 else 1} | job.options
        is_stream = isinstance(job.data, stoker.Stream)
        with contextlib.ExitStack() as stack:
            loaders = [stoker.Loader(job.data, batch_size, rank=n, **options) for n in range(world_size)]
            for loader in map(stack.enter_context, loaders):
                if self.state is not None:
                    loader.load_state_dict(self.state)
                loader.set_epoch(epoch)
            has_ended = self._step([iter(loader) for loader in loaders], batch_size, is_stream=is_stream)
            self.repeated += sum(loader.report().repeated for loader in loaders)
            states = [through_json(loader.state_dict()) for loader in loaders]
        if not is_stream and job.options.get("equal_steps", True):
            self._require(all(state == states[0] for state in states), f"the ranks' states differ: {states}")
        self.state = states if is_stream else states[0]
        return has_ended

    def _step(self, loops: list[Any], batch_size: int, *, is_stream: bool) -> bool:
        killed = False
        while batches := [batch for loop in loops if (batch := next(loop, None)) is not None]:
            in_step = len(batches) == len(loops)
            self._require(in_step or not self.job.options.get("equal_steps", True), "a rank ended early")
            self.steps += 1
            for batch in batches:
                self._require(max(map(len, batch.values())) <= batch_size, "a batch is too large")
                self.items += self.job.items_of(batch)
                self.events["batches of streams" if is_stream else "batches of other kinds"] += 1
            # One death for each start: a row that is there at two would rightly be skipped.
            if not killed and self.chance.random() < KILL_CHANCE:
                killed = kill_a_worker(self.chance, self.events)
            # A dataset's state is the whole job's, which it cannot be once some ranks have ended.
            if self.chance.random() < BREAK_CHANCE and (in_step or is_stream):
                return False
        return True

    def _check_whole_passes(self) -> None:
        """Checks the passes that have been completed, of each part if the job is a mix."""
        rest = []
        for part in self.job.parts or [self.job.expected(0)]:
            own = [item for item in self.items if item in part]
            while len(own) >= part.total() and not part - Counter(own):
                end = _end_of_pass(own, part)
                self._check(own[:end], part, f"pass {self.checked_passes}")
                own, self.checked_passes = own[end:], self.checked_passes + 1
            self._require(len(own) < part.total() + self.repeated, f"a pass lacks {part - Counter(own)}")
            rest += own
        self._require(set(self.items) <= set(self.job.expected(0)), "there are rows that should not be")
        self.items = rest

    def _check(self, items: list[int], expected: Counter[int], what: str) -> None:
        seen = Counter(items)
        lost, added = expected - seen, seen - expected
        is_filling = (
            added.keys() <= expected.keys() and added.total() <= self.repeated * self.job.items_in_a_row
        )
        self._require(not lost and is_filling, f"{what} lost {lost} and added {added}")

    def _require(self, condition: object, message: str) -> None:
        require(condition, f"{self.job.name}, with --seed {self.seed}: {message}.")


def _end_of_pass(items: list[int], part: Counter[int]) -> int:
    """Returns how many of `items` it takes until each of the part's has come."""
    firsts = {item: index for index, item in reversed(list(enumerate(items)))}
    return max(firsts[item] for item in part) + 1


def run(jobs: list[Job], rounds: int, seed: int, events: Counter[str]) -> list[int]:
    """Runs `rounds` loops of each job. Returns the process's memory after each round."""
    trainings, sizes = [Training(job, seed, events) for job in jobs], []
    for epoch in range(rounds):
        for training in trainings:
            watch_for_a_hang()
            training.loop(epoch)
        sizes.append(memory_in_use())
    return sizes
