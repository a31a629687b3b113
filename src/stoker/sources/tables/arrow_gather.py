"""Runs of rows from Arrow IPC batches, as one array, reading only the bytes that they cover.

Each function is a generator that yields the ranges it needs and is sent their bytes. So `gather_columns` can
merge the requests of all columns, and a remote read takes a few round trips, however many columns there are.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of, expand
from stoker.sources.tables.arrays import groups_of, is_flat, taken_bytes, ungroup, view_of
from stoker.sources.tables.arrow_buffers import Fetcher, MessageIndex, Ranges
from stoker.sources.tables.arrow_messages import NONE, Field
from stoker.sources.tables.schemas import conform, is_list_view, map_entries, plain_type
from stoker.storage.binary import Bytes
from stoker.table.columns import take_rows

T = TypeVar("T")
Reading = Generator[Ranges, Bytes, T]
Flags = NDArray[np.bool_]

#: A view holds a value of up to this many bytes itself.
_INLINE = 12


@dataclass(frozen=True)
class RowRuns:
    """`counts` rows from `starts` of each of `messages`."""

    messages: Ints
    starts: Ints
    counts: Ints


def gather_columns(
    layout: MessageIndex, fetcher: Fetcher, fields: Mapping[str, Field], runs: RowRuns
) -> dict[str, pa.Array]:
    """The columns, in their plain types."""
    active = {name: _gather(layout, field, runs) for name, field in fields.items()}
    answers: dict[str, Any] = dict.fromkeys(active)
    columns = {}
    while answers:
        requests = {}
        for name, answer in answers.items():
            try:
                requests[name] = active[name].send(answer)
            except StopIteration as finished:
                columns[name] = finished.value
        answers = dict(zip(requests, fetcher.fetch(list(requests.values())), strict=True))
    return {name: columns[name] for name in fields}


def _gather(layout: MessageIndex, field: Field, runs: RowRuns) -> Reading[pa.Array]:
    if not runs.counts.all():
        some = runs.counts != 0
        runs = RowRuns(runs.messages[some], runs.starts[some], runs.counts[some])
    lengths, nulls = layout.nodes[layout.first_node[runs.messages] + field.node].T
    if ((runs.starts < 0) | (runs.counts < 0) | (runs.counts > lengths - runs.starts)).any():
        raise ValueError("a value lies outside its column")
    kind, count = field.stored, int(runs.counts.sum())
    if not count or types.is_null(kind):
        return pa.nulls(count, field.plain)
    first = layout.buffer_of(field, runs.messages)
    if types.is_union(kind):
        array = yield from _union(layout, field, runs, first)
    elif types.is_run_end_encoded(kind):
        array = yield from _run_ends(layout, field, runs)
    else:
        valid = None
        if nulls.any():
            some = nulls != 0
            valid = np.ones(count, np.bool_)
            valid[np.repeat(some, runs.counts)] = yield from _bits(
                first[some], runs.starts[some], runs.counts[some]
            )
        array = yield from _values(layout, field, runs, first + 1, valid)
    return conform(array, field.plain)


def _build(kind: pa.DataType, count: int, valid: Flags | None, *parts: Any, children: Any = None) -> pa.Array:
    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, count, [bitmap, *map(pa.py_buffer, parts)], children=children)


def _values(
    layout: MessageIndex, field: Field, runs: RowRuns, first: Ints, valid: Flags | None
) -> Reading[pa.Array]:
    kind, count = field.stored, int(runs.counts.sum())
    if field.dictionary != NONE:
        return (yield from _dictionary(layout, field, runs, first, valid))
    if types.is_boolean(kind):
        bits = yield from _bits(first, runs.starts, runs.counts)
        return _build(kind, count, valid, np.packbits(bits, bitorder="little"))
    if is_flat(kind):
        return _build(kind, count, valid, (yield from _numbers(first, runs, "u1", kind.byte_width)))
    if types.is_struct(kind):
        members = []
        for child in field.children:
            members.append((yield from _gather(layout, child, runs)))
        return _build(plain_type(kind), count, valid, children=members)
    if types.is_fixed_size_list(kind):
        inner = RowRuns(runs.messages, runs.starts * kind.list_size, runs.counts * kind.list_size)
        items = yield from _gather(layout, field.children[0], inner)
        return _build(plain_type(kind), count, valid, children=[items])
    if kind.has_variadic_buffers:
        array = yield from _views(layout, field, runs, first, valid)
    elif field.children:
        return (yield from _lists(layout, field, runs, first, valid))
    else:
        offsets, starts, lengths = yield from _offsets(kind, first, runs)
        array = _build(plain_type(kind), count, valid, offsets, (yield Ranges(first + 1, starts, lengths)))
    if kind.has_variadic_buffers or array.type == pa.large_string():
        array.validate(full=True)
    return array


def _numbers(buffers: Ints, runs: RowRuns, dtype: str, each: int = 1) -> Reading[NDArray[Any]]:
    width = each * np.dtype(dtype).itemsize
    return (yield Ranges(buffers, runs.starts * width, runs.counts * width)).view(dtype)


def _bits(buffers: Ints, starts: Ints, counts: Ints) -> Reading[Flags]:
    lengths = (starts + counts + 7) // 8 - starts // 8
    bits = np.unpackbits((yield Ranges(buffers, starts // 8, lengths)), bitorder="little").view(np.bool_)
    firsts = 8 * bounds_of(lengths)[:-1] + starts % 8
    return bits[firsts[0] : firsts[0] + counts[0]] if len(counts) == 1 else bits[expand(firsts, counts)]


def _offset_type(kind: pa.DataType) -> str:
    large = (types.is_large_string, types.is_large_binary, types.is_large_list, types.is_large_list_view)
    return "i8" if any(test(kind) for test in large) else "i4"


def _offsets(kind: pa.DataType, buffers: Ints, runs: RowRuns) -> Reading[tuple[Ints, Ints, Ints]]:
    """The offsets of the rows once joined, and the start and length of each run's values."""
    stored = yield from _numbers(
        buffers, RowRuns(runs.messages, runs.starts, runs.counts + 1), _offset_type(kind)
    )
    stored = stored.astype(np.int64)
    lasts = np.cumsum(runs.counts + 1) - 1
    sizes = np.delete(np.diff(stored), lasts[:-1])
    if (sizes < 0).any() or (stored < 0).any():
        raise ValueError("its offsets run backwards")
    starts = stored[lasts - runs.counts]
    return bounds_of(sizes), starts, stored[lasts] - starts


