"""Packed rows as a source, whose blocks follow those of the documents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.batch.deliver import Delivery
from stoker.caching.node import key_of
from stoker.core.buffers import read_buffers
from stoker.core.errors import DataError, warn
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.engine.scan import evaluate
from stoker.graph.node import Node
from stoker.graph.pipeline import Pipeline
from stoker.protocols.source import Source, Stored
from stoker.table.columns import Columns
from stoker.table.flat import Flat
from stoker.table.table import Table
from stoker.tokens import packing
from stoker.tokens.documents import Documents, measure
from stoker.tokens.options import SEGMENT_IDS, PackOptions
from stoker.tokens.packing import VERSION, Packing, Runs

#: How many half-read runs are held. Each loader that reads in order leaves one.
_MOST_HELD = 4
_DEFAULTS = ("split", "best_fit")


@dataclass(frozen=True)
class _Run:
    """Document i of a run starts at `starts[i]` in each column's `tokens`, unless it has an error."""

    tokens: dict[str, NDArray[Any]]
    starts: Ints
    errors: dict[int, Exception]


class PackedSource(Source):
    """Its `segment_ids` are only the sizes of a row's pieces, so that windows hold a third as much.

    Nothing is read until `blocks` or `fingerprint` is needed.
    """

    direct = False

    def __init__(self, documents: Node, options: PackOptions) -> None:
        """`documents` has the packed columns alone."""
        self._documents, self._options = documents, options
        self.name = documents.children[0].describe()
        pads, length = options.pads, options.length
        tokens = [(name, pa.list_(pa.from_numpy_dtype(pad.dtype), length)) for name, pad in pads.items()]
        self.schema = pa.schema([*tokens, (SEGMENT_IDS, pa.large_list(pa.int64()))])
        self.row_bytes = float(length * sum(pad.itemsize for pad in pads.values()))
        self._held: dict[int, _Run] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pipeline"} | {"_held": {}}

    @property
    def is_measured(self) -> bool:
        return "_plan" in vars(self)

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline.of(self._documents)

    @cached_property
    def _plan(self) -> tuple[Runs, dict[int, Exception]]:
        options = self._options
        lengths, errors = measure(self._documents, options)
        if dropped := options.dropped(lengths):
            warn(f"{options.name} drops {dropped:,} of {len(lengths):,} documents that exceed a row.")
        lengths = options.kept(lengths)
        # Bound now, so that it reads the very cache that was measured.
        self._pipeline  # noqa: B018
        # A bad document gets a row to itself, which fails in every epoch: the loader's `on_error` decides.
        lengths[list(errors)] = options.length
        layout = self._documents.layout()
        lengths = lengths if layout.listing is None else lengths[layout.listing]
        return Runs.of(lengths, layout, options.length, options.method), errors

    @cached_property
    def blocks(self) -> Ints:  # type: ignore[override]
        runs = self._plan[0]
        return np.diff(runs.rows[runs.blocks])

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        runs, options = self._plan[0], self._options
        first, *others = options.columns
        # With the default options, this is what the first release's checkpoints hold.
        choices = [choice for choice in (options.overlong, options.method) if choice not in _DEFAULTS]
        parts = (first, options.length, runs.lengths.data, runs.documents, *others, *choices)
        return digest("packed", VERSION, self._documents.fingerprint(), *parts)

    def cache_key(self) -> str:
        return digest(self.fingerprint, key_of(self._documents), *self._options.pads.values())

    def place(self, row: int) -> str:
        return f"packed row {row}"

    def release(self) -> None:
        self._held = {}
        if self.is_measured:
            self._pipeline.release()

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        runs, options = self._plan[0], self._options
        rows = rows + runs.rows[runs.blocks[block]]
        pads = {name: pad for name, pad in options.pads.items() if name in columns}
        out = {name: read_buffers.empty((len(rows), options.length), pad.dtype) for name, pad in pads.items()}
        faults: dict[int, Exception] = {}
        packings = []
        ends = np.searchsorted(rows, runs.rows)
        for run in np.flatnonzero(np.diff(ends)).tolist():
            first, stop = ends[run : run + 2].tolist()
            lengths = runs.lengths[runs.documents[run] : runs.documents[run + 1]]
            whole = Packing.of(lengths, options.length, options.method)
            packings.append(whole.take(rows[first:stop] - runs.rows[run]))
            read = self._held.pop(run, None) or self._read_run(run)
            faults |= {first + row: error for row, error in _faults(packings[-1], read.errors).items()}
            for name, column in out.items():
                self._lay_out(read, packings[-1], name, column[first:stop])
            if stop == len(rows) and rows[-1] + 1 < runs.rows[run + 1]:
                # The next piece of the block starts inside this run, and a stream cannot go back.
                self._held = dict([*list(self._held.items())[1 - _MOST_HELD :], (run, read)])
        counts = np.concatenate([np.diff(each.bounds) for each in packings])
        sizes = Flat(np.concatenate([each.sizes for each in packings]), bounds_of(counts))
        found: Columns = {**out, SEGMENT_IDS: sizes.arrow()}
        return Stored({name: found[name] for name in columns}, faults)

    def _lay_out(self, run: _Run, rows: Packing, name: str, out: NDArray[Any]) -> None:
        starts, sizes = run.starts[rows.documents] + rows.skips, rows.sizes
        if run.errors:
            good = ~np.isin(rows.documents, list(run.errors))
            starts, sizes = starts * good, sizes * good
        packing.kernel.lay_out(run.tokens[name], starts, sizes, rows.bounds, self._options.pads[name], out)

    def _read_run(self, run: int) -> _Run:
        runs, bad = self._plan
        rows = np.arange(runs.documents[run], runs.documents[run + 1])
        expected, listing = runs.lengths[rows], self._documents.layout().listing
        rows = rows if listing is None else listing[rows]
        failed = np.isin(rows, list(bad))
        good = np.flatnonzero(~failed)
        delivery = (
            evaluate(self._pipeline, rows[good], read_buffers.pool)
            if len(good)
            else Delivery(Table({}, good), 0)
        )
        documents = Documents.delivered(delivery, self._options, rows[good])
        starts, lengths, there = np.zeros_like(rows), np.zeros_like(rows), good[documents.slots]
        starts[there], lengths[there] = documents.offsets[:-1], self._options.kept(np.diff(documents.offsets))
        errors: dict[int, Exception] = {
            at: DataError(
                f"document {rows[at]} had {expected[at]:,} tokens when the rows were packed, and now has "
                f"{lengths[at]:,}. Build the dataset again, from steps that give the same result every time."
            )
            for at in np.flatnonzero(lengths != expected).tolist()
        }
        errors |= {int(good[slot]): error for slot, error in documents.errors.items()}
        errors |= {at: bad[int(rows[at])] for at in np.flatnonzero(failed).tolist()}
        return _Run(documents.tokens, starts, errors)


def _faults(rows: Packing, errors: dict[int, Exception]) -> dict[int, Exception]:
    """The rows that hold a bad document."""
    pieces = np.flatnonzero(np.isin(rows.documents, list(errors)))
    owners = np.searchsorted(rows.bounds, pieces, side="right") - 1
    return {
        row: errors[document]
        for row, document in zip(owners.tolist(), rows.documents[pieces].tolist(), strict=True)
    }
