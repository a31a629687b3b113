"""The columns that Hugging Face's `metadata.csv`, `.jsonl` or `.parquet` gives a folder's images.

Each row of such a table names an image in `file_name`, relative to the table's own folder.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import DataError, StokerError, describe, printable, quoted
from stoker.core.keys import digest
from stoker.protocols.source import Source
from stoker.sources.folder_sidecars import noun_for
from stoker.storage import File, Listing
from stoker.storage.names import each_name
from stoker.table.dense import dense, unfit_rows
from stoker.table.flat import is_numeric, unpacked

#: The tables are held in memory, so larger ones are left to be read as the dataset itself.
LARGEST = 256 << 20
KEY = "file_name"


def _by_hand(content: str) -> str:
    return (
        f'Read the table itself, and add the {noun_for(content)}s with load_files("{content}", '
        f'"folder/{{{KEY}}}"). To read the {noun_for(content)}s alone, pass columns=["{content}", "path"].'
    )


@dataclass(frozen=True)
class Metadata:
    #: A value for each image, in an Arrow array or a list.
    columns: dict[str, Any]
    #: The mean size of a value.
    sizes: dict[str, float]
    #: Changes with the tables.
    key: str
    doubts: tuple[Doubt, ...]


def read_metadata(images: Listing, tables: Sequence[File], content: str = "image") -> Metadata:
    """Tables that cannot be matched with the images give no columns and a doubt, so the images still load."""
    try:
        return _matched(images, tables, content)
    except (StokerError, pa.ArrowException) as error:
        cause = printable(describe(error)).rstrip(".")
        return Metadata(
            {}, {}, "", (Doubt(tables[0].location, f"this table is not read ({cause}).", _by_hand(content)),)
        )


def _matched(images: Listing, tables: Sequence[File], content: str) -> Metadata:
    noun = noun_for(content)
    if (size := sum(table.size for table in tables)) > LARGEST:
        raise DataError(f"it is larger than the limit of {LARGEST >> 20} MiB")
    columns, counts, doubts = _read(tables, content)
    if KEY not in columns:
        raise DataError(f"it has no column {quoted([KEY])}")
    folders = np.repeat([posixpath.dirname(table.name) for table in tables], counts).tolist()
    named = columns.pop(KEY)
    rows: dict[str, int] = {}
    for row, name in enumerate(named if isinstance(named, list) else named.to_pylist()):
        path = posixpath.normpath(posixpath.join(folders[row], str(name).replace("\\", "/")))
        if rows.setdefault(path, row) != row:
            raise DataError(f"it has several rows for {quoted([path])}")
    found = np.fromiter((rows.pop(name, -1) for name in each_name(images.relative)), np.int64, len(images))
    if (found < 0).all():
        raise DataError(f"its {quoted([KEY])} names none of the {noun}s, such as {quoted([images.name(0)])}")
    if (unnamed := np.flatnonzero(found < 0)).size:
        assumed = (
            f"it has no row for {len(unnamed):,} {noun}(s), such as "
            f"{quoted([images.name(int(unnamed[0]))])}, whose columns are null."
        )
        doubts.append(Doubt(tables[0].location, assumed, _by_hand(content)))
    if rows:
        assumed = (
            f"{len(rows):,} row(s) name no {noun} there, such as {quoted([min(rows)])}, and are left out."
        )
        doubts.append(Doubt(tables[0].location, assumed, _by_hand(content)))
    indices = pa.array(found, mask=found < 0)
    columns = {
        name: [None if row < 0 else column[row] for row in found.tolist()]
        if isinstance(column, list)
        else column.take(indices)
        for name, column in columns.items()
    }
    sizes = {name: getattr(column, "nbytes", 4 * size) / len(images) for name, column in columns.items()}
    # A program that wants only the images must not fail over a column that it never asked for.
    columns = {name: each if _fits_a_batch(each) else each.to_pylist() for name, each in columns.items()}
    return Metadata(columns, sizes, digest([table.cache_key for table in tables]), tuple(doubts))


def _fits_a_batch(column: Any) -> bool:
    """Whether it can be batched without `pad` or `fill_null`."""
    column = unpacked(column)
    if isinstance(column, dict):
        return all(map(_fits_a_batch, column.values()))
    if not isinstance(column, pa.Array) or not is_numeric(column.type):
        return True
    return not unfit_rows(column) and dense(column) is not None


def _read(tables: Sequence[File], content: str) -> tuple[dict[str, Any], list[int], list[Doubt]]:
    """The columns of all the tables end to end, the rows in each, and their readers' doubts."""
    import pyarrow.parquet

    from stoker.sources.text.csv import CsvOptions, CsvSource
    from stoker.sources.text.dialect import Overrides
    from stoker.sources.text.jsonl import JsonlSource, index_lines

    suffix, *others = {posixpath.splitext(table.name)[1] for table in tables}
    if others:
        raise DataError("other metadata files there have another format")
    if suffix == ".parquet":
        parts = [pyarrow.parquet.ParquetFile(table.open()).read() for table in tables]
        whole = pa.concat_tables(parts, promote_options="permissive")
        return {name: whole[name].combine_chunks() for name in whole.column_names}, list(map(len, parts)), []
    name = posixpath.basename(tables[0].name)
    source = (
        CsvSource(name, tables, CsvOptions(Overrides(skip_rows=0)))
        if suffix == ".csv"
        else JsonlSource(name, [index_lines(table, None) for table in tables], None, None, None)
    )
    counts = {part.contents.file.address: int(part.blocks.sum()) for part in source.parts}
    blocks = list(_blocks(source))
    if not blocks:
        raise DataError("it has no rows")
    columns = {
        name: [value for block in blocks for value in block[name]]
        if isinstance(first, list)
        else pa.concat_arrays([block[name] for block in blocks])
        for name, first in blocks[0].items()
    }
    doubts = [
        replace(doubt, remedy=f"{_by_hand(content)} On the table: {doubt.remedy}") for doubt in source.doubts
    ]
    return columns, [counts.get(table.address, 0) for table in tables], doubts


def _blocks(source: Source) -> Iterator[dict[str, Any]]:
    first = 0
    for block, count in enumerate(source.blocks.tolist()):
        stored = source.read(block, np.arange(count), source.schema.names)
        for row, fault in stored.faults.items():
            raise DataError(f"{source.place(first + row)}: {fault}")
        yield stored.columns
        first += count
