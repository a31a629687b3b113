"""The one pass over a text file that finds its blocks, and the source made from them."""

from __future__ import annotations

import codecs
import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, StokerError, missing_column, quoted
from stoker.core.keys import Ints, digest
from stoker.sources.contents import Contents, as_utf8, codec_of
from stoker.sources.indexed import IndexedSource
from stoker.sources.text.encoding import WINDOWS, eight_bit_encoding, unicode_encoding
from stoker.sources.text.lines import Piece, Syntax, TextRecords, cut
from stoker.sources.wrong_files import refuse_wrong_file
from stoker.storage import File, Index

_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}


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


class Scan:
    """One pass over a file, which gives its text as UTF-8."""

    def __init__(self, file: File, chunks: Iterator[bytes], encoding: str | None, threads: int) -> None:
        self.location, self._threads = file.location, threads
        first = next(chunks, b"")
        refuse_wrong_file(file, first[:256])
        for magic, what in _OTHER_FORMATS.items():
            if first.startswith(magic):
                raise DataError(f"{file.location} is {what}, not text. Unpack it or save it as text.")
        #: None for as long as the text has been ASCII, which the encodings in question all spell alike.
        self.encoding = encoding or unicode_encoding(first)
        self._rest = self._converted(chain([first], chunks))
        self._head = bytearray()
        head, _ = self.head(256)
        if not encoding and 8 * head.count(0) > len(head):
            raise DataError(f"{file.location} holds binary data, not text. If it is text, pass encoding=.")

    @property
    def converted_from(self) -> str:
        return "" if self.encoding in (None, "utf-8", "utf-8-sig") else str(self.encoding)

    def _converted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        line = 1
        for chunk in chunks:
            if not self.encoding and chunk.isascii():
                line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
                yield chunk
                continue
            # With the next chunk, so that a character which the first one cuts in two does not decide alone.
            chunk += next(chunks, b"")
            self.encoding = self.encoding or eight_bit_encoding(chunk, self.location)
            rest = chain([chunk], chunks)
            yield from as_utf8(rest, self.encoding, self.location, line) if self.converted_from else rest

    def head(self, size: int) -> tuple[bytes, int]:
        """The first bytes after a byte-order mark, and that mark's length."""
        while len(self._head) < size and (chunk := next(self._rest, None)) is not None:
            self._head += chunk
        mark = len(codecs.BOM_UTF8) * self._head.startswith(codecs.BOM_UTF8)
        return bytes(self._head[mark:size]), mark

    def chunks(self) -> Iterator[bytes]:
        """The whole text from its start. It can be taken once."""
        return chain([bytes(self._head)], self._rest)

    def chunks_before(self, stop: int) -> Iterator[bytes]:
        """As `chunks`, up to an offset."""
        for chunk in self.chunks():
            if stop > 0:
                yield chunk[:stop]
            stop -= len(chunk)

    def blocks(
        self,
        inspect: Callable[[Piece], tuple[int, bool]],
        syntax: Syntax,
        start: int,
        line: int = 1,
        chunks: Iterable[bytes] | None = None,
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
        with ThreadPoolExecutor(self._threads, "stoker-open") as pool:
            for piece in cut(chunks or self.chunks(), self.location, syntax, start, line):
                running.append(pool.submit(entry, piece))
                if len(running) > self._threads:
                    entries.append(running.popleft().result())
            entries += [future.result() for future in running]
        blocks = np.array([entry for entry in entries if entry[3]], "<i8").reshape(-1, 7)
        return {"blocks": blocks, "syntax": asdict(syntax)}


def scan_text(file: File, encoding: str | None, threads: int, index: Callable[[Scan], Index]) -> Index:
    """Calls `index` with a scan of the file, and adds to its result how the file is decoded."""
    codec = codec_of(file.read(0, 10))
    with contextlib.closing(Contents(file, codec).chunks()) as chunks:
        scan = Scan(file, chunks, encoding, threads)
        return {**index(scan), "codec": codec, "encoding": scan.converted_from}


def encoding_doubts(parts: Sequence[TextFile], given: str | None) -> tuple[Doubt, ...]:
    guessed = [part.location for part in parts if part.index["encoding"] == WINDOWS and not given]
    assumed = "the text is not UTF-8, so it is read as Windows-1252, which is right for Western Europe only."
    remedy = 'Pass encoding="cp1252" if that is right, or its real encoding, such as "cp1250".'
    return tuple(Doubt(location, assumed, remedy) for location in guessed[:1])


@dataclass(frozen=True)
class TextFile:
    contents: Contents
    index: Index

    @classmethod
    def of(cls, file: File, index: Index) -> TextFile:
        return cls(Contents(file, index["codec"], index["encoding"]), index)

    @property
    def location(self) -> str:
        return self.contents.file.location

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
        return TextRecords(self.contents.read(start, stop), Syntax(**self.index["syntax"]))


class TextSource(IndexedSource[TextFile]):
    #: Faults come in runs, and each needs its line.
    _last_lines: tuple[int, Ints] | None = None

    def __init__(
        self,
        name: str,
        parts: Sequence[TextFile],
        schema: pa.Schema,
        sizes: dict[str, float],
        as_stored: Mapping[str, pa.DataType] | None = None,
    ) -> None:
        """`as_stored` has other types for some columns, by which the fingerprint knows them.

        So checkpoints, which count rows, outlive a better reading of a column. Cached values do not.
        """
        stored = pa.schema([(f.name, (as_stored or {}).get(f.name, f.type)) for f in schema])
        super().__init__(name, parts, stored, sizes)
        self.schema = schema
        #: Whatever changes the values and is not in the fingerprint.
        self._value_key: list[Any] = sorted((name, str(schema.field(name).type)) for name in as_stored or ())

    def cache_key(self) -> str:
        key = super().cache_key()
        return digest(key, self._value_key) if self._value_key else key

    def _block_bytes(self, part: TextFile) -> Ints:
        return part.index["blocks"][:, 1] - part.index["blocks"][:, 0]

    def place(self, row: int) -> str:
        block, within = self.block_of(row)
        part, own, first_row = self.part_of(block)
        where, line = part.location, int(part.index["blocks"][own, 2])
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
