"""`stack`: many numeric columns as one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.core.doubts import Doubt, warn_of
from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import KeyParts, key_parts
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Column, Columns, get_column, pruned, require_column, with_column
from stoker.table.dense import BatchError, dense, null_error, stacked, unfit_rows
from stoker.table.flat import is_numeric, unpacked


class Stack(Transform):
    batch = "types"

    def __init__(self, name: str, columns: Sequence[str], dtype: DTypeLike | None) -> None:
        self.name, self.output = f"stack({quoted([name])})", name
        self.columns = () if isinstance(columns, str) or not isinstance(columns, Iterable) else (*columns,)
        if not self.columns:
            raise ConfigError(f'{self.name} needs a list of columns, as in stack("x", ["age", "fare"]).')
        given = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        try:
            self.dtype = None if given is None else np.dtype(given)
        except TypeError as error:
            raise ConfigError(f'{self.name}: dtype={dtype!r} is not a type such as "float32".') from error
        if self.dtype is not None and self.dtype.kind not in "biuf":
            raise ConfigError(f'{self.name}: dtype={dtype!r} is not a type of numbers, such as "float32".')
        self.writes = (name, *self.columns)
        self._has_warned = False

    def __call__(self, columns: Columns, context: Context) -> Columns:
        found: list[Any] = [unpacked(get_column(columns, name, self.name)) for name in self.columns]
        parts = [self._numbers(name, column) for name, column in zip(self.columns, found, strict=True)]
        dtype = self.dtype or np.dtype(np.float32 if any(p.dtype.kind == "f" for p in parts) else np.int64)
        widths = [math.prod(part.shape[1:]) for part in parts]
        # Whole columns are written side by side in cache-sized strips, then turned once.
        turned = np.empty((sum(widths), len(context)), dtype)
        at = 0
        for name, column, part, width in zip(self.columns, found, parts, widths, strict=True):
            rows = turned[at : at + width]
            with np.errstate(invalid="ignore", over="ignore"):
                rows[...] = part.reshape(len(part), width).T
            at += width
            for row in unfit_rows(column) if isinstance(column, pa.Array) else ():
                context.fail(row, null_error(name, column.type))
            if self.dtype is None and dtype.kind == "f" and part.dtype.kind in "iu" and part.itemsize > 2:
                self._warn_if_rounded(name, part)
            if dtype.kind != "f" and not np.can_cast(part.dtype, dtype):
                for row in np.flatnonzero((part.reshape(len(part), width) != rows.T).any(axis=1)).tolist():
                    cause = f"column {quoted([name])} holds {part[row]}, which {dtype} cannot."
                    context.lost.setdefault(row, DataError(f"{cause} Pass another dtype to {self.name}."))
        result = context.allocate(self.output, (sum(widths),), dtype)
        for start in range(0, len(result), 512):
            result[start : start + 512] = turned[:, start : start + 512].T
        gone = set(self.columns)
        rest = {name: column for name, column in columns.items() if name not in gone}
        for name in gone - columns.keys():
            rest = with_column(rest, name, None)
        return context.survivors(pruned(with_column(rest, self.output, result)))

    def _warn_if_rounded(self, name: str, integers: NDArray[Any]) -> None:
        if self._has_warned or max(int(integers.max(initial=0)), -int(integers.min(initial=0))) <= 1 << 24:
            return
        with np.errstate(invalid="ignore"):
            rounded = integers[integers.astype(np.float32).astype(integers.dtype) != integers]
        if len(rounded):
            self._has_warned = True
            assumed = f"column {quoted([name])} holds integers such as {rounded[0]}, which float32 rounds."
            remedy = 'Leave it out of the stack, or pass dtype="float64"; dtype="float32" accepts the loss.'
            try:
                warn_of([Doubt(self.name, assumed, remedy)])
            except Warning:
                # Where warnings are errors, the engine tries the rows again, and must get the same answer.
                self._has_warned = False
                raise

    def _numbers(self, name: str, column: Column) -> NDArray[Any]:
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            return column
        if isinstance(column, list) and all(_is_numbers(row) for row in column if row is not None):
            with contextlib.suppress(BatchError, IndexError):
                return stacked(name, column)
        if isinstance(column, pa.Array) and pa.types.is_null(column.type):
            return np.full(len(column), np.nan, np.float32)
        if isinstance(column, pa.Array) and is_numeric(column.type) and (values := dense(column)) is not None:
            return values
        raise ConfigError(
            f"{self.name}: column {quoted([name])} must hold numbers, or lists of them of one size. "
            "Use .encode() on text and .pad(length=...) on lists first."
        )

    def names_after(self, before: Names) -> Names:
        for name in set(self.columns) - set(before or ()):
            require_column(before, name, self.name)
        if before is None:
            return None
        rest = [name for name in before if name not in self.columns]
        if self.output in rest:
            raise ConfigError(f"{self.name}: there is already a column of that name. Choose another.")
        return (*rest, self.output)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted | set(self.columns)

    def renamed(self, name: str) -> str | None:
        return None if name in self.columns else name

    def key_parts(self) -> KeyParts:
        return key_parts("Stack", self, "output", "columns", "dtype", "writes")


def _is_numbers(row: Any) -> bool:
    return isinstance(row, np.ndarray) and row.dtype.kind in "biuf"
