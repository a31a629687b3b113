"""Reads columns of token lists: all of their lengths once, and then the tokens of a run at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.batch.deliver import Delivery
from stoker.caching.node import Cache, key_of
from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints
from stoker.engine.scan import scan
from stoker.graph.chain import Leaf, Step
from stoker.graph.node import Node
from stoker.storage import Index, cached_index
from stoker.table.columns import Columns, get_column, take_rows
from stoker.table.dense import BatchError, unfit_rows
from stoker.tokens.options import LABELS, NAME, PackOptions, not_tokens
from stoker.tokens.packing import Lengths
from stoker.transforms.lengths import end_to_end, row_lengths, sequences

#: Below this a pass over the data takes no time worth a file.
_WORTH_AN_INDEX = 16 << 20


@dataclass(frozen=True)
class Documents:
    """Good document `slots[i]` lies from `offsets[i]` to `offsets[i + 1]` in each column's `tokens`."""

    slots: Ints
    tokens: dict[str, NDArray[Any]]
    offsets: Ints
    errors: dict[int, Exception]

    @staticmethod
    def delivered(delivery: Delivery, options: PackOptions, numbers: Ints | None = None) -> Documents:
        """A dropped document is in neither `slots` nor `errors`."""
        slots = delivery.batch.slots
        columns = delivery.batch.named_columns(NAME) if len(slots) else {}
        documents = Documents.of(columns, slots, options, numbers)
        errors = {failure.position: failure.error() for failure in delivery.failures}
        return replace(documents, errors=errors | documents.errors)

    @staticmethod
    def of(columns: Columns, slots: Ints, options: PackOptions, numbers: Ints | None = None) -> Documents:
        """`numbers` has the document at each slot, unless that is the slot itself."""
        names = options.columns if len(slots) else ()
        lists = {name: sequences(name, get_column(columns, name, NAME), NAME) for name in names}
        flaws = _flaws(lists)
        errors: dict[int, Exception] = {
            slot: DataError(
                f"document {slot if numbers is None else numbers[slot]} {flaw}. Filter it out, or pass the "
                'loader on_error="skip".'
            )
            for slot, flaw in zip(slots[list(flaws)].tolist(), flaws.values(), strict=True)
        }
        if flaws:
            kept = np.delete(np.arange(len(slots)), list(flaws))
            slots, lists = slots[kept], take_rows(lists, kept)
        tokens = {name: np.zeros(0, pad.dtype) for name, pad in options.pads.items()}
        offsets = np.zeros(1, np.int64)
        for name in options.columns if len(slots) else ():
            values, offsets = _end_to_end(name, lists[name])
            kinds = "iu" if name == options.columns[0] else "biu" + tokens[name].dtype.kind
            if values.size and values.dtype.kind not in kinds:
                is_tokens = name == options.columns[0] or (options.style and name == LABELS)
                if values.dtype.kind == "f" and not is_tokens:
                    raise ConfigError(
                        f"{NAME}: column {quoted([name])} holds floats, which after a function it cannot "
                        f"know beforehand. Give it a float to pad with: pad_value={{{quoted([name])}: 0.0}}."
                    )
                raise not_tokens(name, f"lists of {values.dtype}")
            tokens[name] = np.ascontiguousarray(values, tokens[name].dtype)
        return Documents(slots, tokens, offsets, errors)


def _flaws(lists: dict[str, Any]) -> dict[int, str]:
    """Says what is wrong with each row that cannot be packed."""
    flaws = {}
    for (first, model), (name, column) in pairwise(lists.items()):
        expected, lengths = row_lengths(model), row_lengths(column)
        for row in np.flatnonzero(lengths != expected).tolist():
            flaws[row] = (
                f"has {expected[row]:,} entries in column {quoted([first])} but {lengths[row]:,} in "
                f"{quoted([name])}, so they cannot be packed alike"
            )
    for name, column in lists.items():
        for row in unfit_rows(column) if isinstance(column, pa.Array) else ():
            if column[row].is_valid:
                flaws[row] = f"has a null among the tokens of column {quoted([name])}"
    return flaws


def _end_to_end(name: str, column: Any) -> tuple[NDArray[Any], Ints]:
    if isinstance(column, np.ndarray):
        tokens = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        offsets = np.arange(len(column) + 1) * column.shape[1]
    else:
        try:
            tokens, offsets = end_to_end(name, column)
        except (BatchError, ValueError) as error:
            raise not_tokens(name, "nested lists") from error
    if tokens.ndim > 1:
        raise not_tokens(name, "nested lists")
    return tokens, offsets


class _BadDocumentsError(Exception):
    """Keeps lengths with errors among them off the disk, since an error may pass."""


def measure(node: Node, options: PackOptions) -> tuple[Lengths, dict[int, Exception]]:
    """Each document's length, which is 0 for a dropped or a bad one, and the errors of the bad ones."""
    stored = node.child
    if isinstance(stored, Leaf) and (known := stored.source.list_lengths(options.columns[0])) is not None:
        return known.astype(np.uint32), {}
    errors: dict[int, Exception] = {}
    lengths = np.zeros(len(node), np.uint32)

    def build() -> Index:
        for delivery in scan(node, None):
            documents = Documents.delivered(delivery, options)
            lengths[documents.slots] = np.diff(documents.offsets)
            errors.update(documents.errors)
        if errors:
            raise _BadDocumentsError
        return {"lengths": lengths}

    try:
        index = cached_index("tokens", 1, [], build, key_of(node)) if _is_worth_an_index(node) else build()
    except _BadDocumentsError:
        if len(errors) == len(node):
            raise errors[0] from errors[0].__cause__
        return lengths, {row: _light(error) for row, error in errors.items()}
    return index["lengths"], {}


def _is_worth_an_index(node: Node) -> bool:
    """Not after a cache, which this pass fills on all cores, nor for direct data that needs no decoding."""
    layout = node.layout()
    cached = any(isinstance(other, Cache) for other in node.walk())
    is_cheap = layout.direct and not any(isinstance(n, Step) and n.step.is_costly for n in node.walk())
    return not cached and not is_cheap and layout.rows * layout.row_bytes >= _WORTH_AN_INDEX


def _light(error: Exception) -> Exception:
    """Without the frames of the pass, which hold its rows."""
    light = DataError(str(error))
    light.__cause__ = error.__cause__ and error.__cause__.with_traceback(None)
    return light
