"""What a loader's order depends on, including the weights and lengths that must be read first."""

from __future__ import annotations

from dataclasses import astuple
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError
from stoker.core.keys import digest
from stoker.graph.chain import Leaf, Numbered, Step
from stoker.graph.node import Node
from stoker.graph.union import Mix, has_lanes, shuffled_parts
from stoker.loading.measures import Measured, in_version, measure_groups, measure_lengths, warn_of_functions
from stoker.loading.options import Options
from stoker.plan.epoch import Recipe
from stoker.plan.given import GivenOrder
from stoker.plan.striping import Striping, rows_to_mix
from stoker.queries import balancing_weights, numbers_of


def recipe_for(node: Node, options: Options) -> Recipe:
    """Call it under `scanning_on`, since it may take a pass over the data."""
    if not len(node):
        raise ConfigError(f"{node.describe()} has no rows. Check its path, and any filter, take or split.")
    for name in ("fixed_shares", "weights", "order"):
        if node.redraws and options.uses(name):
            raise ConfigError(
                f"`{name}` cannot be combined with a mix or an unaligned zip, which draws its own rows in "
                "each epoch. Leave it out, or use stoker.concat."
            )
    order = None if options.order is None else GivenOrder(options.order, len(node))
    groups = None if options.group_by is None else measure_groups(node, options.group_by)
    return Recipe(
        node.layout(),
        options.seed,
        options.shuffle,
        options.shuffle_window,
        options.fixed_shares,
        None if options.weights is None else _weights(node, options.weights),
        None if options.bucket_by is None else measure_lengths(node, options.bucket_by),
        cast(Any, node.lanes) if has_lanes(node) else None,
        needed_window=_needed_window(node) if options.shuffle and not options.shuffle_window else 0,
        groups=groups,
        order=order,
        cuts=bool(groups or options.max_tokens or (order and options.bucket_by is not None)),
        steps_vary=_steps_vary(node, options, groups),
        steps=options.steps,
    )


def _steps_vary(node: Node, options: Options, groups: Measured | None) -> bool:
    """Whether epochs may differ in their number of batches."""
    draws = options.weights is not None or options.order is not None
    if options.max_tokens:
        return draws or options.shuffle or node.redraws
    if groups is None or draws or not node.redraws:
        return groups is not None and draws
    # A plain mix takes equally many rows from a part in every epoch, so it may be grouped by its parts.
    while isinstance(node, Step | Numbered):
        node = node.child
    parts = [groups.parts.get(child) for child in node.children]
    return not isinstance(node, Mix) or any(part is None or (part != part[:1]).any() for part in parts)


def _needed_window(node: Node) -> int:
    """Returns the rows that a window needs. Data that fits a window's bytes is shuffled as a whole."""
    layout = node.layout()
    short, most = layout.short_window(), layout.default_window()
    if layout.direct or short == most:
        return 0
    if layout.rows <= most:
        return most
    parts = shuffled_parts(node)
    return max((int(rows_to_mix(p.layout(), int(short * share)) / share) for p, share in parts), default=0)


def identity_of(node: Node, recipe: Recipe, options: Options) -> dict[str, Any]:
    """What a checkpoint must agree on. The window and the blocks count only where they shape the order."""
    layout = recipe.layout
    windowed = not layout.direct and (recipe.shuffle or options.bucket_by is not None)
    # A mix shuffles each part by its blocks, and data in order is bucketed a window at a time.
    order: list[object] = []
    if isinstance(recipe.lengths, Measured):
        order += [recipe.window if layout.direct and not recipe.shuffle else None]
        order += [in_version(lengths, recipe.version) for lengths in recipe.lengths.parts.values()]
    if isinstance(recipe.groups, Measured):
        order += recipe.groups.parts.values()
    if node.redraws and recipe.shuffle:
        layouts = (leaf.layout() for leaf in node.walk() if isinstance(leaf, Leaf))
        order += [None if each.direct else digest(each.blocks) for each in layouts]
    if recipe.shuffle and recipe.version > 1:
        # How finely blocks are cut follows the reader's columns. With `rows` of 0, this holds for any ranks.
        for part, share in shuffled_parts(node):
            if len(part) > (window := max(int(recipe.window * share), 1)):
                order += astuple(Striping.choose(part.layout(), window, 0))
    optional = {
        "order": digest(*order) if order else None,
        "group_by": options.group_by,
        "by_tokens": True if options.max_tokens else None,
        "order_rows": recipe.total if recipe.order else None,
        "steps": recipe.steps,
    }
    return {
        **{name: value for name, value in optional.items() if value is not None},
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
        balanced = given == "balanced" and given not in (node.names or ())
        warn_of_functions(node, "weights", "label" if balanced else given)
        weights = balancing_weights(node, "label") if balanced else numbers_of(node, given, "weights")
    else:
        try:
            weights = np.array(np.asarray(given), np.float64)
        except (TypeError, ValueError) as error:
            raise ConfigError(f'`weights` must be a column, numbers or "balanced" ({error}).') from error
    if weights.shape != (len(node),):
        raise ConfigError(f"`weights` has shape {weights.shape}, not one for each of {len(node):,} rows.")
    for row in np.flatnonzero(~np.isfinite(weights) | (weights < 0)):
        raise ConfigError(f"`weights` must be finite and not negative, but row {row} has {weights[row]}.")
    if not weights.any():
        raise ConfigError("`weights` are all 0, so no row can be drawn.")
    return weights
