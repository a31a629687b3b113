"""The Executor protocol: runs a job somewhere else, and returns a future."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from stoker.core.buffers import BufferPool
from stoker.protocols.transform import Allocate, Context


class Monitor:
    """What the place where a job runs gives it, and learns from it."""

    #: See `Context.on_row`.
    on_row: Callable[[Context, int], None] | None = None

    def enter(self, step: int, slots: Any) -> None:
        """Step number `step` is starting on the job's rows at `slots`."""

    def allocator(self, step: int) -> Allocate | None:
        """Returns what gives a step its part of a batch that several jobs fill, if this is one of them."""
        return None

    def other_threads(self) -> object:
        """Returns a value that changes when another thread begins a step, or None if one is in other code."""
        return ()


class Job(Protocol):
    """A picklable piece of work. The program, which all jobs share, is sent to each worker once."""

    def run(self, program: Any, monitor: Monitor) -> Any: ...

    def without(self, step: int, slot: int, error: Exception) -> Job:
        """This job, with the row at `slot` failing with `error` instead of entering `step`."""


class Executor(ABC):
    #: How many jobs run at once.
    workers: int
    #: Whether jobs should read their own rows, because workers are on other machines.
    reads: bool = False

    @abstractmethod
    def submit(self, job: Job, buffers: BufferPool) -> Future[Any]:
        """Never blocks. The result's arrays are writable. The future may be cancelled until it is done.

        A result of None hands the job back, to be run on a thread.
        """

    @abstractmethod
    def close(self) -> None:
        """Stops every worker, whatever it is doing."""

    def begin_loop(self, *, has_work: bool) -> None:  # noqa: B027
        """Makes later jobs see the user's objects as they are now. The loop's thread calls it.

        Without `has_work`, no job that calls a user's function is expected, and no worker starts yet.
        """

    def rest(self) -> None:  # noqa: B027
        """Gives up what is quick to get again, since no loop is under way. Any thread may call it."""

    def is_starting(self) -> bool:
        """Whether workers are still being set up, which does not count towards a timeout."""
        return False

    def running_steps(self) -> list[int]:
        """The number of each step that a worker is in, the longest-running first."""
        return []
