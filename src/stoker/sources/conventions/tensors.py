"""Vectors and tensors as Spark, Ray Data, Lance and Arrow itself store them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import DataError, quoted
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of, expand
from stoker.sources.conventions.conversion import ColumnConversion, Origin
from stoker.sources.tables.arrays import flags_of, validity_of, view_of
from stoker.table.columns import BFLOAT16, Column, arrow_numbers
from stoker.table.flat import Flat, list_items

#: A sparse value is made dense, so a few stored bytes could otherwise claim any amount of memory.
MOST_DENSE_VALUES = 1 << 24
_MOST_DENSE_BYTES_AT_ONCE = 2 << 30
_SPARK_SPARSE = 0
_BFLOAT16_NAN = np.uint16(0x7FC0)


def _lengths(lists: pa.Array) -> Ints:
    """Returns the length of each list, which is 0 for a null."""
    return np.diff(list_items(lists)[1]) * flags_of(lists.is_valid())


def _numbers(array: pa.Array, dtype: Any) -> NDArray[Any]:
    """Returns the values, with 0 for a null."""
    values = view_of(array, dtype)
    return np.where(flags_of(array.is_valid()), values, 0) if array.null_count else values


@dataclass(frozen=True)
class ShapedTensors(ColumnConversion):
    """Flat lists that all stand for tensors of one shape."""

    shape: tuple[int, ...]

    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.fixed_shape_tensor(stored.value_type, self.shape)

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        kind, size = self.type(array.type), math.prod(self.shape)
        items, offsets = list_items(array)
        fits = np.diff(offsets) == size
        present = flags_of(array.is_valid())
        for index in np.flatnonzero(present & ~fits).tolist():
            origin.fail(
                index, f"holds a tensor that lacks its shape {self.shape}. Mend it, or {origin.as_stored()}"
            )
        if (fits & present).all():
            storage = pa.Array.from_buffers(kind.storage_type, len(array), [None], children=[items])
        else:
            good = array.take(Flat(np.arange(len(array)), valid=fits & present).arrow())
            storage = good.cast(kind.storage_type)
        return pa.ExtensionArray.from_storage(kind, storage)


@dataclass(frozen=True)
class VaryingTensors(ColumnConversion):
    """Structs of flat `data` and a `shape`, which become a list of arrays."""

    permutation: tuple[int, ...] | None = None

    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.null()

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        members = dict(zip(array.type.names, array.flatten(), strict=True))
        items, offsets = list_items(members["data"])
        values = np.array(items.to_numpy(zero_copy_only=False))
        tensors: list[Any] = [None] * len(array)
        for index, shape in enumerate(members["shape"].to_pylist()):
            try:
                if shape is not None:
                    tensor = values[offsets[index] : offsets[index + 1]].reshape(shape)
                    tensors[index] = tensor.transpose(self.permutation).copy() if self.permutation else tensor
            except (ValueError, TypeError):
                origin.fail(
                    index, f"holds a tensor that lacks its shape {shape}. Mend it, or {origin.as_stored()}"
                )
        return tensors


def _bfloat16_bits(array: pa.Array) -> NDArray[np.uint16]:
    """A null becomes NaN, as in other floats."""
    bits = view_of(array, np.uint16)
    return np.where(flags_of(array.is_null()), _BFLOAT16_NAN, bits) if array.null_count else bits


@dataclass(frozen=True)
class Bfloat16Vectors(ColumnConversion):
    """Lance's vectors of bfloat16, which reach torch without being widened."""

    def type(self, stored: pa.DataType) -> pa.DataType:
        return stored

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        bits = _bfloat16_bits(list_items(array)[0]).reshape(len(array), array.type.list_size)
        if array.null_count:
            bits = np.where(flags_of(array.is_null())[:, None], _BFLOAT16_NAN, bits)
        return bits.view(BFLOAT16)


@dataclass(frozen=True)
class Bfloat16Numbers(ColumnConversion):
    """Any other bfloat16 becomes float32, which holds it exactly."""

    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.float32()

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        wide = view_of(array, np.uint16).astype(np.uint32) << 16
        return pa.Array.from_buffers(pa.float32(), len(array), [validity_of(array), pa.py_buffer(wide)])


