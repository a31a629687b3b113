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
#: Added to the kind of a feature list, whose rows have an entry for each step.
STEPS = 4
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
    """Yields each protobuf field's number, its wire type, and the start and end of its payload."""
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


def _lists(data: bytes, features: list[tuple[int, int]]) -> list[tuple[int, list[Any]]]:
    """Returns the kind and the values of each list in some tf.train.Feature messages."""
    return [
        (kind, list(_values(data, first, last, kind)))
        for feature in features
        for kind, wire, first, last in _fields(data, *feature)
        if kind <= INT and wire == _DELIMITED
    ]


def _feature(data: bytes, entry: tuple[int, int]) -> tuple[int, list[list[Any]]]:
    kind, values = 0, list[Any]()
    for number, more in _lists(data, _parts(data, *entry, 2)):
        kind, values = number, [*values, *more] if number == kind else more
    return kind, [values]


def _feature_list(data: bytes, entry: tuple[int, int]) -> tuple[int, list[list[Any]]]:
    steps = [_lists(data, [step]) for part in _parts(data, *entry, 2) for step in _parts(data, *part, 1)]
    if len(kinds := {kind for step in steps for kind, _ in step}) > 1:
        raise ValueError("the steps of a feature list differ in kind")
    values = [[value for _, more in step for value in more] for step in steps]
    return kinds.pop() + STEPS if kinds else 0, values


def _example(data: bytes, start: int, end: int, wanted: list[bytes]) -> dict[tuple[bytes, int], Any]:
    """Returns the kind and the steps of each feature and feature list, under its name and field number."""
    found = {}
    for number, wire, at, stop in _fields(data, start, end):
        if number > 2 or wire != _DELIMITED:
            raise ValueError("another message")
        for entry in _parts(data, at, stop, 1):
            name = data[slice(*[(0, 0), *_parts(data, *entry, 1)][-1])]
            if not wanted or name in wanted:
                found[name, number] = _feature(data, entry) if number == 1 else _feature_list(data, entry)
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
        for (name, _), (kind, steps) in example.items():
            for values in steps if kind else ():
                rows, counts, every = columns.setdefault((name, kind), ([], [], []))
                rows.append(row)
                counts.append(len(values))
                every += values
    features = []
    for (name, kind), (rows, counts, every) in columns.items():
        bits = np.array(every, np.uint32 if kind % STEPS == FLOAT else np.uint64).ravel()
        typed = bits.view(np.float32 if kind % STEPS == FLOAT else np.int64)
        features.append((name, kind, np.array(rows), np.array(counts), typed))
    return features, malformed
