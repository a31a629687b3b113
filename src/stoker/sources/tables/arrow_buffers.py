"""The messages of Arrow IPC files that share a schema, and ranges of their buffers."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.buffers import read_buffers
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of, expand
from stoker.sources.tables.arrays import groups_of
from stoker.sources.tables.arrow_messages import (
    BUFFERS,
    CODEC,
    CODECS,
    DELTA,
    DICTIONARY,
    NODES,
    NONE,
    ROWS,
    VIEWS,
    Field,
)
from stoker.sources.tables.files import locate, read_scattered
from stoker.storage import File, Index
from stoker.storage.binary import Bytes

#: A compressed buffer is inflated in one go only up to this size, so that a false claim allocates nothing.
_MOST_AT_ONCE = 64 << 20
#: Consecutive ranges of offsets overlap by one entry, and those of bitmaps by a byte.
_OVERLAP = 16
_MOST_DICTIONARY_BYTES = 32 << 20
#: What pyarrow's decompressing stream holds: its own buffer of 1 MiB, and the codec's window.
_DECODER_BYTES = 3 << 20


@dataclass(frozen=True)
class Ranges:
    """Byte ranges of buffers, counted after decompression. They are delivered end to end."""

    buffers: Ints
    starts: Ints
    lengths: Ints


class MessageIndex:
    """The files' indexes, joined, so that one read can take rows from all of them without a loop."""

    def __init__(self, files: Sequence[File], indexes: Sequence[Index]) -> None:
        self.files = list(files)
        messages, self.nodes, buffers, views = (
            np.concatenate([index[name] for index in indexes])
            for name in ("messages", "nodes", "buffers", "views")
        )
        self.file_of = np.repeat(np.arange(len(files)), [len(index["messages"]) for index in indexes])
        self.rows, self.codecs = messages[:, ROWS], messages[:, CODEC]
        self.dictionaries, self.deltas = messages[:, DICTIONARY], messages[:, DELTA]
        self.first_node, self.first_buffer, self._first_view = (
            bounds_of(messages[:, column]) for column in (NODES, BUFFERS, VIEWS)
        )
        self._view_buffers = bounds_of(views)
        self.offsets, self.sizes = buffers[:, 0], buffers[:, 1]
        self._ends = bounds_of(self.sizes)
        self.release()

    def release(self) -> None:
        self._arena: _Arena | None = None
        #: Decoded dictionaries, by their first message.
        self.decoded: dict[int, pa.Array] = {}

    def keep_decoded(self, message: int, values: pa.Array) -> None:
        """Remembers a dictionary. Past a limit only its file's others stay, which the same blocks need."""
        kept = self.decoded
        if sum(array.nbytes for array in kept.values()) > _MOST_DICTIONARY_BYTES or len(kept) > 1024:
            file, dictionary = self.file_of[message], self.dictionaries[message]
            kept = {
                other: array
                for other, array in kept.items()
                if self.file_of[other] == file and self.dictionaries[other] != dictionary
            }
        self.decoded = {**kept, message: values}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_arena": None, "decoded": {}}

    def buffer_of(self, field: Field, messages: Ints) -> Ints:
        """The field's first buffer in each message."""
        return self._buffer_at(messages, field.buffer, field.views)

    def _buffer_at(self, messages: Ints, buffer: int, views: int) -> Ints:
        at = self.first_buffer[messages] + buffer
        if views:
            first = self._first_view[messages]
            at += self._view_buffers[first + views] - self._view_buffers[first]
        return at

    def stored_bytes(self, field: Field, messages: Ints) -> Ints:
        """The bytes that the field and its children take in each message."""
        return self._ends[self._buffer_at(messages, *field.end)] - self._ends[self.buffer_of(field, messages)]

    @staticmethod
    def row_count(index: Index) -> int:
        return int(index["messages"][index["messages"][:, DICTIONARY] == NONE, ROWS].sum())

    def data_buffers(self, field: Field, messages: Ints) -> Ints:
        """How many data buffers a view-typed field has in each message."""
        at = self._first_view[messages] + field.views
        return self._view_buffers[at + 1] - self._view_buffers[at]

    def read_stored(self, buffers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        """Ranges of buffers as they lie in the files."""
        _check(starts, lengths, self.sizes[buffers])
        files = self.file_of[locate(self.first_buffer, buffers)]
        return read_scattered(self.files, files, self.offsets[buffers] + starts, lengths)

    def arena(self) -> _Arena:
        arena = self._arena = self._arena or _Arena(self)
        return arena


def _check(starts: Ints, lengths: Ints, sizes: Ints | int) -> None:
    if ((starts < 0) | (lengths < 0) | (lengths > sizes - starts)).any():
        raise ValueError("a value lies outside its buffer")


class _Arena:
    """Keeps the buffers that have a few bytes a row, such as offsets and labels, once they have been read.

    A large row then costs one read, not one for each of its buffers.
    """

    def __init__(self, layout: MessageIndex) -> None:
        self._layout = layout
        rows = np.repeat(layout.rows, np.diff(layout.first_buffer))
        self.small = layout.sizes <= 16 * rows + 64
        self._starts = bounds_of(np.where(self.small, layout.sizes, 0))
        self._bytes = np.empty(self._starts[-1], np.uint8)
        self._filled = np.zeros(len(rows), np.bool_)

    def fill(self, buffers: Ints) -> None:
        # No lock: two threads that race for a buffer write the same bytes.
        missing = buffers[~self._filled[buffers]]
        if len(missing):
            missing = np.unique(missing)
            sizes = self._layout.sizes[missing]
            data = self._layout.read_stored(missing, np.zeros_like(sizes), sizes)
            for start, piece in zip(self._starts[missing], _split(data, sizes), strict=True):
                self._bytes[start : start + len(piece)] = piece
            self._filled[missing] = True

    def read(self, ranges: Ranges) -> Bytes:
        _check(ranges.starts, ranges.lengths, self._layout.sizes[ranges.buffers])
        return self._bytes[expand(self._starts[ranges.buffers] + ranges.starts, ranges.lengths)]


def _split(data: Bytes, sizes: Ints | Sequence[int]) -> list[Bytes]:
    bounds = bounds_of(np.asarray(sizes, np.int64)).tolist()
    return [data[start:stop] for start, stop in pairwise(bounds)]


class Fetcher:
    """Answers the requests of one read, or of all the steps through one large batch."""

    def __init__(self, layout: MessageIndex, *, scattered: bool = False, streamed: bool = False) -> None:
        self._layout = layout
        self._arena = layout.arena() if scattered else None
        self._streamed = streamed
        self._opened: dict[int, Bytes | _Inflater] = {}

    @property
    def decoder_bytes(self) -> int:
        """An estimate of what the buffers that it has opened hold between two reads."""
        return sum(opened.nbytes for opened in self._opened.values())

    def fetch(self, requests: Sequence[Ranges]) -> list[Bytes]:
        """Each request's bytes. Those of all requests are read together, so that neighbours merge."""
        layout, arena = self._layout, self._arena
        plain, small, compressed = [], [], []
        for index, ranges in enumerate(requests):
            if (layout.codecs[locate(layout.first_buffer, ranges.buffers)] != NONE).any():
                compressed.append(index)
            elif arena and arena.small[ranges.buffers].all():
                small.append(index)
            else:
                plain.append(index)
        answers: dict[int, Bytes] = {}
        if plain:
            totals = {index: int(requests[index].lengths.sum()) for index in plain}
            # With the roundest sizes first, each answer starts at a multiple of its values' width.
            plain.sort(key=lambda index: -(totals[index] & -totals[index]))
            data = layout.read_stored(
                np.concatenate([requests[index].buffers for index in plain]),
                np.concatenate([requests[index].starts for index in plain]),
                np.concatenate([requests[index].lengths for index in plain]),
            )
            answers.update(zip(plain, _split(data, [totals[index] for index in plain]), strict=True))
        if arena and small:
            arena.fill(np.concatenate([requests[index].buffers for index in small]))
            answers.update((index, arena.read(requests[index])) for index in small)
        if compressed:
            self._open(np.concatenate([requests[index].buffers for index in compressed]))
            answers.update((index, self._inflate(requests[index])) for index in compressed)
        return [answers[index] for index in range(len(requests))]

    def _open(self, buffers: Ints) -> None:
        layout = self._layout
        buffers = np.array(sorted(set(buffers.tolist()) - set(self._opened)), np.int64)
        if not len(buffers):
            return
        messages, sizes = locate(layout.first_buffer, buffers), layout.sizes[buffers]
        lengths = np.minimum(sizes, 8) if self._streamed else sizes
        pieces = _split(layout.read_stored(buffers, np.zeros_like(sizes), lengths), lengths)
        for buffer, message, piece in zip(buffers.tolist(), messages.tolist(), pieces, strict=True):
            codec = int(layout.codecs[message])
            # A compressed buffer starts with its inflated size, or with -1 if it was left as it was.
            size = int.from_bytes(piece[:8].tobytes(), "little", signed=True)
            if not len(piece) or (codec != NONE and not size):
                self._opened[buffer] = piece[:0]
            elif self._streamed or (codec != NONE and size > _MOST_AT_ONCE):
                self._opened[buffer] = _Inflater(layout, buffer, codec, size)
            elif codec == NONE or size == -1:
                self._opened[buffer] = piece if codec == NONE else piece[8:]
            else:
                inflated = pa.decompress(pa.py_buffer(piece[8:]), size, CODECS[codec])
                self._opened[buffer] = np.frombuffer(inflated, np.uint8)

    def _inflate(self, ranges: Ranges) -> Bytes:
        pieces: list[Any] = [None] * len(ranges.buffers)
        for buffer, at in groups_of(ranges.buffers):
            data, starts, lengths = self._opened[buffer], ranges.starts[at], ranges.lengths[at]
            _check(starts, lengths, data.size)
            if isinstance(data, _Inflater):
                data = data.read(int(starts.min()), int((starts + lengths).max()))
                starts = starts - starts.min()
            for index, start, length in zip(at.tolist(), starts.tolist(), lengths.tolist(), strict=True):
                pieces[index] = data[start : start + length]
        if len(pieces) == 1 and not pieces[0].ctypes.data % 16:
            return pieces[0]
        return np.concatenate(pieces, out=read_buffers.empty((int(ranges.lengths.sum()),), np.uint8))


class _Inflater:
    """Reads forwards through one compressed buffer. Going back starts it again."""

    def __init__(self, layout: MessageIndex, buffer: int, codec: int, size: int) -> None:
        self._layout, self._buffer = layout, buffer
        self._skip = 0 if codec == NONE else 8
        self._codec = None if codec == NONE or size == -1 else CODECS[codec]
        self.size = size if self._codec else int(layout.sizes[buffer]) - self._skip
        self._read_ahead = 1 << 20 if layout.files[0].remote else 1 << 16
        self._stream: Any = None
        self._position = 0
        self._last = np.zeros(0, np.uint8)

    @property
    def nbytes(self) -> int:
        return self._read_ahead + min(2 * self.size, _DECODER_BYTES) if self._stream else 0

    def read(self, start: int, stop: int) -> Bytes:
        if not self._codec:
            return _read_range(self._layout, self._buffer, self._skip + start, stop - start)
        if self._stream is None or start < self._position - len(self._last):
            raw = io.BufferedReader(_Frame(self._layout, self._buffer), self._read_ahead)
            self._stream = pa.CompressedInputStream(pa.PythonFile(raw, "r"), self._codec)
            self._position, self._last = 0, self._last[:0]
        pieces, first = [self._last], self._position - len(self._last)
        while self._position < stop:
            skipping = self._position < start
            count = min((start if skipping else stop) - self._position, _MOST_AT_ONCE // 8)
            piece = np.frombuffer(self._stream.read_buffer(count), np.uint8)
            if not len(piece):
                raise ValueError("a compressed buffer holds less than it claims")
            self._position += len(piece)
            pieces.append(piece)
            if skipping:
                pieces, first = [piece[:0]], self._position
        data = np.concatenate(pieces)
        self._last = data[-_OVERLAP:].copy()
        return data[start - first : stop - first]


def _read_range(layout: MessageIndex, buffer: int, start: int, length: int) -> Bytes:
    return layout.read_stored(np.array([buffer]), np.array([start]), np.array([length]))


class _Frame(io.RawIOBase):
    """The compressed bytes of one buffer. A decoder would take what follows them for another frame."""

    def __init__(self, layout: MessageIndex, buffer: int) -> None:
        self._layout, self._buffer, self._position = layout, buffer, 8

    def readable(self) -> bool:
        return True

    def readinto(self, out: Any) -> int:
        count = min(len(out), int(self._layout.sizes[self._buffer]) - self._position)
        out[:count] = _read_range(self._layout, self._buffer, self._position, count).data
        self._position += count
        return count
