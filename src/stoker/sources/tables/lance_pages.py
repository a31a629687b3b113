"""Vectors that Lance stored as they are, read straight from their pages into recycled memory.

Lance's own readers allocate each result afresh, and spend more on page faults than on copying. A page is
taken only if Lance describes it exactly as below; anything else, a future format too, is scanned.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.sources.tables.arrays import fixed_size, pick
from stoker.sources.tables.files import cut_range, locate
from stoker.sources.tables.schemas import conform
from stoker.storage import File, StorageOptions, open_file
from stoker.table.columns import Column

#: Fixed-size lists of raw numbers without nulls, in file version 2.0 and from 2.1 on, without punctuation.
_FLAT = (
    "ArrayEncoding array_encoding Some Nullable Nullable nullability Some NoNulls NoNull values Some "
    "ArrayEncoding array_encoding Some FixedSizeList FixedSizeList dimension {items} has_validity false "
    "items Some ArrayEncoding array_encoding Some Nullable Nullable nullability Some NoNulls NoNull "
    "values Some ArrayEncoding array_encoding Some Flat Flat bits_per_value {bits} buffer Some Buffer "
    "buffer_index 0 buffer_type Page compression None",
    "PageLayout layout Some FullZipLayout FullZipLayout bits_rep 0 bits_def 0 num_items {rows} "
    "num_visible_items {rows} value_compression Some CompressiveEncoding compression Some FixedSizeList "
    "FixedSizeList items_per_value {items} has_validity false values Some CompressiveEncoding "
    "compression Some Flat Flat bits_per_value {bits} data None layers RepdefAllValidItem "
    "details Some BitsPerValue {row_bits}",
)
_PUNCTUATION = str.maketrans(dict.fromkeys("{}()[],:", " "))


@dataclass(frozen=True)
class FlatColumn:
    file: File
    kind: pa.DataType
    #: The first row of each page, and the page's place in the file.
    starts: Ints
    positions: Ints

    def read(self, rows: Ints) -> Column:
        """Ascending rows, counted with the deleted ones."""
        storage = getattr(self.kind, "storage_type", self.kind)
        width = storage.list_size * storage.value_type.byte_width
        first, stop = int(rows[0]), int(rows[-1]) + 1
        if stop - first > 2 * len(rows):
            pages = locate(self.starts, rows)
            starts, counts = rows - self.starts[pages], np.ones_like(rows)
        else:
            pages, starts, counts = cut_range(self.starts, first, stop)
        data = self.file.read_ranges(self.positions[pages] + starts * width, counts * width)
        data = data.reshape(-1, width)
        data = data if len(data) == len(rows) else pick(data, rows - first)
        if storage is self.kind:
            return data.view(pa.nulls(0, storage.value_type).to_numpy().dtype)
        items = pa.Array.from_buffers(
            storage.value_type, len(rows) * storage.list_size, [None, pa.py_buffer(data)]
        )
        return conform(pa.Array.from_buffers(storage, len(rows), [None], children=[items]), self.kind)


def flat_columns(folder: str, dataset: Any, fragment: Any, schema: pa.Schema) -> dict[str, FlatColumn]:
    """Those columns of `schema` whose pages in this fragment of a local dataset are all flat."""
    from lance.file import LanceFileReader

    described = fragment.metadata
    if getattr(described, "overlays", None):
        return {}
    vectors = {
        field.id(): schema.field(field.name())
        for field in dataset.lance_schema.fields()
        if field.name() in schema.names and _is_vector(schema.field(field.name()).type)
    }
    found = {}
    for data_file in described.files:
        own = [
            pair
            for pair in zip(data_file.fields, data_file.column_indices, strict=False)
            if pair[0] in vectors
        ]
        if not own or data_file.file_major_version != 2 or getattr(data_file, "base_id", None) is not None:
            continue
        file = open_file(os.path.join(folder, "data", data_file.path), StorageOptions())
        columns = LanceFileReader(file.address).metadata().columns
        for key, index in own:
            field = vectors[key]
            pages = columns[index].pages if 0 <= index < len(columns) else []
            rows = [_flat_rows(page, getattr(field.type, "storage_type", field.type)) for page in pages]
            if all(rows) and sum(rows) == described.physical_rows:
                positions = np.array([page.buffers[0].position for page in pages], np.int64)
                found[field.name] = FlatColumn(file, field.type, bounds_of(np.array(rows)), positions)
    return found


def _is_vector(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if not pa.types.is_fixed_size_list(kind) or not fixed_size(kind):
        return False
    return pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type)


def _flat_rows(page: Any, kind: pa.DataType) -> int:
    """The rows of a flat page; 0 for any other."""
    if len(page.buffers) != 1:
        return 0
    items, bits = kind.list_size, kind.value_type.bit_width
    rows, rest = divmod(8 * page.buffers[0].size, items * bits)
    flat = (text.format(items=items, bits=bits, rows=rows, row_bits=items * bits) for text in _FLAT)
    return rows if not rest and " ".join(page.encoding.translate(_PUNCTUATION).split()) in flat else 0
