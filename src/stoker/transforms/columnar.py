"""Steps on the values of whole columns: `stack`, `fill_null`, `encode`, casts and filters by expression."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from stoker.core.columns import (
    Column,
    Columns,
    Marked,
    arrow_numbers,
    get_column,
    require_column,
    with_column,
)
from stoker.core.dense import dense, null_error, unfit_rows
from stoker.core.errors import ConfigError, DataError, printable, quoted
from stoker.core.flat import (
    Flat,
    flatten,
    is_list,
    is_numeric,
    list_items,
    simplify,
    validity,
    widened,
    with_items,
)
from stoker.core.transform import Context, Names, Transform, Types, Wanted, is_wanted
from stoker.core.values import Loose, column_of, numpy_column, plain, python_values
from stoker.transforms.lengths import fitting


def as_arrow(column: Column) -> pa.Array:
    column = plain(column)
    if isinstance(column, dict):
        return pa.StructArray.from_arrays(list(map(as_arrow, column.values())), list(column))
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.dtype.isnative:
        return Flat(column).arrow()
    return column if isinstance(column, pa.Array) else simplify(pa.array(column))


class Stack(Transform):
    def __init__(self, name: str, columns: Sequence[str], dtype: DTypeLike | None) -> None:
        self.name, self.output = f"stack({quoted([name])})", name
        self.columns = () if isinstance(columns, str) else tuple(columns)
        if not self.columns:
            raise ConfigError(
                f'{self.name} needs a list of columns, as in stack("features", ["age", "fare"]).'
            )
        try:
            torch_like = type(dtype).__module__ == "torch"
            self.dtype = (
                None
                if dtype is None
                else np.dtype(str(dtype).removeprefix("torch.") if torch_like else dtype)
            )
        except TypeError as error:
            raise ConfigError(f'{self.name}: dtype={dtype!r} is not a type such as "float32".') from error
        self.writes = (name, *self.columns)

    def __call__(self, columns: Columns, context: Context) -> Columns:
        found = [plain(get_column(columns, name, self.name)) for name in self.columns]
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
            unfit = unfit_rows(column) if isinstance(column, pa.Array) else None
            for row in () if unfit is None else np.flatnonzero(unfit).tolist():
                context.fail(row, null_error(name, column.type))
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
        return context.survivors(with_column(rest, self.output, result))

    def _numbers(self, name: str, column: Column) -> NDArray[Any]:
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            return column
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


class _EachColumn(Transform):
    """Changes some columns, each by its own argument."""

    def __init__(self, method: str, arguments: Mapping[str, Any]) -> None:
        self.name, self.arguments = f"{method}({quoted(arguments, 4)})", dict(arguments)
        self.writes = tuple(arguments)

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        raise NotImplementedError

    def __call__(self, columns: Columns, context: Context) -> Columns:
        for name, argument in self.arguments.items():
            column = self.change(name, get_column(columns, name, self.name), argument, context)
            columns = with_column(columns, name, column)
        return context.survivors(columns)

    def names_after(self, before: Names) -> Names:
        for name in self.arguments.keys() - set(before or ()):
            require_column(before, name, self.name)
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        return wanted

    def narrowed(self, wanted: Wanted) -> Transform:
        step = object.__new__(type(self))
        vars(step).update(
            vars(self), arguments={n: a for n, a in self.arguments.items() if is_wanted(n, wanted)}
        )
        return step


class FillNull(_EachColumn):
    """With one value, it fills the columns of that value's kind: numbers, text or bytes."""

    def __init__(self, values: Any) -> None:
        super().__init__("fill_null", values if isinstance(values, Mapping) else {})
        self._everywhere = None if isinstance(values, Mapping) else values
        if values is None or any(value is None for value in self.arguments.values()):
            raise ConfigError("fill_null() needs a value other than None, or a dict of columns and values.")
        if self._everywhere is not None:
            self.name, self.writes = f"fill_null({printable(repr(values))})", None

    def __call__(self, columns: Columns, context: Context) -> Columns:
        if self._everywhere is None:
            return super().__call__(columns, context)
        return {name: _filled(name, column, self._everywhere, False) for name, column in columns.items()}

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        return _filled(name, column, argument, True)

    def types_after(self, before: Types) -> Types:
        return before


def _filled(name: str, column: Column, value: Any, named: bool) -> Column:
    if isinstance(column, Loose):
        fits = named or not isinstance(value, str | bytes)
        return (
            column_of([value if v is None else v for v in column.column], column.float_dtype)
            if fits
            else column
        )
    if isinstance(column, Marked):
        return replace(column, column=_filled(name, column.column, value, named))
    column = plain(column)
    if isinstance(column, dict):
        return {inner: _filled(f"{name}.{inner}", member, value, False) for inner, member in column.items()}
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in "biufV" else _filled(name, _listed(column), value, named)
    if isinstance(column, list):
        model = next((each for each in column if each is not None), value)
        if isinstance(model, np.ndarray) and not isinstance(value, str | bytes | list):
            value = np.full_like(model, fitting(value, model.dtype, name, "fill_null"))
        elif not named and type(model) is not type(value):
            return column
        return [value if each is None else each for each in column]
    if pa.types.is_null(column.type):
        return column_of([value] * len(column))
    return _filled_arrow(name, column, value, named)


