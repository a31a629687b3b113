"""Which encoding a text file has, and which of its rows are not valid in it."""

from __future__ import annotations

import codecs
import json
import re

import numpy as np

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints
from stoker.sources.text.lines import TextRecords

#: What text that is not Unicode is read as, with a doubt.
WINDOWS = "cp1252"

_ASCII = bytes(range(128))


def check_encoding(encoding: str | None, asker: str) -> str | None:
    if encoding is None:
        return None
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ConfigError(
            f'{asker}: encoding={quoted([encoding])} is unknown. Use a name such as "utf-8" or "cp1252".'
        ) from None


def unicode_encoding(head: bytes) -> str | None:
    """The Unicode encoding that a file's first bytes show, or None if they could be ASCII."""
    # The function knows nothing of JSON: it looks at byte-order marks and at the places of zero bytes.
    encoding = json.detect_encoding(head)
    return None if encoding == "utf-8" else encoding


def eight_bit_encoding(chunk: bytes, location: str) -> str:
    """The encoding of a text, from its first chunk that is not ASCII.

    The few bad bytes of damaged UTF-8 make bad rows, and do not change how the others are read. Libraries
    that guess a code page misread too many short Western tables, so the only other answer is Windows-1252.
    """
    beyond_ascii = len(chunk.translate(None, _ASCII))
    # An incremental decoder leaves out a character that the chunk's end cuts in two.
    invalid = codecs.getincrementaldecoder("utf-8")("replace").decode(chunk).count("\ufffd")
    if 2 * invalid <= beyond_ascii:
        return "utf-8"
    if 2 * sum(map(len, re.findall(rb"[\x80-\xff]{4,}", chunk))) > beyond_ascii:
        raise ConfigError(
            f"{location} is not UTF-8, and has whole words outside ASCII, so it is not Windows-1252 either. "
            'Pass its encoding, as in encoding="cp1251", "shift_jis" or "gbk".'
        )
    return WINDOWS


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def undecodable(records: TextRecords, rows: Ints) -> dict[int, Exception]:
    """The faults of those among `rows` that are not UTF-8, by their index in `rows`."""
    if is_utf8(records.data):
        return {}
    suspects = np.logical_or.reduceat(records.codes > 127, records.bounds[:-1])[rows]
    error = DataError("the line is not valid UTF-8. Mend it, or pass the file's real encoding as encoding=.")
    return {at: error for at in np.flatnonzero(suspects).tolist() if not is_utf8(records[rows[at]])}
