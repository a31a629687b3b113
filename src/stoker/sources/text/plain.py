"""Plain text files as a source, with a row for each line."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.core.keys import Ints
from stoker.protocols.source import Stored
from stoker.sources.casting import spread
from stoker.sources.chosen import chosen_columns
from stoker.sources.indexed import index_all
from stoker.sources.text.encoding import is_utf8, undecodable
from stoker.sources.text.lines import Piece, Syntax
from stoker.sources.text.scan import Scan, TextFile, TextSource, encoding_doubts, scan_text
from stoker.storage import File, Index, cached_index
from stoker.table.columns import take_rows

INDEX_VERSION = 1


def _inspect(piece: Piece) -> tuple[int, bool]:
    return len(piece.records.rows), is_utf8(piece.records.data)


def _index(scan: Scan) -> Index:
    return scan.blocks(_inspect, Syntax(keep_blank=True), start=scan.head(4)[1])


class PlainTextSource(TextSource):
    def __init__(
        self, name: str, files: Sequence[File], columns: Sequence[str] | None, encoding: str | None
    ) -> None:
        def indexed(file: File) -> TextFile:
            build = partial(scan_text, file, encoding, 1, _index)
            return TextFile.of(file, cached_index("text", INDEX_VERSION, file, build, encoding))

        chosen_columns(columns, ["text"], name)
        parts = index_all(indexed, files)
        # A row is its text, less a line end, and an offset of eight bytes.
        size = sum(int(self._block_bytes(part).sum() + 7 * part.blocks.sum()) for part in parts)
        super().__init__(name, parts, pa.schema({"text": pa.large_string()}), {"text": size})
        self.doubts = encoding_doubts(parts, encoding)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        part, own, _ = self.part_of(block)
        records = part.records(own)
        faults = {} if part.is_sound(own) else undecodable(records, rows)
        good = np.ones(len(rows), bool)
        good[list(faults)] = False
        lines = records.array()
        lines = lines if good.sum() == len(lines) else take_rows(lines, rows[good])
        return Stored({"text": spread(pc.ascii_rtrim(lines.view(pa.large_string()), "\r\n"), good)}, faults)
