"""A source whose rows are whole files."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import is_shortage
from stoker.core.keys import Ints, digest
from stoker.protocols.source import Source, Stored
from stoker.sources.chosen import chosen_columns
from stoker.sources.folder_classes import LabelledFiles
from stoker.sources.folder_metadata import Metadata
from stoker.storage import File, Listing, parallel_map
from stoker.storage.binary import data_and_offsets
from stoker.storage.names import pack_names
from stoker.table.columns import Columns, take_rows

_SAMPLE = 32


class FolderSource(Source):
    direct = True
    #: For a folder that `read` has found to hold "audio" or "video": opens it with that column's reader.
    as_recordings: Mapping[str, Callable[[], Any]] = {}

    def __init__(
        self,
        name: str,
        files: LabelledFiles,
        content: str,
        columns: Sequence[str] | None,
        metadata: Metadata | None = None,
        own_types: Mapping[str, pa.DataType] | None = None,
    ) -> None:
        """`content` names the column of the files' bytes. A subclass reads the columns of `own_types`."""
        self.name = name
        self.classes, self.doubts = files.classes, files.doubts
        self.blocks = np.array([len(files.listing)], np.int64)
        self._listing, self.remote = files.listing, files.listing.remote
        self._labels = files.labels
        self.content = content
        self._paths = _as_text(files.listing.relative)

        types = {content: pa.large_binary(), "path": pa.large_string()}
        if files.labels is not None:
            types["label"] = pa.int64()
        types.update(own_types or {})
        self._described, self._metadata_key, described_sizes = {}, "", {}
        if metadata and metadata.columns:
            self._metadata_key = metadata.key
            # A folder that only wraps the images is no class once a table describes them.
            if files.wrapper_doubt and "label" not in set(columns or ()) - set(metadata.columns):
                del types["label"]
                self.classes, self.doubts = (
                    None,
                    tuple(one for one in files.doubts if one != files.wrapper_doubt),
                )
            for column, values in metadata.columns.items():
                new = f"metadata_{column}" if column in types else column
                types[new] = pa.null() if isinstance(values, list) else values.type
                self._described[new], described_sizes[new] = values, metadata.sizes[column]
        self.schema = pa.schema([(column, types[column]) for column in chosen_columns(columns, types, name)])

        sizes = _sampled_sizes(files.listing)
        text, offsets = data_and_offsets(self._paths)
        self._sizes = {content: sum(sizes) / len(sizes) + 8, "path": offsets[-1] / len(self._paths) + 8}
        self._sizes.update(described_sizes)
        self.row_bytes = self.bytes_per_row(self.schema.names)
        self.fingerprint = digest("files", text[: offsets[-1]].data, offsets, sizes, files.classes)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        out: Columns = {}
        faults: dict[int, Exception] = {}
        for column in columns:
            if column == self.content:
                out[column], faults = self._listing.read(rows)
            elif column == "path":
                out[column] = take_rows(self._paths, rows)
            elif column in self._described:
                values = self._described[column]
                out[column] = (
                    copy.deepcopy([values[row] for row in rows.tolist()])
                    if isinstance(values, list)
                    else take_rows(values, rows)
                )
            else:
                assert self._labels is not None
                out[column] = self._labels[rows].astype(np.int64)
        return Stored(out, faults)

    def bytes_per_row(self, columns: Sequence[str]) -> float:
        return float(sum(self._sizes.get(column, 8) for column in columns))

    def file(self, row: int) -> File:
        return self._listing.file(row)

    def place(self, row: int) -> str:
        return self._listing.location(row)

    def cache_key(self) -> str:
        return digest(self.fingerprint, self._listing.cache_key(), *filter(None, [self._metadata_key]))

    def release(self) -> None:
        self._listing.release()


def _as_text(paths: pa.LargeBinaryArray) -> pa.LargeStringArray:
    try:
        paths.view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        paths = pack_names(
            os.fsdecode(path.as_py().decode(errors="backslashreplace").encode()) for path in paths
        )
    return paths.view(pa.large_string())


def _sampled_sizes(listing: Listing) -> list[int]:
    """The sizes of evenly spaced files. A missing one is a bad row; if all are missing, the path is wrong."""
    failures: list[Exception] = []

    def size(index: int) -> int:
        try:
            return listing.file(index, for_ranges=False).size
        except (FileNotFoundError, PermissionError) as error:
            failures.append(error)
        except OSError as error:
            # These sizes are part of the fingerprint, which must not depend on a passing shortage.
            if is_shortage(error):
                raise
        return 0

    count = min(len(listing), _SAMPLE)
    sizes = parallel_map(size, (at * len(listing) // count for at in range(count)), listing.threads)
    if len(failures) == count:
        raise failures[0]
    return sizes
