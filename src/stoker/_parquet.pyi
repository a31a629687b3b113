"""Parquet's commonest chunks, decoded without the GIL. pyarrow reads whatever this declines."""

from collections.abc import Sequence
from typing import Any

def find_row_groups(footer: bytes) -> tuple[int, int, list[int], list[int]]:
    """Where the schema ends and the list of row groups starts; the bounds of its entries, and their rows."""

def find_chunks(row_group: bytes) -> list[list[int]]:
    """For each column chunk of one such entry, with -1 for what is absent: its codec, its values, its sizes
    before and after compression, and the offsets of its first data page and of its dictionary."""

def decode_chunks(rows: int, chunks: Sequence[tuple[Any, bool, int, int, bool, Any, Any]]) -> list[int]:
    """Returns each chunk's number of nulls, or -1 if it is declined or damaged.

    A chunk is: its stored bytes, whether Snappy compressed them, the width of a value, the highest definition
    level, whether it is a list, a buffer for exactly its values, and one for the int64 offsets of a list or
    else for the validity bitmap.
    """
