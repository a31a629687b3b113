"""Has a source give references to a column's files, so that a step reads only the bytes that it needs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from stoker.core.errors import DataError, describe, is_outage, is_shortage, printable, quoted
from stoker.core.keys import Ints
from stoker.protocols.source import Source, Stored
from stoker.sources.conventions.conversion import ColumnConversion, Origin
from stoker.sources.conventions.converted import ColumnRecipe, ConvertedSource
from stoker.sources.file_rows import file_rows_of
from stoker.sources.folder import FolderSource
from stoker.sources.recordings import RecordingsSource
from stoker.sources.shards.tar import TarSource
from stoker.sources.tables.huggingface import address_beside, is_file_struct
from stoker.storage import File, StorageOptions, display, open_file, parallel_map
from stoker.table.columns import Column


def with_references(source: Source, column: str) -> tuple[Source, bool] | None:
    """Returns a source with the same rows and order, and whether its references are remote.

    It returns None where the column can only be read whole.
    """
    if column not in source.schema.names:
        return None
    converted = source if isinstance(source, ConvertedSource) else None
    inner = converted.inner if converted else source
    columns = dict(
        converted.columns if converted else {one.name: ColumnRecipe(one.type) for one in source.schema}
    )
    if isinstance(inner, RecordingsSource):
        return (inner.referring(), inner.remote) if column == inner.content else None
    if isinstance(source, FolderSource):
        return (_FolderReferences(source), source.remote) if column == source.content else None
    if columns[column].cast or columns[column].added:
        return None
    files = file_rows.files if (file_rows := file_rows_of(inner)) else ()
    if is_file_struct(columns[column].type):
        columns[column] = ColumnRecipe(pa.null(), conversion=NamedReferences())
    elif isinstance(inner, TarSource) and not columns[column].conversion and inner.can_refer_to(column):
        inner, columns[column] = inner.referring(column), ColumnRecipe(pa.null())
    else:
        return None
    made = copy.copy(converted) if converted else ConvertedSource(inner, columns)
    made.inner, made.columns = inner, columns
    made.schema = pa.schema((name, one.type) for name, one in columns.items())
    return made, any(file.remote for file in files)


class _FolderReferences(Source):
    direct = True

    def __init__(self, folder: FolderSource) -> None:
        vars(self).update(vars(folder))
        self._folder = folder

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        folder = self._folder
        stored = folder.read(block, rows, [name for name in columns if name != folder.content])

        def opened(index: int) -> File | None:
            try:
                return folder.file(int(rows[index]))
            except (DataError, OSError) as error:
                stored.faults[index] = error
                return None

        if folder.content in columns:
            stored.columns[folder.content] = parallel_map(
                opened, range(len(rows)), 32 if folder.remote else 1
            )
        return Stored({name: stored.columns[name] for name in columns}, stored.faults)

    def place(self, row: int) -> str:
        return self._folder.place(row)

    def cache_key(self) -> str:
        return self._folder.cache_key()

    def release(self) -> None:
        self._folder.release()


@dataclass(frozen=True)
class NamedReferences(ColumnConversion):
    """Turns Hugging Face's structs of `bytes` and `path` into their bytes, or a reference to the path."""

    def type(self, stored: pa.DataType) -> pa.DataType:
        return pa.null()

    def __call__(self, array: pa.Array, origin: Origin) -> Column:
        values = array.to_pylist()
        for index, value in enumerate(values):
            if value and value["bytes"] is None and value["path"]:
                table = origin.file_of_row(index)
                own, address = address_beside(value["path"], table)
                try:
                    if own is None:
                        raise DataError("a remote table may not name local files")
                    values[index] = open_file(address, table.options if own and table else StorageOptions())
                except (DataError, OSError) as error:
                    if is_shortage(error) or is_outage(error):
                        raise
                    name, cause = quoted([display(value["path"])]), printable(describe(error))
                    origin.fail(index, f"names {name}, which cannot be read ({cause}). Restore the file.")
        return values
