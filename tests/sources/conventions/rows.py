"""Rows in a form that can be compared between libraries."""

import warnings

import stoker
from tests.sources.conventions.write_samples import plain


def opened(reader, *args, **options):
    """Opens data that must raise no warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        return reader(*args, **options)


def rows_of(data):
    """Returns every row, and checks that a loader's shuffled rows are those that indexing gives."""
    rows = [plain(row) for row in data]
    loader = stoker.Loader(data.with_row_index("#"), 3, shuffle=True, collate_fn=list, num_workers=0)
    loaded = sorted((plain(row) for batch in loader for row in batch), key=lambda row: row.pop("#"))
    assert repr(loaded) == repr(rows)
    return rows


def column_of(data, name):
    return [row[name] for row in rows_of(data.select(name))]
