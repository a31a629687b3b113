"""`Views`, the step that makes several images of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stoker.core.errors import ConfigError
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
        self._settle(pipelines=pipelines)
