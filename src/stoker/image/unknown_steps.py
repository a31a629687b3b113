"""Decides whether the steps that are not on the kernel may run beside labels and paired images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from stoker.core.errors import ConfigError, quoted, warn
from stoker.image.counterparts import moves_pixels
from stoker.image.fused import Fused
from stoker.image.isolation import isolated
from stoker.image.labels import SizeChange
from stoker.image.pixels import from_pil, to_tensor
from stoker.image.probe import Function, moves_pattern, only_pads, only_resizes
from stoker.image.row import Row
from stoker.image.stages import Foreign, Stage, moves_labels, name_of

T = TypeVar("T")
_USE_ALBUMENTATIONS = "pass an Albumentations Compose itself as a step"


@dataclass
class _Findings:
    #: The name of a step that moves pixels.
    mover: str | None = None
    #: The name of one that blurs so much that a small move cannot be told from its blur.
    doubtful: str | None = None
    #: How the steps change the size, if labels can follow that.
    change: SizeChange | None = None


def check_beside_labels(asker: str, stages: Sequence[Stage], channels: int) -> SizeChange | None:
    """Refuses a step that would leave labels behind. Returns the change of size that they can follow."""
    functions = [stage.function for stage in _foreign(stages).values()]
    found, seen = _Findings(next((name_of(one) for one in functions if moves_pixels(one)), None)), ""
    if not found.mover and None in map(moves_pixels, functions):
        found = _apart(asker, lambda: _tried(stages, channels), found)
        seen = " On a test pattern, it moved them."
    if found.mover:
        raise ConfigError(
            f"{asker}: {quoted([found.mover])} would move the image's pixels but not the masks, boxes or key "
            f"points.{seen} Use the steps of stoker.image, {_USE_ALBUMENTATIONS}, or transform image and "
            "labels together in map()."
        )
    if found.doubtful:
        warn(
            f"{asker}: {quoted([found.doubtful])} blurs a test pattern and shifts parts of it. If it also "
            "turns or zooms the image, the labels do not follow. Use the steps of stoker.image for that."
        )
    return found.change


def check_for_pairs(asker: str, stages: Sequence[Stage], channels: int) -> None:
    """Refuses a step that would move each of a row's images in another way."""
    unknown = [stage for stage in _foreign(stages).values() if moves_pixels(stage.function) is None]

    def tried() -> list[bool | None]:
        return [moves_pattern(stage.function, stage.form, channels, if_unseeded=True) for stage in unknown]

    moves: list[bool | None] = _apart(asker, tried, []) if unknown else []
    if True in moves:
        raise ConfigError(
            f"{asker}: {quoted([name_of(unknown[moves.index(True)].function)])} moves pixels by a random "
            f"generator of its own, so a row's images would not match. Draw from stoker.rng(), or "
            f"{_USE_ALBUMENTATIONS}."
        )


def _foreign(stages: Sequence[Stage]) -> dict[int, Foreign]:
    return {at: one for at, one in enumerate(stages) if isinstance(one, Foreign) and not one.albumentations}


def _apart(asker: str, trial: Callable[[], T], otherwise: T) -> T:
    if (result := isolated(trial)) is not None:
        return result
    warn(f"{asker}: its functions could not be tried on a test pattern. Make sure that they move no pixels.")
    return otherwise


def _tried(stages: Sequence[Stage], channels: int) -> _Findings:
    moving = [at for at, stage in enumerate(stages) if moves_labels(stage)]
    foreign, found = _foreign(stages), _Findings()
    last = max(moving, default=0)
    before_last = _functions_of(stages[:last], channels) if min(foreign) < last else None
    if before_last and only_pads(before_last, channels):
        found.change, foreign = "pad", {at: stage for at, stage in foreign.items() if at > last}
    for at, stage in foreign.items():
        alone = partial(moves_pattern, stage.function, stage.form, channels)
        if moves_pixels(stage.function) is not None or not alone():
            continue
        # The next function may undo it, or its input may have been guessed wrongly.
        end = next((later for later in moving if later > at), len(stages))
        if moves_pattern(_functions_of(stages[:end], channels), "pil", channels) is False:
            continue
        if alone(lenient=True):
            return _Findings(mover=name_of(stage.function))
        found.doubtful = name_of(stage.function)
    if before_last and not found.change and only_resizes(before_last, channels):
        found.change = "resize"
    return found


def _functions_of(stages: Sequence[Stage], channels: int) -> Function:
    """Joins the foreign steps, and the conversions between them, into one function of a PIL image."""
    kept = [
        Fused(stage.decoder, conversion=stage.conversion, form=stage.form)
        if isinstance(stage, Fused)
        else replace(stage, gates=())
        for stage in stages
        if isinstance(stage, Fused) or not stage.albumentations
    ]

    def run(picture: Any) -> Any:
        row = Row("", channels, np.zeros(1, np.uint64), {})
        row.take(from_pil(picture), "pil")
        row.run(kept)
        return to_tensor(np.array(row.result()))

    return run
