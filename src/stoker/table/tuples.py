"""The format of a column that a batch holds as a tuple of arrays, as it does the views of an image."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from stoker.core.errors import printable
from stoker.table.columns import Column, Columns, dotted
from stoker.table.dense import BatchError
from stoker.table.finish import Format, Formats, finish
from stoker.table.table import Table
from stoker.table.values import column_of, is_picture, picture_array, python_values


def numbered(members: Iterable[Any]) -> Columns:
    """Returns the struct in which the members of a tuple travel."""
    return {str(number): member for number, member in enumerate(members)}


@dataclass(frozen=True)
class AsTuple(Format):
    lasts: ClassVar[bool] = True

    def finish(self, name: str, column: Any) -> tuple[Any, ...]:
        members = column if isinstance(column, dict) else _members_of(name, column)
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


def _members_of(name: str, rows: Any) -> Columns:
    """Takes apart a column that has been through a function, where each row is a sequence of its members."""
    counts = [len(row) if isinstance(row, tuple | list) or np.ndim(row) else 0 for row in rows]
    if (most := max(counts, default=0)) > (fewest := min(counts, default=0)):
        raise BatchError(
            f'column "{printable(name)}" has {most} views in some rows, but {fewest} in this one. '
            "Return as many for every row.",
            counts.index(fewest),
        )
    return numbered(
        column_of([picture_array(view) if is_picture(view) else view for view in views])
        for views in zip(*rows, strict=True)
    )


def _holds_images(value: Any) -> bool:
    members = value if isinstance(value, tuple | list) else ()
    return bool(members) and all(is_picture(each) or getattr(each, "ndim", 0) >= 2 for each in members)


def with_tuples(table: Table, before: Formats) -> Table:
    """Keeps views apart in what a function has made of rows that held some.

    Stacking them, as other sequences are, would put the rows on the axis where the loop expects the views.
    """
    names = {name for name, form in before.items() if isinstance(form, AsTuple)}
    returned, formats = table.to_python(), dict(table.formats)
    if not names or not all(isinstance(row, Mapping) for row in returned.rows):
        return table

    def typed(name: str, values: list[Any], dtype: Any) -> Any:
        """Returns the entry of `PythonRows.dtypes` that leaves the views among these values alone."""
        if values and all(isinstance(value, Mapping) for value in values):
            inner = dtype if isinstance(dtype, dict) else {}
            keys = dict.fromkeys(key for value in values for key in value)
            members = {k: typed(dotted(name, k), [v.get(k) for v in values], inner.get(k)) for k in keys}
            return inner | members if any(members[key] is not inner.get(key) for key in keys) else dtype
        if any((name in names or type(value) is tuple) and _holds_images(value) for value in values):
            formats[name] = AsTuple()
            return object
        return dtype

    return Table(replace(returned, dtypes=typed("", returned.rows, returned.dtypes)), table.slots, formats)
