"""The reasons why a pipeline cannot run in forked workers, and how they are recognised."""

from __future__ import annotations

import enum
import errno
import re
import sys
from typing import Any


class ForkFault(enum.Enum):
    """Each value completes a sentence for the user."""

    CONNECTION = "it uses a connection or a pipe that your script has opened"
    CUDA = "it uses a GPU that your script has already used"
    LIBRARY = "a library that it uses refuses to work in a copy of your process"
    POOL = "it holds a thread pool or a process pool that your script has started"
    DEADLOCK = "it waited for a thread of your script, such as those of Polars or obstore"
    CRASH = "it crashed in a copy of your process"
    NO_FORK = "the system could not make a copy of your process"


#: Whole phrases, because an error may quote a row's text.
_PHRASES = {
    ForkFault.CUDA: re.compile(
        r"Cannot re-initialize \w+ in forked subprocess|CUDA initialized before forking"
        r"|CUDA (error|failure 3): initialization error|CUDA driver initialization failed"
        r"|cudaErrorInitializationError|CUDA_ERROR_NOT_INITIALIZED"
    ),
    ForkFault.LIBRARY: re.compile(
        r"Unable to handle autograd's threading in combination with fork-based multiprocessing"
        r"|(This class|lance) is not fork-safe"
        r"|it was forked after its parent had read remote data|This loop began before a fork"
    ),
}


def fault_behind(error: BaseException | None) -> ForkFault | None:
    """Returns why `error`, or one that led to it, might not have happened in a process that is no fork."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if getattr(error, "errno", None) == errno.EBADF:
            return ForkFault.CONNECTION
        for fault, phrases in _PHRASES.items():
            if phrases.search(str(error)):
                return fault
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None


def is_started_pool(value: Any) -> bool:
    """Whether `value` is a pool with running threads. In a fork, it would accept work and never do it."""

    def is_a(module: str, name: str) -> bool:
        return issubclass(type(value), getattr(sys.modules.get(module), name, ()))

    if is_a("concurrent.futures.thread", "ThreadPoolExecutor"):
        return bool(vars(value).get("_threads")) and not value._shutdown
    if is_a("concurrent.futures.process", "ProcessPoolExecutor"):
        return bool(vars(value).get("_processes")) and not value._shutdown_thread
    return is_a("multiprocessing.pool", "Pool") and vars(value).get("_state") == "RUN"
