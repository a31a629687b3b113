"""What a loader's order depends on, including the weights and lengths that must be read first."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, quoted, warn
from stoker.core.keys import Ints, digest
from stoker.graph.chain import Leaf, Step
from stoker.graph.node import Node
from stoker.graph.union import has_lanes, shuffled_parts
from stoker.graph.zipped import Zip
from stoker.loading.options import Options
from stoker.plan.epoch import Recipe
from stoker.plan.passes import Draw
from stoker.plan.striping import rows_to_mix
from stoker.queries import as_counts, balancing_weights, lengths_of, numbers_of


def recipe_for(node: Node, options: Options) -> Recipe:
    """Call it under `scanning_on`, since it may take a pass over the data."""
    if not len(node):
        raise ConfigError(f"{node.describe()} has no rows. Check its path, and any filter, take or split.")
    if node.redraws and (options.weights is not None or options.fixed_shares):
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
        None if options.bucket_by is None else _Lengths(node, options.bucket_by),
        cast(Any, node.lanes) if has_lanes(node) else None,
        needed_window=_needed_window(node) if options.shuffle and not options.shuffle_window else 0,
    )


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
    if isinstance(recipe.lengths, _Lengths):
        order += [recipe.window if layout.direct and not recipe.shuffle else None]
        order += [_in_version(sizes, recipe.version) for sizes in recipe.lengths.measured.values()]
    if node.redraws and recipe.shuffle:
        layouts = (leaf.layout() for leaf in node.walk() if isinstance(leaf, Leaf))
        order += [None if each.direct else digest(each.blocks) for each in layouts]
    return {
        **({"order": digest(*order)} if order else {}),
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
        _warn_of_functions(node, "weights", "label" if balanced else given)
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


def _warn_of_functions(node: Node, option: str, column: str) -> None:
    """Warns when a stored column can only be had by running a function on all rows first."""
    function = None
    while node.children and node.names is None and not node.freezes:
        if isinstance(node, Step) and node.step.user_code and node.step.writes is None:
            if not getattr(node.step, "merge", False):
                return
            function = node.step.name
        node = node.child
    if function and column in (node.names or ()):
        warn(
            f"`{option}` needs column {quoted([column])} of every row before the first batch, and {function} "
            "may change it, so that runs on the whole dataset first and again in each epoch. Put "
            ".cache() after it, so that it runs only once."
        )


class _Lengths:
    """The lengths to bucket by. A mix draws other rows in each epoch, so its parts are measured instead."""

    def __init__(self, node: Node, column: str) -> None:
        self._root, stack = node, [node]
        self.measured: dict[Node, NDArray[Any]] = {}
        while stack:
            if not (node := stack.pop()).redraws:
                _warn_of_functions(node, "bucket_by", column)
                self.measured[node] = lengths_of(node, column)
            elif isinstance(node, Zip) or column not in (node.child.names or [column]):
                raise ConfigError(
                    f"bucket_by: {quoted([column])} must exist before any mix or unaligned zip."
                )
            else:
                stack += node.children

    def __call__(self, rows: Ints, draw: Draw) -> NDArray[Any]:
        lengths = np.empty(len(rows), np.result_type(*{each.dtype for each in self.measured.values()}))
        stack = [(self._root, np.arange(len(rows)), rows, draw)]
        while stack:
            node, places, rows, draw = stack.pop()
            if node in self.measured:
                lengths[places] = self.measured[node][rows]
            else:
                stack += [(b.child, places[b.indices], b.rows, b.draw) for b in node.branches(rows, draw)]
        return _in_version(lengths, draw.version)


def _in_version(lengths: NDArray[Any], version: int) -> NDArray[Any]:
    """Version 1 cut floats to whole numbers, and an epoch that it saved must end in its order."""
    return as_counts(lengths) if version == 1 else lengths
