"""`Views`, the step that makes several images of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stoker.core.errors import ConfigError
from stoker.image.counterparts import StepList, torchvision_name
from stoker.image.steps import Step


@dataclass(frozen=True, init=False)
class Views(Step):
    """Makes several images of each one, and decodes it only once. It is the last step of `map_image`.

    Each pipeline is a list of steps or a `Compose`, and has draws of its own. The steps before `Views` are
    applied once for all. The column arrives as a tuple, with one batched tensor for each pipeline.
    """

    pipelines: tuple[Any, ...]

    def __init__(self, *pipelines: Any) -> None:
        if not pipelines:
            raise ConfigError(
                "Views: give it a pipeline for each view, as in Views(weak_steps, strong_steps)."
            )
        if any(_lacks_a_star(pipeline, alone=len(pipelines) == 1) for pipeline in pipelines):
            raise ConfigError(
                "Views: it was given a list of pipelines, which would be chained into one view. Unpack the "
                "list, as in Views(*pipelines). To chain them, write [*first, *second] or use a Compose."
            )
        self._settle(pipelines=pipelines)


def _lacks_a_star(given: Any, *, alone: bool) -> bool:
    """Whether it is a list of several views' pipelines, rather than the steps of one view."""
    if not isinstance(given, list | tuple) or len(given) < 2:
        return False
    if all(isinstance(each, list | tuple) for each in given):
        return True
    # Beside other views, a list of different `Compose`s is a likely way to write one pipeline.
    are_whole = (
        isinstance(each, list | tuple | StepList) or torchvision_name(each) == "Compose" for each in given
    )
    return all(are_whole) and (alone or all(each is given[0] for each in given))
