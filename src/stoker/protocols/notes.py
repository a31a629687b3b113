"""What a writer says of a column, beyond its type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ColumnNotes:
    #: The names that its values number.
    classes: Sequence[str] | None = None
    #: Reads the values of an ordered categorical, from the least to the greatest.
    categories: Callable[[], Sequence[Any]] | None = None
    #: Whether NaN stands for a missing value, as in pandas.
    nan_is_null: bool = False
    #: Whether its single values are stored as lists of one, which another file of the dataset may not have.
    holds_lists_of_one: bool = False
    #: Whether it holds a row's boxes, or has an entry for each of them.
    per_box: bool = False
    #: The option of `map_image` that moves it with the pixels.
    moved_by: str | None = None
    #: The entry of `types=` under which it is what the writer's own reader gives.
    implied_type: Any = None
