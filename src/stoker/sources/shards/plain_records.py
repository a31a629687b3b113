"""`stoker._records` in Python, for installations without a compiler."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints

#: The field numbers of tf.train.Feature's oneof.
BYTES, FLOAT, INT = 1, 2, 3
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


@functools.cache
def _remainders() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * 0x82F63B78
    return table.tolist()


def crc32c(data: NDArray[np.uint8], starts: Ints, sizes: Ints) -> NDArray[np.uint32]:
    table, sums = _remainders(), []
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        crc = 0xFFFFFFFF
        for byte in data[start : start + size].tobytes():
            crc = (crc >> 8) ^ table[(crc ^ byte) & 0xFF]
        sums.append(crc ^ 0xFFFFFFFF)
    return np.array(sums, np.uint32)


def _varint(data: bytes, at: int, end: int) -> tuple[int, int]:
    value = 0
    for step, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * step
        if byte < 0x80:
            return value % 2**64, at + step + 1
    raise ValueError("an unfinished varint")


def _fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number, the wire type and the payload's start and end of each field."""
    while at < end:
        tag, at = _varint(data, at, end)
        wire = tag & 7
        if wire == _DELIMITED:
            size, at = _varint(data, at, end)
        elif wire == _VARINT:
            size = _varint(data, at, end)[1] - at
        else:
            size = {_FIXED32: 4, _FIXED64: 8}.get(wire, end)
        if tag < 8 or at + size > end:
            raise ValueError("a malformed field")
        yield tag >> 3, wire, at, at + size
        at += size


def _parts(data: bytes, start: int, end: int, number: int) -> list[tuple[int, int]]:
    return [(a, b) for n, wire, a, b in _fields(data, start, end) if n == number and wire == _DELIMITED]


def _values(data: bytes, start: int, end: int, kind: int) -> Iterator[Any]:
    for number, wire, at, stop in _fields(data, start, end):
        if number == 1 and wire in (_DELIMITED, {FLOAT: _FIXED32, INT: _VARINT}.get(kind)):
            if kind == BYTES:
                yield at, stop - at
            elif kind == FLOAT:
                yield from np.frombuffer(data[at:stop], "<u4").tolist()
            while kind == INT and at < stop:
                value, at = _varint(data, at, stop)
                yield value


def _example(data: bytes, start: int, end: int, wanted: list[bytes]) -> dict[bytes, tuple[int, list[Any]]]:
    found = {}
    for number, wire, at, stop in _fields(data, start, end):
        if (number, wire) != (1, _DELIMITED):
            raise ValueError("another message, such as a SequenceExample")
        for entry in _parts(data, at, stop, 1):
            name = data[slice(*[(0, 0), *_parts(data, *entry, 1)][-1])]
            if wanted and name not in wanted:
                continue
            kind, values = 0, list[Any]()
            for feature in _parts(data, *entry, 2):
                for number, wire, first, last in _fields(data, *feature):
                    if number <= INT and wire == _DELIMITED:
                        kept = values if number == kind else []
                        kind, values = number, [*kept, *_values(data, first, last, number)]
            found[name] = kind, values
    return found


def parse_examples(
    data: NDArray[np.uint8], starts: Ints, sizes: Ints, wanted: list[bytes]
) -> tuple[list[tuple[bytes, int, Ints, Ints, NDArray[Any]]], list[int]]:
    text, malformed = data.tobytes(), []
    columns: dict[tuple[bytes, int], tuple[list[int], list[int], list[Any]]] = {}
    for row, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
        try:
            example = _example(text, start, start + size, wanted)
        except ValueError:
            malformed.append(row)
            continue
        for name, (kind, values) in example.items():
            if kind:
                rows, counts, every = columns.setdefault((name, kind), ([], [], []))
                rows.append(row)
                counts.append(len(values))
                every += values
    features = []
    for (name, kind), (rows, counts, every) in columns.items():
        bits = np.array(every, np.uint32 if kind == FLOAT else np.uint64).ravel()
        typed = bits.view(np.float32 if kind == FLOAT else np.int64)
        features.append((name, kind, np.array(rows), np.array(counts), typed))
    return features, malformed
