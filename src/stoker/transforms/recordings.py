"""What `map_audio` and `map_video` share: each decodes a column of files, one row at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.errors import ConfigError, DataError, printable, quoted
from stoker.core.rng import RowScope
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.storage import File
from stoker.table.columns import Columns, get_column, require_column, with_column
from stoker.table.values import python_values

#: Takes the shape and the dtype of a row's result, and returns the array to write it into.
Place = Callable[[tuple[int, ...], Any], NDArray[Any]]


class MapRecordings(Transform):
    stage = "decode"
    column: str
    #: "audio" or "video".
    kind: str
    #: Whether rows usually come out in one shape, so that they can be written straight into the batch.
    alike = True

    def __init__(self, name: str, column: str, **times: str | None) -> None:
        """`times` has the arguments that name columns of seconds."""
        self.name, self.column, self.writes = name, column, (column,)
        self.times = {argument: given for argument, given in times.items() if given is not None}
        for argument, given in {"column": column, **self.times}.items():
            if not isinstance(given, str):
                raise ConfigError(
                    f"{name}: {argument} must be a column's name, not {printable(repr(given))}."
                )

    def decode(self, value: Any, times: dict[str, float], context: Context, row: int, place: Place) -> None:
        """Writes one row's result into the array that `place` gives. `times` lacks those that are null."""
        raise NotImplementedError

    def names_after(self, before: Names) -> Names:
        for name in (self.column, *self.times.values()):
            require_column(before, name, self.name)
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | {self.column, *self.times.values()}

    def __call__(self, columns: Columns, context: Context) -> Columns:
        if self.column in context.formats:
            raise ConfigError(
                f"{self.name}: it must come before pad() and ragged() of {quoted([self.column])}."
            )
        values = python_values(get_column(columns, self.column, self.name))
        times = {key: python_values(get_column(columns, name, self.name)) for key, name in self.times.items()}
        results: list[Any] = [None] * len(context)
        together: Any = None

        def place(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
            nonlocal together
            if together is None and self.alike:
                together = context.allocate(self.column, shape, dtype)
            fits = together is not None and (together.shape[1:], together.dtype) == (shape, dtype)
            results[row] = together[row] if fits else read_buffers.empty(shape, dtype)
            if not fits:
                apart.add(row)
            return results[row]

        apart: set[int] = set()
        with RowScope(context) as scope:
            for row, value in enumerate(values):
                scope.move_to(row)
                try:
                    given = {key: self._seconds(key, each[row]) for key, each in times.items()}
                    self.decode(value, {k: v for k, v in given.items() if v == v}, context, row, place)
                except Exception as error:
                    context.fail(row, error)
        made = results if together is None or apart.difference(context.lost) else together
        return context.survivors(with_column(columns, self.column, made))

    def _seconds(self, argument: str, value: Any) -> float:
        """Returns NaN for a null."""
        name = quoted([self.times[argument]])
        if not isinstance(value, Real | None):
            raise ConfigError(
                f"{self.name}: column {name} holds {type(value).__name__}, not numbers of seconds."
            )
        if value is not None and (value < 0 or value == math.inf):
            raise DataError(f"column {name} is {value}, which is no number of seconds. Mend the row.")
        return math.nan if value is None else float(value)

    def file_in(self, value: Any) -> bytes | File:
        """Returns the file that a row's value holds or refers to."""
        inner = value.get("bytes", value) if isinstance(value, Mapping) else value
        if isinstance(inner, bytes | File):
            return inner
        if isinstance(inner, bytearray | memoryview):
            return bytes(inner)
        name = quoted([self.column])
        if isinstance(value, str) or (isinstance(value, Mapping) and value.get("path")):
            field = self.column if isinstance(value, str) else f"{self.column}.path"
            raise ConfigError(
                f"{self.name}: column {name} only names files. Read them first, as in "
                f'.load_files("file", "{{{printable(field)}}}"), and pass column="file".'
            )
        if inner is None:
            raise DataError(f"column {name} is null, so there is nothing to decode. Use .filter() first.")
        kind = "an array" if isinstance(value, np.ndarray) else type(value).__name__
        raise ConfigError(
            f"{self.name}: column {name} holds {kind}, not files. Name the right one in column=."
        )
