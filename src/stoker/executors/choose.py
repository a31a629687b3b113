"""Picks the executor for a pipeline. None stands for the engine's own threads."""

from __future__ import annotations

from typing import Any

from stoker.core.executor import Executor

NAMES = ("auto", "threads")


def choose_executor(name: str, program: Any, user_code: bool, workers: int) -> Executor | None:
    return None
