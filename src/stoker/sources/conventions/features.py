"""The features of Hugging Face's `datasets` whose values differ from what is stored."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from stoker.sources.casting import excerpt
from stoker.sources.conventions.conversion import ColumnConversion, Origin
from stoker.sources.tables.arrays import validity_of
from stoker.sources.tables.huggingface import file_bytes
from stoker.table.columns import Column


@dataclass(frozen=True)
class JsonValues(ColumnConversion):
    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.null()

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        values: list[Any] = array.to_pylist()
        for index, text in enumerate(values):
            try:
                values[index] = None if text is None else json.loads(text)
            except (ValueError, RecursionError):
                origin.fail(
                    index, f"holds {excerpt(text)}, which is not JSON. Mend it, or {origin.as_stored()}"
                )
        return values


@dataclass(frozen=True)
class NamedFiles(ColumnConversion):
    """Structs of `bytes` and `path`. Where only the path is stored, the bytes are read from it."""

    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.struct((one.name, pa.large_binary() if one.name == "bytes" else one.type) for one in stored)

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        faults: dict[int, Exception] = {}
        data = file_bytes(
            origin.column, array, lambda index: origin.file_of_row(origin.row_of(index)), faults
        )
        for index, fault in faults.items():
            origin.faults.setdefault(origin.row_of(index), fault)
        members = dict(zip(array.type.names, array.flatten(), strict=True)) | {"bytes": data}
        children = list(members.values())
        return pa.Array.from_buffers(
            self.type(array.type), len(array), [validity_of(array)], children=children
        )