def _lists(
    layout: MessageIndex, field: Field, runs: RowRuns, first: Ints, valid: Flags | None
) -> Reading[pa.Array]:
    kind = field.stored
    if is_list_view(kind):
        starts = (yield from _numbers(first, runs, _offset_type(kind))).astype(np.int64)
        sizes = (yield from _numbers(first + 1, runs, _offset_type(kind))).astype(np.int64)
        sizes = sizes if valid is None else sizes * valid
        offsets, inner = bounds_of(sizes), _merged(np.repeat(runs.messages, runs.counts), starts, sizes)
    else:
        offsets, starts, lengths = yield from _offsets(kind, first, runs)
        inner = RowRuns(runs.messages, starts, lengths)
    items = yield from _gather(layout, field.children[0], inner)
    plain = plain_type(kind)
    if types.is_map(kind):
        items, offsets = map_entries(items, plain), offsets.astype(np.int32)
    return _build(plain, len(offsets) - 1, valid, offsets, children=[items])


def _merged(messages: Ints, starts: Ints, counts: Ints) -> RowRuns:
    """The same rows in fewer runs."""
    apart = (messages[1:] != messages[:-1]) | (starts[1:] != starts[:-1] + counts[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], apart])[: len(starts)])
    if (counts < 0).any():
        raise ValueError("a list has a negative size")
    return RowRuns(
        messages[firsts], starts[firsts], np.diff(bounds_of(counts)[np.append(firsts, len(starts))])
    )


def _views(
    layout: MessageIndex, field: Field, runs: RowRuns, first: Ints, valid: Flags | None
) -> Reading[pa.Array]:
    # A view is a length, four bytes of the value, the number of a data buffer and an offset into that.
    views = (yield from _numbers(first, runs, "i4", 4)).reshape(-1, 4).copy()
    if valid is not None:
        views[~valid] = 0
    long = np.flatnonzero(views[:, 0] > _INLINE)
    data = []
    if len(long):
        run = np.repeat(np.arange(len(first)), runs.counts)[long]
        sizes, _, numbers, starts = views[long].astype(np.int64).T
        if ((numbers < 0) | (numbers >= layout.data_buffers(field, runs.messages)[run])).any():
            raise ValueError("a value lies outside its buffers")
        # One range for what each run has in each data buffer.
        keys, span = np.unique(run << 32 | numbers, return_inverse=True)
        lows, highs = np.full(len(keys), 2**31), np.zeros(len(keys), np.int64)
        np.minimum.at(lows, span, starts)
        np.maximum.at(highs, span, starts + sizes)
        joined = yield Ranges(first[keys >> 32] + 1 + (keys & 0xFFFFFFFF), lows, highs - lows)
        data = np.split(joined, np.cumsum(highs - lows)[:-1])
        views[long, 2], views[long, 3] = span, starts - lows[span]
    return _build(field.stored, len(views), valid, views, *data)


