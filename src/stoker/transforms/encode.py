"""`encode`: values as their positions in a list."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, DataError, printable, quoted
from stoker.core.keys import KeyParts, key_parts
from stoker.protocols.transform import Context
from stoker.table.columns import ARROW, Column, arrow_numbers
from stoker.table.flat import fixed_width, is_list, list_items, simplify, with_items
from stoker.table.values import as_arrow, python_values
from stoker.transforms.each_column import EachColumn


class Encode(EachColumn):
    batch = "types"

    def __init__(self, values: Mapping[str, Iterable[Any]], unknown: int | Mapping[str, int] | None) -> None:
        codes = unknown.values() if isinstance(unknown, Mapping) else [unknown]
        if not isinstance(values, Mapping) or not all(isinstance(c, int | np.integer | None) for c in codes):
            raise ConfigError('encode() needs a dict, as in encode({"city": ["Oslo", "Rome"]}, unknown=-1).')
        if isinstance(unknown, Mapping) and (others := [name for name in unknown if name not in values]):
            raise ConfigError(
                f"encode: unknown= names {quoted(others)}, but only {quoted(values)} are encoded."
            )
        super().__init__("encode", {name: _vocabulary(name, listed) for name, listed in values.items()})
        self.unknown = dict(unknown) if isinstance(unknown, Mapping) else unknown

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        array = as_arrow(column)
        items, offsets = list_items(array) if is_list(array.type) else (array, np.arange(len(array) + 1))
        items = simplify(items)
        codes = argument.codes(name, items)
        missing = np.flatnonzero(codes < 0)
        unknown = self.unknown.get(name) if isinstance(self.unknown, dict) else self.unknown
        if unknown is not None:
            codes[missing] = unknown
        for item in missing.tolist() if unknown is None else ():
            error = DataError(
                f"column {quoted([name])} holds {printable(repr(items[item].as_py()))}, which encode() was "
                "not given. Add it to the values, or pass unknown= a code for such values."
            )
            context.fail(int(np.searchsorted(offsets, item, side="right")) - 1, error)
        return with_items(array, arrow_numbers(codes)) if is_list(array.type) else codes

    def key_parts(self) -> KeyParts:
        return key_parts("Encode", self, "arguments", "writes", "unknown")


def hashable(array: pa.Array) -> pa.Array:
    """The same values, in a type whose distinct ones Arrow can find."""
    return array.cast(pa.float32()) if pa.types.is_float16(array.type) else array


class _Vocabulary:
    def __init__(self, values: list[Any]) -> None:
        self._positions = {value: position for position, value in enumerate(values)}
        # A column may be narrower than the floats that name its values.
        floats = [(value, position) for position, value in enumerate(values) if type(value) is float]
        with np.errstate(over="ignore"):
            self._rounded = {
                pa.from_numpy_dtype(kind): {float(kind(value)): position for value, position in floats}
                for kind in (np.float16, np.float32)
            }
        self._nan = next((at for at, value in enumerate(values) if value != value), -1)

    def codes(self, name: str, items: pa.Array) -> NDArray[np.int64]:
        """Python looks up only each distinct value, so a task's cost does not grow with the vocabulary."""
        if pa.types.is_null(items.type):
            return np.full(len(items), self._positions.get(None, -1))
        try:
            encoded = hashable(items).dictionary_encode(null_encoding="encode")
        except pa.ArrowException as error:
            raise ConfigError(f"encode: column {quoted([name])} ({items.type}) cannot be encoded.") from error
        distinct, rounded = python_values(encoded.dictionary), self._rounded.get(items.type, {})
        known = [self._positions.get(v, rounded.get(v, -1)) if v == v else self._nan for v in distinct]
        if pa.types.is_temporal(items.type) and -1 in known:
            dates = encoded.dictionary.to_pylist()
            known = [self._positions.get(date, at) for date, at in zip(dates, known, strict=True)]
        return np.array(known, np.int64)[fixed_width(encoded.indices).values]

    def key_parts(self) -> KeyParts:
        return key_parts("_Vocabulary", self, "_positions", "_rounded", "_nan")


def _vocabulary(name: str, values: Any) -> _Vocabulary:
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
        raise ConfigError(f"encode: the values of {quoted([name])} must be a list, as dataset.unique() is.")
    listed = python_values(values) if isinstance(values, (np.ndarray, *ARROW)) else list(values)
    if len(set(listed)) < len(listed):
        raise ConfigError(f"encode: the values of {quoted([name])} hold one twice. List each value once.")
    return _Vocabulary(listed)
