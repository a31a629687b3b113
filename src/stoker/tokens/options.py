"""The arguments of `pack_tokens`, checked."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, quoted
from stoker.core.names import several_names
from stoker.protocols.transform import Names, Transform, Types
from stoker.table.columns import require_column
from stoker.table.dense import dense
from stoker.table.flat import is_list, is_numeric, simplify
from stoker.transforms.lengths import fitting

NAME = "pack_tokens()"
SEGMENT_IDS, POSITIONS = "segment_ids", "positions"
INPUT_IDS, POSITION_IDS, LABELS = "input_ids", "position_ids", "labels"
#: The label that torch's losses leave out.
IGNORED = -100
MOST_LENGTH = 1 << 24
_CHOICES = {
    "overlong": ("split", "truncate", "drop"),
    "method": ("best_fit", "concat"),
    "style": (None, "transformers"),
}


@dataclass(frozen=True)
class PackOptions:
    #: Each packed column's padding, in the type of its rows. The first column holds the tokens.
    pads: dict[str, NDArray[Any]]
    length: int
    overlong: str = "split"
    method: str = "best_fit"
    style: str | None = None

    @staticmethod
    def of(
        names: Names,
        types: Types,
        column: str | Sequence[str],
        length: int,
        pad_value: float | Mapping[str, float] = 0,
        overlong: str = "split",
        method: str = "best_fit",
        style: str | None = None,
    ) -> PackOptions:
        """Checks a user's arguments against the `names` and `types` of the documents' columns."""
        for option, value in (("overlong", overlong), ("method", method), ("style", style)):
            if value not in _CHOICES[option]:
                choices = " or ".join(f'"{one}"' if one else "None" for one in _CHOICES[option])
                raise ConfigError(f"{NAME}: {option}={value!r} must be {choices}.")
        columns = _columns(names, column, style)
        if isinstance(length, bool) or not (
            isinstance(length, numbers.Integral) and 1 <= length <= MOST_LENGTH
        ):
            raise ConfigError(f"{NAME}: length={length!r} must be a whole number from 1 to {MOST_LENGTH:,}.")
        values = dict(pad_value) if isinstance(pad_value, Mapping) else dict.fromkeys(columns, pad_value)
        if others := [name for name in values if name not in columns]:
            raise ConfigError(f"{NAME}: pad_value names {quoted(others)}, but it packs {quoted(columns)}.")
        if style:
            # The style gives these labels their padding, whatever their stored type can hold.
            values.pop(LABELS, None)
        pads = {}
        for name in columns:
            is_tokens = name == columns[0] or (bool(style) and name == LABELS)
            if name not in types and not is_tokens and isinstance(values.get(name), float):
                dtype: np.dtype[Any] = np.dtype(np.float32)
            else:
                dtype = _dtype(name, types.get(name), is_tokens=is_tokens)
            pads[name] = fitting(values.get(name, 0), dtype, name, NAME)
        return PackOptions(pads, int(length), overlong, method, style)

    def refuse_padding(self, step: Transform) -> None:
        """Refuses an earlier step that pads one of the packed columns."""
        if step.batch == "pads" and step.column in self.columns:
            raise ConfigError(f"{NAME} does its own padding. Leave out {step.name}.")

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.pads)

    @property
    def name(self) -> str:
        shown = quoted(self.columns)
        return f"pack_tokens({shown if len(self.pads) == 1 else f'[{shown}]'}, {self.length})"

    def kept(self, lengths: NDArray[Any]) -> NDArray[Any]:
        """Returns how many tokens of each document are packed."""
        if self.overlong == "split":
            return lengths
        cut = self.length if self.overlong == "truncate" else 0
        return np.where(lengths > self.length, cut, lengths).astype(lengths.dtype)

    def dropped(self, lengths: NDArray[Any]) -> int:
        """Returns how many documents are left out for their length."""
        return int(np.count_nonzero(lengths > self.length)) if self.overlong == "drop" else 0


def _columns(names: Names, column: Any, style: str | None) -> list[str]:
    columns = list(several_names(NAME, column))
    taken = (SEGMENT_IDS, POSITIONS, POSITION_IDS) if style else (SEGMENT_IDS, POSITIONS)
    for name in columns:
        if name in taken:
            raise ConfigError(f"{NAME} cannot pack a column named {quoted([name])}. Use .rename() first.")
        require_column(names, name, NAME)
    columns = list(dict.fromkeys(columns))
    if not style:
        return columns
    columns.sort(key=lambda name: (name != INPUT_IDS, name == LABELS))
    if columns[0] == LABELS:
        raise ConfigError(f'{NAME}: style="{style}" needs tokens too, as in ["input_ids", "labels"].')
    return columns


def _dtype(column: str, stored: pa.DataType | None, *, is_tokens: bool) -> np.dtype[Any]:
    """The stored type. What a function made has none that holds for all rows, and is int64."""
    if stored is None:
        return np.dtype(np.int64)
    kind = simplify(pa.nulls(0, stored)).type
    fits = pa.types.is_integer if is_tokens else is_numeric
    if not is_list(kind) or is_list(kind.value_type) or not fits(kind.value_type):
        raise not_tokens(column, stored)
    empty = dense(pa.nulls(0, kind.value_type))
    assert empty is not None
    return empty.dtype


def not_tokens(name: str, found: object) -> ConfigError:
    return ConfigError(
        f"{NAME}: column {quoted([name])} holds {found}, but needs one flat list of integers a row. "
        "Make those with a tokenizer: .tokenize(tokenizer).pack_tokens(...)."
    )
