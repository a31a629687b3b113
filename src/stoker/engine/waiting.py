"""How a loop waits for its next batch: with a timeout, and with an eye on whatever could make it hang."""

from __future__ import annotations

import math
import os
import time
from queue import Empty, SimpleQueue
from typing import Any

from stoker.core.errors import ConfigError, WorkerError, warn
from stoker.runtime.resources import Resources

#: Without a timeout, a wait of this many seconds gets a warning.
PATIENCE = 60.0


class Waiter:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._pid = resources, os.getpid()
        #: Where another thread waits a batch ahead: since when the loop has waited. Only that counts.
        self.wanted_since = 0.0
        #: What has ended the scheduler's thread. The loop raises it.
        self.error: BaseException | None = None

    def wait(self, mailbox: SimpleQueue[Any], since: float) -> Any:
        """Returns what comes into the mailbox, or raises it."""
        resources, warned = self._resources, False
        timeout, executor = resources.settings.timeout, resources.executor
        while True:
            self.check_open()
            if mailbox.empty() and os.getpid() != self._pid:
                raise ConfigError("This loop began before a fork, which stops its threads. Start a new loop.")
            resources.loop_waits += since < math.inf
            try:
                outcome = mailbox.get(timeout=min((timeout or PATIENCE) / 4, 0.25))
                break
            except Empty:
                pass
            finally:
                resources.loop_waits -= since < math.inf
            if timeout and executor and executor.is_starting():
                since = max(since, time.perf_counter())
            if time.perf_counter() - max(since, self.wanted_since) > (timeout or PATIENCE) and not warned:
                step, warned = resources.slowest_step() or "a step", True
                message = f"batch has come for {timeout or PATIENCE:g} s: {step} is still running."
                if timeout:
                    raise WorkerError(f"No {message} If it is just slow, raise `timeout`.")
                warn(f"no {message} To make a hang an error, pass `timeout`.")
        self.check_open()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def check_open(self) -> None:
        if self._resources.stopped:
            raise ConfigError("The loader was closed during this loop. Start a new loop to use it again.")
        if self.error is not None:
            raise self.error
