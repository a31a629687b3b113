"""Puts pieces of a column end to end, whatever kind of column each piece is."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.table.columns import Column, require_alike, row_count
from stoker.table.flat import Flat, flatten, is_list, join_arrays, unpacked, widened
from stoker.table.values import column_of, python_values


def join(pieces: Sequence[Column], *, strict: bool = False) -> Any:
    """Returns one column. A struct that lacks a member gets nulls there. See `NeedsBatch` for `strict`."""
    if len(pieces) == 1:
        return pieces[0]
    if _are_arrays_of_one_form(parts := list[Any](pieces)):
        return parts[0].base if _make_up_their_base(parts) else np.concatenate(parts)
    parts = list(map(unpacked, parts))
    require_alike(map(_form, parts), strict)
    structs = [part for part in parts if isinstance(part, dict)]
    if structs and len(structs) + sum(map(_is_nulls, parts)) == len(parts):
        names = dict.fromkeys(name for struct in structs for name in struct)
        return {name: join([_member(part, name) for part in parts], strict=strict) for name in names}
    are_arrays = all(isinstance(part, np.ndarray) for part in parts)
    # Rows that differ in shape stay apart, to be padded or refused with their batch.
    if are_arrays and any(part.ndim > 1 or part.dtype.kind not in "biuf" for part in parts):
        return [row for part in parts for row in part]
    if len(set(map(_form, parts))) > 1 and None not in (numbers := list(map(_numbers, parts))):
        return column_of([number for some in numbers for number in some or ()])
    if not any(isinstance(part, list | dict) for part in parts):
        with contextlib.suppress(pa.ArrowException):
            return join_arrays([Flat(p).arrow() if isinstance(p, np.ndarray) else p for p in parts])
    return [value for part in parts for value in python_values(part)]


def _are_arrays_of_one_form(parts: list[Any]) -> bool:
    forms = {(part.shape[1:], part.dtype) if isinstance(part, np.ndarray) else None for part in parts}
    return len(forms) == 1 and None not in forms


def _form(part: Any) -> object:
    """Pieces of equal form keep their type when they are joined."""
    if isinstance(part, dict | list):
        return tuple(part) if isinstance(part, dict) else list
    if isinstance(part, np.ndarray):
        return part.ndim, pa.from_numpy_dtype(part.dtype) if part.dtype.kind in "biuf" else part.dtype.str
    axes, kind = 1, part.type
    while is_list(kind):
        axes, kind = axes + 1, kind.value_type
    return axes, widened(kind)


def _make_up_their_base(parts: list[Any]) -> bool:
    """Whether they are the slices of one array in their order, as when several tasks have filled a batch."""
    base = parts[0].base
    if not isinstance(base, np.ndarray) or not all(p.base is base and p.flags.c_contiguous for p in parts):
        return False
    starts = list(accumulate((part.nbytes for part in parts[:-1]), initial=base.ctypes.data))
    fits = (base.shape, base.dtype) == ((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    return fits and base.flags.c_contiguous and starts == [part.ctypes.data for part in parts]


def _numbers(part: Any) -> list[Any] | None:
    """Returns each row's number in its own type, or None for a piece that holds anything else."""
    if _is_nulls(part):
        return [None] * len(part)
    flat = Flat(part) if isinstance(part, np.ndarray) else isinstance(part, pa.Array) and flatten(part)
    if not flat or flat.type or flat.offsets is not None or flat.values.ndim > 1:
        return None
    valid = np.ones(len(part), bool) if flat.valid is None else flat.valid
    return [value if there else None for value, there in zip(flat.values, valid, strict=True)]


def _is_nulls(part: Any) -> bool:
    return isinstance(part, pa.Array) and pa.types.is_null(part.type)


def _member(part: Any, name: str) -> Column:
    if isinstance(part, dict) and name in part:
        return part[name]
    return pa.nulls(row_count(part) if len(part) else 0)
