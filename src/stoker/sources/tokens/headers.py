"""Where the tokens of a file lie, and of which type they are."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, DataError
from stoker.sources.contents import codec_of
from stoker.sources.tables.arrays import evenly_spaced
from stoker.sources.tables.npy_headers import NPY_MAGIC, find_arrays
from stoker.sources.tokens.megatron import MegatronIndex, index_beside
from stoker.storage import File

#: llm.c's header is 256 int32: a magic number, a version and the number of tokens. The first magic is meant
#: for 16-bit tokens, but other programs write 32-bit ones under it too.
_LLMC_WIDTHS = {struct.pack("<i", 20240520): (2, 4), struct.pack("<i", 20240801): (4,)}
LLMC_START = b"|".join(map(re.escape, _LLMC_WIDTHS))
_LLMC_BYTES = 1024
#: No vocabulary is larger. Two narrow ids that are read as one wide one nearly always are.
_MOST_ID = 1 << 19


@dataclass(frozen=True)
class TokenFile:
    file: File
    #: The byte at which the tokens start.
    start: int
    count: int
    dtype: np.dtype[Any]
    #: The length of a row, in an array of two axes.
    width: int | None = None
    index: MegatronIndex | None = None
    is_guessed: bool = False


def token_file(file: File, dtype: np.dtype[Any] | None, offset: int | None) -> TokenFile:
    """`dtype` and `offset` are the user's, where given."""
    head = file.read(0, 12)
    found = None
    if head.startswith(NPY_MAGIC) or file.name.lower().endswith(".npy"):
        # OLMo and Dolma write raw tokens under this suffix.
        found = _npy(file) if head.startswith(NPY_MAGIC) else None
    elif index_file := index_beside(file):
        index = MegatronIndex.of(index_file, file)
        found = TokenFile(file, 0, file.size // index.dtype.itemsize, index.dtype, index=index)
    if found is None and offset is None and head[:4] in _LLMC_WIDTHS:
        found = _llmc(file, head)
    if found is None:
        if offset is None and (packing := "zip" if head.startswith(b"PK\x03\x04") else codec_of(head)):
            raise DataError(
                f"{file.location}: it starts as a {packing} file does, and tokens are read in place. Unpack "
                "it first. If these bytes really are tokens, pass offset=0."
            )
        return _raw(file, dtype, offset or 0)
    if dtype is not None and dtype != found.dtype:
        raise ConfigError(f"{file.location}: its tokens are {found.dtype}, not {dtype}. Leave out dtype=.")
    if offset not in (None, found.start):
        raise ConfigError(f"{file.location}: its tokens start at byte {found.start}. Leave out offset=.")
    return found


def _npy(file: File) -> TokenFile:
    array = find_arrays(file)["array"]
    if array.dtype.kind not in "iu" or len(array.shape) not in (1, 2) or array.by_columns:
        raise DataError(
            f"{file.location}: it holds {array.dtype} of shape {array.shape}, but tokens are integers along "
            "one or two axes, in C order. Use read_numpy."
        )
    width = array.shape[1] if len(array.shape) == 2 else None
    return TokenFile(file, array.start, math.prod(array.shape), array.dtype, width)


def _llmc(file: File, head: bytes) -> TokenFile:
    count, size = int.from_bytes(head[8:], "little"), file.size - _LLMC_BYTES
    for width in _LLMC_WIDTHS[head[:4]]:
        if count * width == size:
            return TokenFile(file, _LLMC_BYTES, count, np.dtype(f"<u{width}"))
    raise DataError(
        f"{file.location}: its header, which is llm.c's, claims {count:,} tokens, and {max(size, 0):,} bytes "
        f"follow it. Copy it again, or to read what is there pass offset={_LLMC_BYTES} and dtype=."
    )


def _raw(file: File, given: np.dtype[Any] | None, start: int) -> TokenFile:
    size = file.size - start
    dtype = _likely_dtype(file, start) if given is None else given
    if size < 0 or size % dtype.itemsize:
        raise DataError(
            f"{file.location}: it has {file.size:,} bytes, which from byte {start:,} on are no whole number "
            f"of {dtype} tokens. Check dtype= and offset=, or copy it again."
        )
    return TokenFile(file, start, size // dtype.itemsize, dtype, is_guessed=given is None)


def _likely_dtype(file: File, start: int) -> np.dtype[Any]:
    """Returns the widest type in which some pieces of the file are all plausible ids."""
    for dtype in map(np.dtype, ("<u8", "<u4")):
        count, rest = divmod(file.size - start, dtype.itemsize)
        if count > 0 and not rest:
            piece = min(count, 1024)
            starts = start + evenly_spaced(count - piece + 1, 8) * dtype.itemsize
            sample = file.read_ranges(starts, np.full(len(starts), piece * dtype.itemsize))
            if sample.view(dtype).max() < _MOST_ID:
                return dtype
    return np.dtype("<u2")
