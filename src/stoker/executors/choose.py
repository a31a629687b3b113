"""Picks the executor for a pipeline. None stands for the engine's own threads."""

from __future__ import annotations

from typing import Any

from stoker.core.errors import ConfigError, describe
from stoker.protocols.executor import Executor

NAMES = ("auto", "threads", "processes", "ray")


def choose_executor(
    name: str, program: Any, user_code: bool, workers: int, asked: bool = True
) -> Executor | None:
    """`asked` is whether the user chose `workers`. If not, Ray uses the whole cluster."""
    if not workers or name == "threads" or (name == "auto" and not user_code):
        return None
    from stoker.executors.pickling import PickledProgram
    from stoker.executors.processes import ProcessExecutor, warn_of_threads

    try:
        pickled = PickledProgram(program if name == "ray" else program.without_sources())
    except Exception as error:
        cause = f"the pipeline cannot be pickled ({describe(error)})"
        if name != "auto":
            raise ConfigError(
                f'executor="{name}": {cause}. Create what cannot be pickled inside the function on first '
                'use, or pass executor="threads".'
            ) from error
        warn_of_threads(cause)
        return None
    if name == "ray":
        from stoker.executors.cluster import RayExecutor

        return RayExecutor(pickled, workers if asked else None)
    return ProcessExecutor(pickled, workers, optional=name == "auto")
