"""Picks the executor for a pipeline. None stands for the engine's own threads."""

from __future__ import annotations

from typing import Any

from stoker.protocols.executor import Executor

NAMES = ("auto", "threads", "processes", "ray")


def choose_executor(
    name: str, program: Any, user_code: bool, workers: int, asked: bool = True
) -> Executor | None:
    """`asked` is whether the user chose `workers`. If not, Ray uses the whole cluster."""
    if not workers or name == "threads" or (name == "auto" and not user_code):
        return None
    if name == "ray":
        from stoker.executors.cluster import RayExecutor

        return RayExecutor(program, workers if asked else None)
    from stoker.executors.processes import ProcessExecutor

    return ProcessExecutor(program.without_sources(), workers, optional=name == "auto")
