"""Conversions of a whole column that single out the values which do not convert."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, DataError, printable, quoted
from stoker.table.flat import Flat

_REFUSALS = (pa.ArrowException, ValueError, TypeError, OverflowError)


def excerpt(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return f'"{printable(text[:40])}{"..." if len(text) > 40 else ""}"'


def convert_or_fault(
    name: str,
    values: pa.Array | list[Any],
    to: pa.DataType,
    convert: Callable[[Any], pa.Array],
    faults: dict[int, Exception],
    fix: str,
) -> pa.Array:
    """`convert(values)`, with a null and an entry in `faults` for each value that it refuses."""

    def halves(start: int, stop: int) -> list[pa.Array]:
        try:
            return [convert(values[start:stop])]
        except _REFUSALS as cause:
            if stop - start > 1:
                middle = (start + stop) // 2
                return halves(start, middle) + halves(middle, stop)
            value = values[start] if isinstance(values, list) else values[start].as_py()
            error = DataError(f"column {quoted([name])} holds {excerpt(value)}, which is not {to}. {fix}")
            error.__cause__ = cause
            faults.setdefault(start, error)
            return [pa.nulls(1, to)]

    parts = halves(0, len(values)) if len(values) else [pa.nulls(0, to)]
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def spread(values: pa.Array, present: NDArray[np.bool_]) -> pa.Array:
    """`values` at the places where `present` is true, and nulls between them."""
    return values if present.all() else values.take(Flat(np.cumsum(present) - 1, valid=present).arrow())


def named_type(column: str, given: Any, asker: str) -> pa.DataType:
    """Returns the type that an entry of `types=` stands for."""
    python = {int: "int64", float: "float64", str: "string", bool: "bool", "int": "int64"}
    try:
        return given if isinstance(given, pa.DataType) else pa.type_for_alias(python.get(given, given))
    except (ValueError, TypeError, AttributeError):
        raise ConfigError(
            f"{asker}: types= gives column {quoted([column])} the unknown type {quoted([given])}. Use a "
            'pyarrow type or its name, such as "float32", "int64" or "string".'
        ) from None
