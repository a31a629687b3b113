"""Reads the source behind a reader block by block, so that faults and places can be looked at."""

import numpy as np

from stoker.cli import survey


def source_of(reader, *args, **options):
    return survey.source_of(reader(*args, **options))


def read_all(source, step=1):
    """Every `step`th row of each block as a dict, or as `(place, message)` where it is bad."""
    found, first = [], 0
    for block, count in enumerate(source.blocks.tolist()):
        rows = np.arange(0, count, step)
        stored = source.read(block, rows, source.schema.names)
        columns = {}
        for name, column in stored.columns.items():
            assert len(column) == len(rows)
            if not isinstance(column, list):
                column.validate(full=True)
                assert column.type == source.schema.field(name).type
            columns[name] = column if isinstance(column, list) else column.to_pylist()
        for at, row in enumerate(rows.tolist()):
            if at in stored.faults:
                found.append((source.place(first + row), str(stored.faults[at])))
            else:
                found.append({name: column[at] for name, column in columns.items()})
        first += count
    return found


def rows_of(reader, *args, **options):
    return read_all(source_of(reader, *args, **options))


def mutations(data, seed, count):
    """Copies of `data` with a few bytes changed, dropped or repeated."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.integers(1, 4)):
            at, size = int(rng.integers(len(changed) + 1)), int(rng.integers(1, 9))
            changed[at : at + size] = [rng.bytes(size), b"", b"\xff" * size, changed[at : at + size] * 2][
                rng.integers(4)
            ]
        yield bytes(changed)