def _check_room(values: float, origin: Origin) -> None:
    if 8 * values > _MOST_DENSE_BYTES_AT_ONCE:
        raise DataError(
            f"the sparse values of column {quoted([origin.column])} take over 2 GiB in one read once they "
            f"are dense. Lower shuffle_window, or {origin.as_stored()}"
        )


def _unsound(origin: Origin) -> str:
    return (
        "holds a Spark vector or matrix whose parts disagree, or which has more than the limit of "
        f"{MOST_DENSE_VALUES:,} values. Mend it, or {origin.as_stored()}"
    )


@dataclass(frozen=True)
class SparkVectors(ColumnConversion):
    """Spark stores each row of a vector column as dense or as sparse, whichever is smaller."""

    MEMBERS = pa.struct(
        {
            "type": pa.int8(),
            "size": pa.int32(),
            "indices": pa.large_list(pa.int32()),
            "values": pa.large_list(pa.float64()),
        }
    )

    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.large_list(pa.float64())

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        kinds, stated, indices, values = array.flatten()
        sparse = flags_of(kinds.is_valid()) & (view_of(kinds, np.int8) == _SPARK_SPARSE)
        if not sparse.any():
            return values
        counts, index_counts = _lengths(values), _lengths(indices)
        sizes = np.where(sparse, _numbers(stated, np.int32), counts)
        bad = sparse & ((sizes < 0) | (sizes > MOST_DENSE_VALUES) | (counts != index_counts))
        owners, places = np.repeat(np.arange(len(array)), counts), expand(np.zeros_like(counts), counts)
        scattered = sparse & ~bad
        places[scattered[owners]] = _numbers(indices.flatten(), np.int32)[np.repeat(scattered, index_counts)]
        bad[owners[(places < 0) | (places >= sizes[owners])]] = True
        for index in np.flatnonzero(bad).tolist():
            origin.fail(index, _unsound(origin))
        offsets, good = bounds_of(np.where(bad, 0, sizes)), ~bad[owners]
        _check_room(offsets[-1], origin)
        dense = np.zeros(offsets[-1])
        dense[(offsets[owners] + places)[good]] = _numbers(values.flatten(), np.float64)[good]
        buffers = [validity_of(array), pa.py_buffer(offsets)]
        return pa.Array.from_buffers(
            self.type(array.type), len(array), buffers, children=[arrow_numbers(dense)]
        )


@dataclass(frozen=True)
class SparkMatrices(ColumnConversion):
    """Dense matrices lie column by column and sparse ones in CSC form, unless they are marked transposed."""

    MEMBERS = pa.struct(
        {
            "type": pa.int8(),
            "numRows": pa.int32(),
            "numCols": pa.int32(),
            "colPtrs": pa.large_list(pa.int32()),
            "rowIndices": pa.large_list(pa.int32()),
            "values": pa.large_list(pa.float64()),
            "isTransposed": pa.bool_(),
        }
    )

    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.null()

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        matrices: list[Any] = [None] * len(array)
        total = 0
        for index, stored in enumerate(array.to_pylist()):
            try:
                matrices[index] = stored and self._dense(stored)
            except (ValueError, TypeError, IndexError):
                origin.fail(index, _unsound(origin))
            _check_room(total := total + np.size(matrices[index]), origin)
        return matrices

    @staticmethod
    def _dense(stored: dict[str, Any]) -> NDArray[np.float64]:
        shape = (stored["numRows"], stored["numCols"])[:: 1 if stored["isTransposed"] else -1]
        if math.prod(shape) > MOST_DENSE_VALUES or min(stored["rowIndices"] or [0]) < 0:
            raise ValueError(shape)
        if stored["type"] == _SPARK_SPARSE:
            lanes, counts = np.zeros(shape), np.diff(stored["colPtrs"])
            if counts.sum() != len(stored["values"]):
                raise ValueError(counts)
            lanes[np.repeat(np.arange(shape[0]), counts), np.array(stored["rowIndices"], int)] = stored[
                "values"
            ]
        else:
            lanes = np.array(stored["values"]).reshape(shape)
        return np.ascontiguousarray(lanes if stored["isTransposed"] else lanes.T)
