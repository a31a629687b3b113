"""Parquet's commonest chunks, decoded without the GIL. pyarrow reads whatever this declines."""

from collections.abc import Sequence
from typing import Any

READS_SNAPPY: bool

def find_row_groups(footer: bytes) -> tuple[int, int, list[int], list[int]]:
    """Where the schema ends and the list of row groups starts; the bounds of its entries, and their rows."""

def find_chunks(row_group: bytes) -> list[list[int]]:
    """For each column chunk of one such entry, with -1 for what is absent: its codec, its values, its sizes
    before and after compression, and the offsets of its first data page and of its dictionary."""

def read_page_header(data: Any) -> list[int]:
    """Returns the length of the header at the start of `data`, its fields 1 to 3, and the fields 1 to 4 of
    the struct inside it, with -1 for what is absent. It raises ValueError if the header is cut short."""

def count_rows(body: Any, snappy: bool, width: int, values: int) -> tuple[int, bool]:
    """Returns how many rows start in a data page of version 1, and whether its first value starts one.

    `body` may be only the start of the page. It raises ValueError if that lacks some repetition levels.
    """

_Place = tuple[bool, int, int, int, int]

def decode_columns(
    rows: int, columns: Sequence[tuple[Any, Sequence[_Place], int, int, bool, Any, Any]]
) -> list[int]:
    """Returns each column's number of nulls, or -1 if it is declined or damaged.

    A column is: stored bytes, the places of its chunks in them, the width of a value, the highest definition
    level, whether it is a list, a buffer for exactly its values, and one for the int64 offsets of a list or
    else for the validity bitmap. A place is: whether Snappy compressed the chunk, its values, its rows, its
    start and its length. The chunks are decoded end to end.
    """
