"""The format of a column that a batch holds as a tuple of arrays, as it does the views of an image."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from stoker.table.columns import Column, Columns
from stoker.table.dense import BatchError
from stoker.table.finish import Format, finish
from stoker.table.values import python_values


def numbered(members: Iterable[Any]) -> Columns:
    """Returns the struct in which the members of a tuple travel."""
    return {str(number): member for number, member in enumerate(members)}


@dataclass(frozen=True)
class AsTuple(Format):
    lasts: ClassVar[bool] = True

    def finish(self, name: str, column: Any) -> tuple[Any, ...]:
        # After a function that left the column alone, each row is a sequence of its members.
        members = column if isinstance(column, dict) else numbered(map(list, zip(*column, strict=True)))
        try:
            return tuple(finish(name, members, {}).values())
        except BatchError as error:
            cause = str(error).partition("\n")[0]  # without the advice to pad, which a view cannot follow
            raise BatchError(
                f"{cause}\nEnd each view with a Resize or a crop to one size.", error.index
            ) from None

    def for_function(self, name: str, column: Any) -> Column:
        members = map(python_values, column.values()) if isinstance(column, dict) else None
        return list(map(tuple, column) if members is None else zip(*members, strict=True))
