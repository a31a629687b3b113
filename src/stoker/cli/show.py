"""`stoker show`."""

from __future__ import annotations

from typing import Annotated

import typer

from stoker.cli.layouts import opened
from stoker.cli.opening import Data, listed
from stoker.cli.terminal import busy, say
from stoker.showing.show import LEAST_SIZE, MOST_ROWS, MOST_SIZE


def show(
    data: Data,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The image to write.")
    ] = "grid.png",
    rows: Annotated[
        int, typer.Option("--rows", "-n", min=1, max=MOST_ROWS, metavar="N", help="How many to draw.")
    ] = 24,
    size: Annotated[
        int,
        typer.Option(min=LEAST_SIZE, max=MOST_SIZE, metavar="N", help="A picture's longer side, in pixels."),
    ] = 160,
    draw: Annotated[
        str | None, typer.Option(metavar="A,B", help="The columns to draw; by default, all images.")
    ] = None,
    first: Annotated[bool, typer.Option("--first", help="The first rows, not random ones.")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed draws other rows.")] = 0,
) -> None:
    """Draw some images with their labels, as a contact sheet.

    A look catches what no check can: shifted labels, turned photos, the wrong folder. To see the images \
after your own augmentations, call dataset.show() in Python.

    [dim]$ stoker show photos/train -o grid.png[/]
    """
    _, dataset, layout = opened(data)
    dataset = layout.labelled() if layout else dataset
    with busy("Drawing"):
        sheet = dataset.show(output, rows=rows, columns=listed(draw), shuffle=not first, seed=seed, size=size)
    say(f"Wrote {output}, {sheet.width:,} by {sheet.height:,} pixels.")
