"""Many small reads at once, for footers and listings."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int = 32) -> list[R]:
    """`function` of each item, in order. The first error is raised, and no thread outlives the call."""
    every = list(items)
    if len(every) < 2 or threads < 2:
        return [function(item) for item in every]
    pool = ThreadPoolExecutor(threads, thread_name_prefix="stoker-open")
    try:
        context = contextvars.copy_context()
        return list(pool.map(lambda item: context.copy().run(function, item), every))
    finally:
        pool.shutdown(cancel_futures=True)
