"""What a loader's order depends on, including the weights and lengths that must be read first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints, digest
from stoker.engine.scan import scanning_on
from stoker.graph.chain import Step
from stoker.graph.node import Node, Wrapper
from stoker.graph.subset import Subset
from stoker.graph.union import Union
from stoker.loading.options import Options
from stoker.plan.epoch import Draw, Recipe
from stoker.queries import balancing_weights, lengths_of, numbers_of


def recipe_for(node: Node, options: Options) -> Recipe:
    with scanning_on(options.executor, options.num_workers):
        return _recipe(node, options)


def _recipe(node: Node, options: Options) -> Recipe:
    if not len(node):
        raise ConfigError(f"{node.describe()} has no rows. Check its path, and any filter, take or split.")
    if node.redraws() and (options.weights is not None or options.fixed_shares):
        raise ConfigError(
            f"`{'fixed_shares' if options.fixed_shares else 'weights'}` cannot be combined with a mix or an "
            "unaligned zip, which draws its own rows in each epoch. Leave it out, or use stoker.concat."
        )
    return Recipe(
        node.layout(),
        options.seed,
        options.shuffle,
        options.shuffle_window,
        options.fixed_shares,
        None if options.weights is None else _weights(node, options.weights),
        None if options.bucket_by is None else _lengths(node, options.bucket_by),
        node.lanes(),
    )


def identity_of(node: Node, recipe: Recipe, options: Options) -> dict[str, Any]:
    """What a checkpoint must agree on. The window and the blocks count only where they shape the order."""
    layout = recipe.layout
    windowed = not layout.direct and (recipe.shuffle or options.bucket_by is not None)
    return {
        "rows": layout.rows,
        "seed": recipe.seed,
        "shuffle": recipe.shuffle,
        "fixed_shares": recipe.fixed_shares,
        "weights": None if recipe.weights is None else digest(recipe.weights),
        "bucket_by": options.bucket_by,
        "data": digest(node.fingerprint(), layout.blocks if windowed else None),
        "shuffle_window": min(recipe.window, layout.rows) if windowed else None,
    }


def _weights(node: Node, given: Any) -> NDArray[np.float64]:
    if isinstance(given, str):
        balanced = given == "balanced" and given not in (node.names() or ())
        weights = balancing_weights(node, "label") if balanced else numbers_of(node, given, "weights")
    else:
        try:
            weights = np.array(np.asarray(given), np.float64)
        except (TypeError, ValueError) as error:
            raise ConfigError(f'`weights` must be a column, numbers or "balanced" ({error}).') from error
    if weights.shape != (len(node),):
        raise ConfigError(
            f"`weights` has shape {weights.shape}, but needs one for each of {len(node):,} rows."
        )
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ConfigError(
            f"`weights` must be finite and not negative, but row {bad[0]} has {weights[bad[0]]}."
        )
    if not weights.any():
        raise ConfigError("`weights` are all 0, so no row can be drawn.")
    return weights


def _lengths(node: Node, column: str) -> Callable[[Ints, Draw], Ints]:
    """A mix draws other rows in each epoch, so its parts are measured, and asked through it."""
    if not node.redraws():
        return partial(_look_up, lengths_of(node, column))
    if isinstance(node, Union):
        return partial(_ask_parts, node, [_lengths(child, column) for child in node.children])
    if isinstance(node, Subset):
        return partial(_ask_child, node, _lengths(node.child, column))
    if isinstance(node, Wrapper) and not (
        isinstance(node, Step) and column not in (node.child.names() or [column])
    ):
        return _lengths(node.child, column)
    raise ConfigError(
        f"bucket_by: {quoted([column])} must come from the parts of a mix, or from an aligned zip."
    )


def _look_up(lengths: NDArray[Any], rows: Ints, draw: Draw) -> Ints:
    return lengths[rows]


def _ask_child(node: Subset, lengths: Callable[[Ints, Draw], Ints], rows: Ints, draw: Draw) -> Ints:
    return lengths(node.child_rows(rows), draw)


def _ask_parts(node: Union, parts: list[Callable[[Ints, Draw], Ints]], rows: Ints, draw: Draw) -> Ints:
    lengths = np.empty_like(rows)
    for part, indices, part_rows, part_draw in node.branches(rows, draw):
        lengths[indices] = parts[part](part_rows, part_draw)
    return lengths
