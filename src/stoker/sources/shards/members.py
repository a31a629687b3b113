"""From a tar member's bytes to a value, by its extension. Nothing here can unpickle or run anything."""

from __future__ import annotations

import gzip
import io
import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.core.errors import DataError, describe, printable, quoted
from stoker.sources.casting import convert_or_fault
from stoker.sources.tables.npy_headers import read_header
from stoker.table.columns import Column
from stoker.table.flat import Flat

LARGEST_UNPACKED = 256 << 20

_FORMS = {"cls": "int64", "txt": "string", "npy": "npy", "json": "json"}
#: webdataset decodes these too. They are read as bytes and then converted, as `types=` would convert them.
_IMPLIED_TYPES = {"text": "string", "transcript": "string", "cls2": "int64", "jsn": "json"}
#: webdataset takes these for integers, and fails on the names and hashes that they often hold.
_INTEGERS = ("class", "count", "index", "inx", "id")


def extension_of(suffix: str) -> str:
    """Returns the part of a member's suffix that tells its type."""
    return suffix.removesuffix(".gz").rpartition(".")[2]


def form_of(suffix: str) -> str:
    """ "bytes", "npy", "json", or the name of the Arrow type that the member spells out as text."""
    return _FORMS.get(extension_of(suffix), "bytes")


@dataclass(frozen=True)
class TarColumn:
    name: str
    #: A sample's value is its first member among these.
    suffixes: tuple[str, ...]
    form: str

    @property
    def type(self) -> pa.DataType:
        known = {"bytes": pa.large_binary(), "string": pa.large_string(), "npy": pa.null(), "json": pa.null()}
        return known[self.form] if self.form in known else pa.type_for_alias(self.form)

    @property
    def implied_type(self) -> str | None:
        implied = {_IMPLIED_TYPES.get(extension_of(suffix)) for suffix in self.suffixes}
        return implied.pop() if len(implied) == 1 else None

    @property
    def may_be_integers(self) -> bool:
        return self.form == "bytes" and all(extension_of(suffix) in _INTEGERS for suffix in self.suffixes)


def _gunzip(data: bytes) -> bytes:
    with gzip.open(io.BytesIO(data)) as stream:
        pieces, size = [], 0
        while piece := stream.read(1 << 20):
            pieces.append(piece)
            if (size := size + len(piece)) > LARGEST_UNPACKED:
                raise DataError(f"it unpacks to more than the limit of {LARGEST_UNPACKED >> 20} MiB")
    return b"".join(pieces)


@lru_cache(256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Remembered, since a header takes far longer than a small array."""
    try:
        dtype, shape, fortran, _ = read_header(io.BytesIO(header).read)
        return shape, fortran, dtype
    except Exception as error:  # the header is a Python literal, whose parser raises errors of many types
        raise DataError(f"its header is damaged: {describe(error)}") from error


def _array(data: bytes) -> Any:
    width = 2 if data[6:7] == b"\1" else 4
    start = 8 + width + int.from_bytes(data[8 : 8 + width], "little")
    shape, fortran, dtype = _npy_header(data[: min(start, 1 << 14)])
    if dtype.hasobject:
        raise DataError("it is an array of Python objects, and Stoker never unpickles data")
    if math.prod(shape) * dtype.itemsize != len(data) - start:
        raise DataError(f"its size does not fit its shape {shape}")
    array = np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")
    return np.array(array, dtype.newbyteorder("="), order="C")


def _each(
    name: str, values: list[Any], load: Callable[[bytes], Any], faults: dict[int, Exception]
) -> list[Any]:
    for row, value in enumerate(values):
        try:
            values[row] = None if value is None else load(value)
        except (DataError, ValueError, EOFError, OSError, RecursionError, OverflowError, zlib.error) as cause:
            values[row] = None
            error = DataError(f"its member {quoted([name])} cannot be read ({printable(describe(cause))}).")
            error.__cause__ = cause
            faults.setdefault(row, error)
    return values


def unzipped(name: str, values: pa.Array, zipped: Any, faults: dict[int, Exception]) -> pa.Array:
    """`values`, with those that `zipped` marks decompressed."""
    chosen = Flat(np.arange(len(values)), valid=zipped).arrow()
    plain = pa.array(_each(name, values.take(chosen).to_pylist(), _gunzip, faults), values.type)
    return pc.if_else(chosen.is_valid(), plain, values)


def decoded(column: TarColumn, values: pa.Array, faults: dict[int, Exception]) -> Column:
    if column.form == "bytes":
        return values
    if column.form in ("npy", "json"):
        return _each(column.name, values.to_pylist(), _array if column.form == "npy" else json.loads, faults)

    def convert(some: pa.Array) -> pa.Array:
        text = some.cast(pa.large_string())
        return text if column.form == "string" else pc.ascii_trim_whitespace(text).cast(column.type)

    return convert_or_fault(column.name, values, column.type, convert, faults, "Mend that member.")
