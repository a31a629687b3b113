"""Chooses the rows for a contact sheet, and runs the dataset's steps on them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints, derive
from stoker.core.names import several_names
from stoker.engine.scan import evaluate
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.plan.permutation import permute
from stoker.showing.levels import origins_of
from stoker.showing.recordings import decoded_kinds
from stoker.showing.sheet import draw_sheet, draw_table
from stoker.showing.tiles import Tile, Tiler
from stoker.sources.suffixes import IMAGE_SUFFIXES

MOST_ROWS, LEAST_SIZE, MOST_SIZE = 1000, 32, 2048
_MOST_PIXELS = 100_000_000
#: Rows are made this many at a time, since without a resize each is held at its full size.
_AT_ONCE = 12
#: Where a `map` drops rows, at most this many are tried for each that is asked for.
_TRIES = 20


def show(
    node: Node,
    path: str | os.PathLike[str] | None,
    rows: int,
    columns: str | Sequence[str] | None,
    shuffle: bool,
    seed: int,
    size: int,
) -> Image.Image:
    _check(path, rows, size)
    tried = np.arange(min(len(node), rows * _TRIES))
    if not len(tried):
        raise ConfigError(f"show(): {node.describe()} has no rows.")
    numbers = permute(tried, len(node), derive(seed, "show")) if shuffle else tried
    columns = None if columns is None else several_names("show(): columns=", columns)
    tiler = Tiler(origins_of(node), node.classes, columns, size, decoded_kinds(node))
    pipeline, tiles = Pipeline.of(node), list[Tile]()
    try:
        while len(numbers) and (count := min(rows - len(tiles), _AT_ONCE)):
            tiles += _tiles(pipeline, numbers[:count], tiler)
            numbers = numbers[count:]
    finally:
        pipeline.release()
    cells = [text for tile in tiles for text in tile.cells.values()]
    if any(tile.pictures for tile in tiles):
        sheet = draw_sheet(tiles, size)
    elif all(text.lower().endswith(IMAGE_SUFFIXES) for text in cells):
        raise _nothing_to_draw(node, tiles)
    else:
        sheet = draw_table(tiles)
    if path is not None:
        sheet.save(path)
    return sheet


def _check(path: object, rows: int, size: int) -> None:
    if path is not None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"show(): its first argument is a file to write. Did you mean rows={path!r}?")
        if Image.registered_extensions().get(Path(path).suffix.lower()) not in Image.SAVE:
            raise ConfigError(f'show(): {quoted([path])} names no image format. End it in ".png" or ".jpg".')
    for name, value, least, most in (("rows", rows, 1, MOST_ROWS), ("size", size, LEAST_SIZE, MOST_SIZE)):
        if not isinstance(value, int | np.integer) or not least <= value <= most:
            raise ConfigError(f"show(): {name}={value!r} must be a whole number from {least} to {most:,}.")
    if rows * size * size > _MOST_PIXELS:
        raise ConfigError(f"show(): {rows} pictures of {size} pixels make too large a sheet. Lower either.")


def _tiles(pipeline: Pipeline, numbers: Ints, tiler: Tiler) -> Iterator[Tile]:
    delivery = evaluate(pipeline, numbers)
    table = delivery.batch
    made = dict(zip(table.slots.tolist(), table.finished_rows().rows, strict=True)) if delivery.rows else {}
    failed = {failure.position: failure.record for failure in delivery.failures}
    for slot, number in enumerate(numbers.tolist()):
        if slot in failed:
            yield Tile((), "", failed[slot].place, failed[slot].cause)
        elif slot in made:
            yield tiler.tile(made[slot], number)


def _nothing_to_draw(node: Node, tiles: list[Tile]) -> Exception:
    if not tiles:
        return DataError("show(): every row that was tried was dropped.")
    if failed := next((tile for tile in tiles if tile.error), None):
        return DataError(f"{failed.name}: {failed.error}")
    among = "" if (names := node.names) is None else f" among the columns {quoted(names)}"
    return ConfigError(
        f"show(): there is no image{among}. It draws images' bytes, PIL images and arrays of pixels. If a "
        'column names files, read them first, as in .load_files("image", "{path}").'
    )
