"""Packs documents that are held in memory, such as those of a stream's window."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stoker.core.buffers import read_buffers
from stoker.protocols.transform import Context
from stoker.table.columns import Columns, row_count
from stoker.table.flat import Flat
from stoker.tokens import packing
from stoker.tokens.documents import Documents
from stoker.tokens.options import SEGMENT_IDS, PackOptions
from stoker.tokens.packing import Packing
from stoker.tokens.segments import finishing_step


class PackedRows(NamedTuple):
    columns: Columns
    #: How many documents `overlong="drop"` left out.
    dropped: int
    #: The bad documents, which are left out too, by their index in the input.
    errors: dict[int, Exception]


def pack_documents(columns: Columns, options: PackOptions, *, finish: bool = True) -> PackedRows:
    """Packs all documents together. The result follows from their order and contents alone.

    Without `finish`, the rows take as little as a third of the memory, and `finishing_step(options)` must be
    applied to them later. It may be given any of them, in any order.
    """
    documents = Documents.of(columns, np.arange(row_count(columns) if columns else 0), options)
    lengths = np.diff(documents.offsets)
    rows = Packing.of(options.kept(lengths), options.length, options.method)
    starts, count = documents.offsets[rows.documents] + rows.skips, len(rows.bounds) - 1
    packed: Columns = {}
    for name, pad in options.pads.items():
        packed[name] = out = read_buffers.empty((count, options.length), pad.dtype)
        packing.kernel.lay_out(documents.tokens[name], starts, rows.sizes, rows.bounds, pad, out)
    packed[SEGMENT_IDS] = Flat(rows.sizes, rows.bounds).arrow()
    if finish:
        packed = finishing_step(options)(packed, Context(np.arange(count)))
    return PackedRows(packed, options.dropped(lengths), documents.errors)
