"""Megatron's `.idx`, which says where the documents of the `.bin` beside it lie. It is read by ranges."""

from __future__ import annotations

import posixpath
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.sources.tables.files import decoding
from stoker.storage import File

_MAGIC = b"MMIDIDX\0\0"
#: The magic, the version, the code of the tokens' type, and the numbers of sequences and of documents' edges.
#: Then come each sequence's length as int32, its offset as int64, and each edge as the number of a sequence.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FORMAT = "Megatron's index of the .bin file beside it"


def index_beside(data: File) -> File | None:
    if not data.name.endswith(".bin"):
        return None
    try:
        file = data.sibling(posixpath.basename(data.name).removesuffix("bin") + "idx")
    except (FileNotFoundError, PermissionError):
        return None
    return file if file.read(0, len(_MAGIC)) == _MAGIC else None


@dataclass(frozen=True)
class MegatronIndex:
    file: File
    dtype: np.dtype[Any]
    sequences: int
    #: It is 0 if the writer never ended a document, and each sequence is then taken for one.
    documents: int

    @staticmethod
    def of(file: File, data: File) -> MegatronIndex:
        with decoding(file.location, _FORMAT):
            _, version, code, sequences, edges = _HEADER.unpack(file.read(0, _HEADER.size))
            if version != 1 or code not in _DTYPES:
                raise NotImplementedError(f"it has version {version}, and tokens of type {code}")
            if _HEADER.size + 12 * sequences + 8 * edges > file.size:
                raise ValueError(f"it claims {sequences:,} sequences")
            index = MegatronIndex(file, np.dtype(_DTYPES[code]), sequences, max(edges - 1, 0))
            if index.documents and [*index._edges(0, 0), *index._edges(edges - 1, edges - 1)] != [
                0,
                sequences,
            ]:
                raise ValueError("its documents leave out some sequences")
            size = (
                int(index.bounds(len(index) - 1, len(index))[-1]) * index.dtype.itemsize if sequences else 0
            )
            if size != data.size:
                raise ValueError(f"it describes {size:,} bytes, and that file has {data.size:,}")
        return index

    def __len__(self) -> int:
        return self.documents or self.sequences

    def bounds(self, first: int, stop: int) -> Ints:
        """Returns the token at which each of a range of documents starts, and at which the last one ends."""
        with decoding(self.file.location, _FORMAT):
            edges = self._edges(first, stop) if self.documents else np.arange(first, stop + 1)
            if edges[0] < 0 or edges[-1] > self.sequences or (np.diff(edges) < 0).any():
                raise ValueError("its documents are out of order")
            # The sequence before them tells the place even of documents that have none.
            low, high = max(int(edges[0]) - 1, 0), int(edges[-1])
            lengths = self._numbers(4 * low, high - low, "<i4")
            offsets = self._numbers(4 * self.sequences + 8 * low, high - low, "<i8")
            starts = bounds_of(lengths) + (offsets[0] // self.dtype.itemsize if low else 0)
            if (lengths < 0).any() or (starts[:-1] * self.dtype.itemsize != offsets).any():
                raise ValueError("its sequences do not follow one another")
        return starts[edges - low]

    def _edges(self, first: int, last: int) -> Ints:
        return self._numbers(12 * self.sequences + 8 * first, last + 1 - first, "<i8")

    def _numbers(self, start: int, count: int, dtype: str) -> Ints:
        data = self.file.read_ranges([_HEADER.size + start], [count * np.dtype(dtype).itemsize])
        return data.view(dtype).astype(np.int64)
