"""`stoker.zip`, `stoker.concat` and `stoker.mix`."""

from __future__ import annotations

import builtins
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import pyarrow as pa

from stoker.core.doubts import warn_of
from stoker.core.errors import ConfigError, quoted
from stoker.dataset import Dataset, node_of
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.graph.union import Concat, Mix
from stoker.graph.zipped import Zip
from stoker.sources.tables.schemas import widen
from stoker.streaming import Stream, stream_of
from stoker.streams.nodes import Joined
from stoker.table.flat import simplify, widened
from stoker.tabular.pairing import class_doubts, order_doubts
from stoker.transforms.each_column import Cast
from stoker.transforms.names import Select

#: Equals True, and tells the default from a caller's own statement that the rows match.
_PRESUMED: Any = 1


def zip(datasets: Mapping[str, Dataset], aligned: bool = _PRESUMED) -> Dataset:
    """Rows side by side: `batch["content"]["image"]`, which later steps call `"content.image"`.

    Aligned parts must be equally long. With `aligned=False` an epoch is as long as the shortest part, and a
    shuffling loader draws from all of each part on its own. Where the names of the parts' files suggest that
    their rows are in different orders there is a warning, unless `aligned` is passed.
    """
    if (
        not isinstance(datasets, Mapping)
        or not datasets
        or not all(k and isinstance(k, str) for k in datasets)
    ):
        raise ConfigError('zip() needs a dict of named datasets, as in zip({"content": a, "style": b}).')
    parts = {name: node_of(part, "zip()") for name, part in datasets.items()}
    node = Zip(parts, bool(aligned))
    warn_of(order_doubts(parts) if aligned is _PRESUMED else ())
    return Dataset(node)


@overload
def concat(datasets: Iterable[Dataset]) -> Dataset: ...  # type: ignore[overload-overlap]
@overload
def concat(datasets: Iterable[Dataset | Stream]) -> Stream: ...
def concat(datasets: Iterable[Dataset | Stream]) -> Dataset | Stream:
    """One dataset after another. They must have the same columns. If any is a stream, so is the result."""
    parts, are_streams = _parts(datasets, "concat()")
    joined = Stream(Joined(parts, None)) if are_streams else Dataset(Concat(parts))
    warn_of(class_doubts("concat()", parts))
    return joined


@overload
def mix(  # type: ignore[overload-overlap]
    datasets: Iterable[Dataset], weights: Sequence[float], length: int | None = None
) -> Dataset: ...
@overload
def mix(datasets: Iterable[Dataset | Stream], weights: Sequence[float]) -> Stream: ...
def mix(
    datasets: Iterable[Dataset | Stream], weights: Sequence[float], length: int | None = None
) -> Dataset | Stream:
    """Datasets interleaved in exact proportion to `weights`. If any is a stream, so is the result.

    A part repeats only after all of its rows were used, and carries on in the next epoch where it stopped.
    An epoch has `length` rows, or ends as soon as one part has been used once.
    """
    parts, are_streams = _parts(datasets, "mix()")
    shares = list(weights) if isinstance(weights, Iterable) else []
    valid = all(isinstance(share, numbers.Real) and 0 <= share < math.inf for share in shares)
    if len(shares) != len(parts) or not valid or not any(shares):
        raise ConfigError(
            f"mix() needs a weight for each of its {len(parts)} parts: not negative, and not all 0."
        )
    if length is not None and (not isinstance(length, numbers.Integral) or not 1 <= length <= 10**15):
        raise ConfigError(f"mix(): length={length!r} must be a whole number from 1 to 10**15, or None.")
    if are_streams and length is not None:
        raise ConfigError("mix(): a mix of streams has no length. Pass the loader `steps` instead.")
    shares = [float(share) for share in shares]
    mixed = (
        Stream(Joined(parts, shares)) if are_streams else Dataset(Mix(parts, shares, length and int(length)))
    )
    warn_of(class_doubts("mix()", parts))
    return mixed


def _parts(datasets: Iterable[Dataset | Stream], asker: str) -> tuple[list[Node], bool]:
    """Returns the parts, and whether they are streams. If one is, all are."""
    listed = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset | Stream | Mapping)
    if not (given := list(datasets) if listed else []):
        raise ConfigError(f"{asker} needs a list of datasets, with at least one in it.")
    if are_streams := any(isinstance(part, Stream) for part in given):
        parts = [
            (part if isinstance(part, Stream) else stream_of(node_of(part, asker)))._node for part in given
        ]
    else:
        parts = [node_of(part, asker) for part in given]
    return _widened(_in_one_order(parts), asker), are_streams


def _widened(parts: list[Node], asker: str) -> list[Node]:
    """Widens columns where their stored types differ, so that every batch has one type."""
    types = [{name: _delivered(kind) for name, kind in part.types.items()} for part in parts]
    common: dict[str, pa.DataType] = {}
    for each in types:
        for name, kind in each.items():
            wider = widen(common.get(name, kind), kind)
            if wider is None:
                raise ConfigError(
                    f"{asker}: column {quoted([name])} is {common[name]} in one part and {kind} in another. "
                    "Give it one type, with the reader's types= or with .map()."
                )
            common[name] = wider
    casts = ({name: common[name] for name, kind in each.items() if kind != common[name]} for each in types)
    return [
        Step(part, Cast(cast)) if cast else part for part, cast in builtins.zip(parts, casts, strict=True)
    ]


def _in_one_order(parts: list[Node]) -> list[Node]:
    """So that `batch.values()` does not depend on which part a batch's rows came from."""
    names = [part.names or () for part in parts]
    first = next(filter(None, names), ())
    return [
        Step(part, Select(first)) if own != first and set(own) == set(first) else part
        for part, own in builtins.zip(parts, names, strict=True)
    ]


def _delivered(kind: pa.DataType) -> pa.DataType:
    return widened(simplify(pa.nulls(0, kind)).type)
