"""The lines of `explain()` for image steps: whether each runs on the kernel and, if not, why."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from stoker.core.errors import ConfigError
from stoker.image import kernel
from stoker.image.counterparts import flattened
from stoker.image.map_image import MapImage
from stoker.image.stages import Placement, name_of


def placements_of(steps: Sequence[Any]) -> list[Placement]:
    """Returns where `map_image` would run these steps. If it would refuse them, that is their reason."""
    try:
        return list(MapImage(steps).placements)
    except ConfigError as error:
        return [Placement(name_of(step), str(error), None) for step in flattened(steps)]


def lines_for(placements: Sequence[Placement], built_in: str = "kernel") -> list[str]:
    """Returns an indented line for each step. Neighbouring views that run alike share their lines."""
    width = max((len(each.name) for each in placements), default=0)
    views = [
        (
            view,
            [
                f"{each.name:{width}}  {f'Python: {each.reason}' if each.reason else built_in}"
                for each in steps
            ],
        )
        for view, steps in itertools.groupby(placements, lambda each: each.view)
    ]
    lines = []
    for (shared, steps), alike in itertools.groupby(views, lambda view: (view[0] is None, view[1])):
        if not shared:
            first, *others = (view for view, _ in alike)
            lines.append(f"  views {first} to {others[-1]}:" if others else f"  view {first}:")
        lines += [("  " if shared else "    ") + step for step in steps]
    return lines


def explain_steps(step: MapImage) -> list[str]:
    """Returns the lines for a `map_image` or a `Compose`, with what keeps the whole of it off the kernel."""
    if step._first.decoder.mode == "RGBA":
        note = '  Pillow does the work, because of mode="RGBA". The kernel takes "RGB" and "L".'
        return [*lines_for(step.placements, "Pillow"), note]
    lines = lines_for(step.placements, "kernel" if kernel.native else "Pillow")
    if kernel.native is None or not kernel.native.JPEG_LIBRARY:
        return [*lines, f"  The image kernel was {kernel.describe()}"]
    return lines or ["  It only decodes, on the kernel."]