def _listed(column: NDArray[Any]) -> Column:
    converted = numpy_column(column)
    return (
        converted.astype(converted.dtype.newbyteorder("="))
        if isinstance(converted, np.ndarray)
        else converted
    )


def _filled_arrow(name: str, array: pa.Array, value: Any, named: bool) -> pa.Array:
    number = isinstance(value, int | float | np.number | np.bool_)
    if is_list(array.type) and not isinstance(value, list):
        items = simplify(list_items(array)[0])
        if (valid := validity(array)) is not None and pa.types.is_fixed_size_list(array.type):
            items = items.take(
                Flat(np.arange(len(items)), valid=np.repeat(valid, array.type.list_size)).arrow()
            )
        return with_items(array, _filled_arrow(name, items, value, named))
    if not array.null_count:
        return array
    flat = flatten(array) if is_numeric(array.type) and number else None
    if flat is not None and flat.valid is not None:
        values = np.where(flat.valid, flat.values, fitting(value, flat.values.dtype, name, "fill_null"))
        return Flat(values, type=flat.type).arrow()
    text = {pa.large_string(): str, pa.large_binary(): bytes}.get(widened(array.type))
    if not named and not (isinstance(value, text) if text else number and is_numeric(array.type)):
        return array
    try:
        return array.fill_null(pa.scalar(value).cast(array.type))
    except (pa.ArrowException, TypeError) as error:
        raise ConfigError(
            f"fill_null: column {quoted([name])} is {array.type}, which cannot hold {value!r}."
        ) from error


class Encode(_EachColumn):
    def __init__(self, values: Mapping[str, Iterable[Any]], unknown: int | None) -> None:
        if not isinstance(values, Mapping) or not isinstance(unknown, int | np.integer | None):
            raise ConfigError('encode() needs a dict, as in encode({"city": ["Oslo", "Rome"]}, unknown=-1).')
        super().__init__("encode", {name: _vocabulary(name, listed) for name, listed in values.items()})
        self.unknown = unknown

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        array = as_arrow(column)
        items, offsets = list_items(array) if is_list(array.type) else (array, np.arange(len(array) + 1))
        items = simplify(items)
        codes = argument.codes(name, items)
        missing = np.flatnonzero(codes < 0)
        if self.unknown is not None:
            codes[missing] = self.unknown
        for item in missing.tolist() if self.unknown is None else ():
            error = DataError(
                f"column {quoted([name])} holds {printable(repr(items[item].as_py()))}, which encode() was "
                "not given. Add it to the values, or pass unknown= a code for such values."
            )
            context.fail(int(np.searchsorted(offsets, item, side="right")) - 1, error)
        return with_items(array, arrow_numbers(codes)) if is_list(array.type) else codes


class _Vocabulary:
    def __init__(self, values: list[Any]) -> None:
        self._values = values
        self._positions = {value: position for position, value in enumerate(values)}
        self._nan = next((at for at, value in enumerate(values) if value != value), -1)

    def codes(self, name: str, items: pa.Array) -> NDArray[np.int64]:
        """Python looks up only each distinct value, so a task's cost does not grow with the vocabulary."""
        if pa.types.is_null(items.type):
            return np.full(len(items), self._positions.get(None, -1))
        try:
            encoded = items.dictionary_encode(null_encoding="encode")
        except pa.ArrowException as error:
            raise ConfigError(
                f"encode: column {quoted([name])} is {items.type}, which cannot be encoded."
            ) from error
        known = [
            self._positions.get(v, -1) if v == v else self._nan for v in python_values(encoded.dictionary)
        ]
        indices = flatten(encoded.indices)
        assert indices is not None
        return np.array(known, np.int64)[indices.values]


def _vocabulary(name: str, values: Any) -> _Vocabulary:
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
        raise ConfigError(
            f"encode: the values of {quoted([name])} must be a list, such as dataset.unique(name)."
        )
    listed = (
        python_values(values) if isinstance(values, np.ndarray | pa.Array | pa.ChunkedArray) else list(values)
    )
    if len(set(listed)) < len(listed):
        raise ConfigError(f"encode: the values of {quoted([name])} hold one twice. List each value once.")
    return _Vocabulary(listed)


class Cast(_EachColumn):
    """Widens the columns of one part of a concat or a mix to the types of the whole."""

    def __init__(self, types: Types) -> None:
        super().__init__("cast", types)

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        return as_arrow(column).cast(argument)

    def types_after(self, before: Types) -> Types:
        return {**before, **self.arguments}
