"""Reads a column of token lists: all of their lengths once, and then the tokens of a run at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.batch.deliver import Delivery
from stoker.caching.node import Cache, key_of
from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints
from stoker.engine.scan import scan
from stoker.graph.node import Node
from stoker.storage import Index, cached_index
from stoker.table.columns import get_column, take_rows
from stoker.table.dense import BatchError, unfit_rows
from stoker.tokens.packing import Lengths
from stoker.transforms.lengths import end_to_end, sequences

NAME = "pack_tokens()"
#: Below this a pass over the data takes no time worth a file.
_WORTH_AN_INDEX = 16 << 20


@dataclass(frozen=True)
class Documents:
    """Good document `slots[i]` is `tokens[offsets[i]:offsets[i + 1]]`. A dropped one is in neither list."""

    slots: Ints
    tokens: NDArray[Any]
    offsets: Ints
    errors: dict[int, Exception]

    @staticmethod
    def of(delivery: Delivery, name: str, numbers: Ints | None = None) -> Documents:
        """`numbers` has the document at each slot, unless that is the slot itself."""
        slots, errors = (
            delivery.batch.slots,
            {failure.position: failure.error() for failure in delivery.failures},
        )
        if len(slots):
            column = sequences(name, get_column(delivery.batch.named_columns(NAME), name, NAME), NAME)
            array: Any = column
            if isinstance(array, pa.Array) and (unfit := [r for r in unfit_rows(array) if array[r].is_valid]):
                for slot in slots[unfit].tolist():
                    errors[slot] = DataError(
                        f"document {slot if numbers is None else numbers[slot]} has a null among the tokens "
                        f'of column {quoted([name])}. Filter it out, or pass the loader on_error="skip".'
                    )
                kept = np.delete(np.arange(len(slots)), unfit)
                slots, column = slots[kept], take_rows(column, kept)
        if not len(slots):
            return Documents(slots, np.zeros(0, np.int64), np.zeros(1, np.int64), errors)
        return Documents(slots, *_end_to_end(name, column), errors)


def _end_to_end(name: str, column: Any) -> tuple[NDArray[Any], Ints]:
    if isinstance(column, np.ndarray):
        tokens = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        offsets = np.arange(len(column) + 1) * column.shape[1]
    else:
        try:
            tokens, offsets = end_to_end(name, column)
        except (BatchError, ValueError) as error:
            raise not_tokens(name, "nested lists") from error
    if tokens.ndim > 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise not_tokens(name, "nested lists" if tokens.ndim > 1 else f"lists of {tokens.dtype}")
    return tokens, offsets


def not_tokens(name: str, found: object) -> ConfigError:
    return ConfigError(
        f"{NAME}: column {quoted([name])} holds {found}, but needs one flat list of integers a row. "
        "Make those with a tokenizer: .map(tokenize).cache().pack_tokens(...)."
    )


class _BadDocumentsError(Exception):
    """Keeps lengths with errors among them off the disk, since an error may pass."""


def measure(node: Node, name: str) -> tuple[Lengths, dict[int, Exception]]:
    """Each document's length, which is 0 for a dropped or a bad one, and the errors of the bad ones."""
    errors: dict[int, Exception] = {}
    lengths = np.zeros(len(node), np.uint32)

    def build() -> Index:
        for delivery in scan(node, None):
            documents = Documents.of(delivery, name)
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
    """Not after a cache, which this pass fills on all cores, nor for direct data, which needs no decoding."""
    layout = node.layout()
    cached = any(isinstance(other, Cache) for other in node.walk())
    return not cached and not layout.direct and layout.rows * layout.row_bytes >= _WORTH_AN_INDEX


def _light(error: Exception) -> Exception:
    """Without the frames of the pass, which hold its rows."""
    light = DataError(str(error))
    light.__cause__ = error.__cause__ and error.__cause__.with_traceback(None)
    return light
