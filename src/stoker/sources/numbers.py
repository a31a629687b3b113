"""Rows that are nothing but their numbers, for datasets that look up their own items."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from stoker.core.keys import Ints, digest
from stoker.protocols.source import Source, Stored


class Numbers(Source):
    direct = True
    row_bytes = 8.0

    def __init__(self, count: int, owner: str, classes: Sequence[str] | None) -> None:
        self.name, self._owner, self.classes = f"from_dataset({owner})", owner, classes
        self.schema = pa.schema([("number", pa.int64())])
        self.blocks = np.array([count])
        self.fingerprint = digest("numbers", count)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        return Stored({"number": rows})

    def place(self, row: int) -> str:
        return f"{self._owner}[{row}]"

    def cache_key(self) -> str:
        return self.fingerprint
