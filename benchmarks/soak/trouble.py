"""What the soak does to loaders, and how it notices a wrong row or a hang."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import random
import sys
from collections import Counter
from typing import Any

import psutil

HANG_SECONDS = 120
OPTIONS = {"shuffle": True, "shuffle_window": 300, "on_error": "skip", "output": "numpy", "memory": "32MiB"}


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(message)


def watch_for_a_hang() -> None:
    """Ends the process with every thread's stack, unless it is called again in time."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)


def kill_a_worker(chance: random.Random, events: Counter[str]) -> bool:
    """Kills one of this process's workers, or the template that they are forked from, if there is any."""
    if workers := psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            chance.choice(workers).kill()
        events["killed workers"] += 1
    return bool(workers)


def through_json(state: Any) -> Any:
    return json.loads(json.dumps(state))


def memory_in_use() -> int:
    return psutil.Process().memory_info().rss