def _union(layout: MessageIndex, field: Field, runs: RowRuns, first: Ints) -> Reading[pa.Array]:
    kind = field.stored
    codes = yield from _numbers(first, runs, "i1")
    if not np.isin(codes, kind.type_codes).all():
        raise ValueError("a union names a type that it does not have")
    members = []
    if kind.mode == "sparse":
        for child in field.children:
            members.append((yield from _gather(layout, child, runs)))
        offsets = np.arange(len(codes), dtype=np.int32)
        return _build(plain_type(kind), len(codes), None, codes, offsets, children=members)
    stored = (yield from _numbers(first + 1, runs, "i4")).astype(np.int64)
    messages, offsets = np.repeat(runs.messages, runs.counts), np.zeros(len(codes), np.int32)
    for code, child in zip(kind.type_codes, field.children, strict=True):
        at = np.flatnonzero(codes == code)
        offsets[at] = np.arange(len(at))
        members.append(
            (yield from _gather(layout, child, _merged(messages[at], stored[at], np.ones_like(at))))
        )
    return _build(plain_type(kind), len(codes), None, codes, offsets, children=members)


def _run_ends(layout: MessageIndex, field: Field, runs: RowRuns) -> Reading[pa.Array]:
    ends_field, values_field = field.children
    messages, rows = np.repeat(runs.messages, runs.counts), expand(runs.starts, runs.counts)
    for message, at in groups_of(messages):
        length = layout.nodes[layout.first_node[message] + ends_field.node, 0]
        ends = yield from _gather(layout, ends_field, RowRuns(*np.array([[message], [0], [length]])))
        rows[at] = np.searchsorted(view_of(ends, f"i{ends.type.byte_width}"), rows[at], "right")
    fresh = np.concatenate([[True], (rows[1:] != rows[:-1]) | (messages[1:] != messages[:-1])])
    distinct = _merged(messages[fresh], rows[fresh], np.ones_like(rows[fresh]))
    values, picks = (yield from _gather(layout, values_field, distinct)), np.cumsum(fresh) - 1
    read_buffers.reserve(taken_bytes(values, picks))
    return take_rows(values, picks)


def _dictionary(
    layout: MessageIndex, field: Field, runs: RowRuns, first: Ints, valid: Flags | None
) -> Reading[pa.Array]:
    code = "i" if types.is_signed_integer(field.stored) else "u"
    indices = (yield from _numbers(first, runs, f"{code}{field.stored.byte_width}")).astype(np.int64)
    # A dictionary is a message and the deltas after it. Deltas only append, so later ones do no harm.
    own = np.flatnonzero(layout.dictionaries == field.dictionary)
    bases = np.flatnonzero((layout.deltas[own] == 0) | (np.diff(layout.file_of[own], prepend=-1) != 0))
    versions = np.searchsorted(own[bases], runs.messages) - 1
    if (versions < 0).any() or (layout.file_of[own[bases[versions]]] != layout.file_of[runs.messages]).any():
        if valid is None or valid.any():
            raise ValueError("a dictionary is missing")
        return pa.nulls(len(indices), field.plain)
    pieces, positions = [], []
    for version, at in groups_of(np.repeat(versions, runs.counts)):
        chain = own[bases[version] : bases[version + 1] if version + 1 < len(bases) else None]
        values = layout.decoded.get(int(chain[0]))
        if values is None:
            every = RowRuns(chain, np.zeros_like(chain), layout.rows[chain])
            values = yield from _gather(layout, field.children[0], every)
            layout.keep_decoded(int(chain[0]), values)
        picks = _build(pa.int64(), len(at), None if valid is None else valid[at], indices[at])
        # A damaged index is left for `take` to report.
        used = np.clip(indices[at if valid is None else at[valid[at]]], 0, max(len(values) - 1, 0))
        read_buffers.reserve(taken_bytes(values, used))
        pieces.append(values.take(picks))
        positions.append(at)
    return ungroup(pieces, positions)
