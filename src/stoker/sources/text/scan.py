"""The pass over a text file that finds its encoding and its blocks, and the source made from them."""

from __future__ import annotations

import codecs
import contextlib
import re
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import (
    ConfigError,
    DataError,
    StokerError,
    missing_column,
    quoted,
)
from stoker.core.keys import Ints, digest
from stoker.sources.contents import Contents, codec_of
from stoker.sources.indexed import IndexedSource
from stoker.sources.text.lines import Piece, TextRecords, cut
from stoker.sources.wrong_files import refuse_wrong_file
from stoker.storage import File, Index

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")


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


def given_types(
    types: Mapping[str, Any] | None, present: Sequence[str], asker: str
) -> dict[str, pa.DataType]:
    if not isinstance(types, Mapping | None):
        raise ConfigError(f'{asker}: types= takes a dict, as in types={{"zip": "string"}}.')
    python = {int: "int64", float: "float64", str: "string", bool: "bool", "int": "int64"}
    resolved = {}
    for name, given in (types or {}).items():
        if name not in present:
            raise missing_column(name, present, f"{asker}, types=")
        try:
            is_type = isinstance(given, pa.DataType)
            resolved[name] = given if is_type else pa.type_for_alias(python.get(given, given))
        except (ValueError, TypeError, AttributeError):
            raise ConfigError(
                f"{asker}: types= gives column {quoted([name])} the unknown type {quoted([given])}. Use a "
                'pyarrow type or its name, such as "float32", "int64" or "string".'
            ) from None
    return resolved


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


class Scan:
    """One pass over a file in one encoding."""

    def __init__(self, contents: Contents, threads: int) -> None:
        self.contents, self._threads = contents, threads
        #: Bytes beyond ASCII: those in valid UTF-8, the others, and the others that stand in long runs.
        self.valid = self.invalid = self.crowded = 0

    def head(self, size: int) -> tuple[bytes, int]:
        """The first bytes after a byte-order mark, and that mark's length."""
        head = self.contents.head(size)
        self._count(head[: head.rfind(b"\n") + 1])
        mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        return head[mark:], mark

    def blocks(
        self, inspect: Callable[[Piece], tuple[int, bool]], start: int, line: int, *splitting: Any
    ) -> Index:
        """Gives `inspect` each block, on several threads. It returns the rows and whether all are sound."""

        def entry(piece: Piece) -> list[int]:
            records = piece.records
            rows, sound = inspect(piece)
            lines = len(records.line_ends) + (records.data[-1:] not in b"\r\n")
            stop = piece.start + len(records.data)
            return [piece.start, stop, piece.line, rows, sound, lines == rows, zlib.crc32(records.data)]

        entries = []
        running: deque[Future[list[int]]] = deque()
        with (
            contextlib.closing(self.contents.chunks()) as chunks,
            ThreadPoolExecutor(self._threads, "stoker-open") as pool,
        ):
            delimiter, spaced = splitting or (b"", False)
            for piece in cut(chunks, self.contents.file.location, delimiter, spaced, start, line):
                self._count(piece.records.data)
                running.append(pool.submit(entry, piece))
                if len(running) > self._threads:
                    entries.append(running.popleft().result())
            entries += [future.result() for future in running]
        return {"blocks": np.array([entry for entry in entries if entry[3]], "<i8").reshape(-1, 7)}

    def _count(self, data: bytes) -> None:
        if data.isascii():
            return
        high = int(np.count_nonzero(np.frombuffer(data, np.uint8) > 127))
        invalid = 0 if is_utf8(data) else len(data) - len(data.decode(errors="ignore").encode())
        self.valid += high - invalid
        self.invalid += invalid
        if invalid:
            self.crowded += sum(len(run) for run in _NOT_ASCII.findall(data) if len(run) > 3)


def scan_text(file: File, encoding: str | None, threads: int, index: Callable[[Scan], Index]) -> Index:
    """`index` of the file's text. That it is not UTF-8 may show only at its end: then it is scanned again."""
    codec = codec_of(file.read(0, 10))
    head = Contents(file, codec).head(256)
    refuse_wrong_file(file, head)
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{file.location} is {what}, not text. Unpack it or save it as text.")
    known = encoding or _evident_encoding(head, file)
    scan = Scan(Contents(file, codec, "" if known in (None, "utf-8", "utf-8-sig") else str(known)), threads)
    found = index(scan)
    # A few bad bytes among sound UTF-8 are bad rows, not another encoding.
    if not known and scan.invalid > scan.valid:
        if 2 * scan.crowded > scan.invalid:
            raise ConfigError(
                f"{file.location} is neither UTF-8 nor, by its looks, Windows-1252. Pass its encoding, as in "
                'encoding="cp1251", "shift_jis" or "gbk".'
            )
        scan = Scan(Contents(file, codec, "cp1252"), threads)
        found = index(scan)
    return {**found, "codec": codec, "encoding": scan.contents.encoding}


def _evident_encoding(head: bytes, file: File) -> str | None:
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= len(head) / 64:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > len(head) / 8:
        raise DataError(f"{file.location} holds binary data, not text. If it is text, pass encoding=.")
    return None


@dataclass(frozen=True)
class TextFile:
    contents: Contents
    index: Index

    @classmethod
    def of(cls, file: File, index: Index) -> TextFile:
        return cls(Contents(file, index["codec"], index["encoding"]), index)

    @property
    def blocks(self) -> Ints:
        return self.index["blocks"][:, 3]

    @property
    def digest(self) -> str:
        return digest(self.index["blocks"][:, [3, 6]].tolist())

    def is_sound(self, block: int) -> bool:
        """Whether the scan found no bad row in the block."""
        return bool(self.index["blocks"][block, 4])

    def is_dense(self, block: int) -> bool:
        """Whether each line of the block is a row."""
        return bool(self.index["blocks"][block, 5])

    def records(self, block: int) -> TextRecords:
        start, stop = self.index["blocks"][block, :2].tolist()
        dialect = self.index.get("dialect") or {"delimiter": "", "spaced": False}
        return TextRecords(self.contents.read(start, stop), dialect["delimiter"].encode(), dialect["spaced"])


class TextSource(IndexedSource[TextFile]):
    #: Faults come in runs, and each needs its line.
    _last_lines: tuple[int, Ints] | None = None

    def _block_bytes(self, part: TextFile) -> Ints:
        return part.index["blocks"][:, 1] - part.index["blocks"][:, 0]

    def place(self, row: int) -> str:
        block, within = self.block_of(row)
        part, own, first_row = self.part_of(block)
        where, line = part.contents.file.location, int(part.index["blocks"][own, 2])
        if part.is_dense(own):
            return f"{where}, line {line + within}"
        known = self._last_lines
        if known is None or known[0] != block:
            try:
                records = part.records(own)
            except (StokerError, OSError):
                return f"{where}, row {first_row + within}"
            known = self._last_lines = block, np.searchsorted(records.line_ends, records.bounds[records.rows])
        return f"{where}, line {line + known[1][within]}"
