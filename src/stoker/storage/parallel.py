"""Many small reads at once, for footers and listings."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int = 32) -> list[R]:
    """Maps `function` over the items on threads, in order. It raises the first error and leaves no thread."""
    every = list(items)
    if len(every) < 2 or threads < 2:
        return [function(item) for item in every]
    pool = ThreadPoolExecutor(threads, thread_name_prefix="stoker-open")
    try:
        context = contextvars.copy_context()
        return list(pool.map(lambda item: context.copy().run(function, item), every))
    finally:
        pool.shutdown(cancel_futures=True)
