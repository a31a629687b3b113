"""A JSON array of objects, read as JSON Lines.

The commas between the array's items become line ends, and the line ends within them become spaces. That keeps
every offset, so a block of the file can be converted by itself, and the document is never held whole.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from stoker.core.errors import ConfigError, DataError, quoted
from stoker.core.keys import Ints
from stoker.sources.text.jsonl import JsonlSource, inspect_block
from stoker.sources.text.lines import Syntax, TextRecords, byte_set
from stoker.sources.text.scan import Scan, TextFile, scan_text
from stoker.sources.text.shapes import Shape
from stoker.storage import File, Index, cached_index

INDEX_VERSION = 2

_MEANINGFUL = byte_set(b'"[]{},\r\n')
_STEPS = byte_set(b"[{").astype(np.int64) - byte_set(b"]}")
#: A key is looked for in this many bytes before the bracket that opens its value.
_LONGEST_KEY = 1024
_KEY = re.compile(rb'[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*\Z')
_MOST_SHOWN = 12


class _Structure:
    """Follows the nesting of a JSON text over consecutive chunks."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.depth, self.in_string = 0, False
        self._escaping, self._line = False, 1

    def marks(self, chunk: bytes) -> tuple[Ints, Ints]:
        """The brackets, commas and line ends outside strings, and the depth after each."""
        lead = b"\\" * self._escaping
        text = TextRecords(lead + chunk + b" ", Syntax(escape="\\"))
        codes = text.unescaped[len(lead) : -1]
        self._escaping = bool(text.unescaped[-1] != ord(" "))
        places = np.flatnonzero(_MEANINGFUL[codes])
        found = codes[places]
        quotes, line_ends = found == ord('"'), found == ord("\n")
        inside = np.logical_xor.accumulate(quotes) ^ self.in_string
        if (broken := inside & line_ends).any():
            line = self._line + np.count_nonzero(line_ends[: broken.argmax()])
            raise DataError(
                f"{self._location}, line {line}: a string is not closed, so the file is not valid JSON. "
                'Escape the quotes and line ends inside strings, as \\" and \\n.'
            )
        self._line += int(np.count_nonzero(line_ends))
        outside = ~inside & ~quotes
        depths = self.depth + np.cumsum(_STEPS[found[outside]])
        self.in_string = bool(inside[-1]) if len(inside) else self.in_string
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return places[outside], depths


def _as_lines(chunk: bytes, places: Ints, between_items: np.ndarray) -> bytes:
    codes = np.frombuffer(chunk, np.uint8).copy()
    found = codes[places]
    codes[places[found <= ord(" ")]] = ord(" ")
    codes[places[between_items & (found == ord(","))]] = ord("\n")
    return codes.tobytes()


class _Document:
    """Walks a document once: to the array of rows, through it, and on to see that it is whole."""

    def __init__(self, chunks: Iterable[bytes], location: str, field: str | None) -> None:
        self._location, self._field = location, field
        self._structure = _Structure(location)
        self._chunks = self._checked(chunks)

    def _checked(self, chunks: Iterable[bytes]) -> Iterator[tuple[bytes, Ints, Ints]]:
        ended = False
        for chunk in chunks:
            places, depths = self._structure.marks(chunk)
            closing = places[(depths <= 0) & (_STEPS[np.frombuffer(chunk, np.uint8)[places]] < 0)]
            rest = chunk if ended else chunk[closing[0] + 1 :] if len(closing) else b""
            if rest.strip(b" \t\r\n\x1a"):
                raise DataError(
                    f"{self._location}: more follows the end of the JSON document. If each line is an "
                    "object, use read_jsonl. If the objects span lines, `jq -c .` puts each on one."
                )
            ended |= len(closing) > 0
            yield chunk, places, depths
        if not ended:
            raise DataError(
                f"{self._location}: the JSON document never ends, so it is cut short. Copy it again."
            )

    def rows(self) -> tuple[int, Iterator[bytes]]:
        """The offset at which the array's items start, and those items as lines."""
        offset, before = 0, b""
        keys: list[str | None] = []
        arrays: list[str] = []
        # Without a field, arrays are looked for one level down, to name them in the refusal.
        deepest = 2 + (self._field or "").count(".")
        for chunk, places, depths in self._chunks:
            opening = (_STEPS[np.frombuffer(chunk, np.uint8)[places]] > 0) & (depths <= deepest + 1)
            text = before + chunk
            for at in np.flatnonzero(opening).tolist():
                place, depth = int(places[at]), int(depths[at])
                if depth > 1 and (len(keys) < depth - 2 or None in keys[: depth - 2]):
                    continue
                keys[max(depth - 2, 0) :] = [_key_before(text, len(before) + place)] if depth > 1 else []
                if chunk[place] != ord("[") or None in keys:
                    continue
                path = ".".join(map(str, keys)) if keys else None
                if path == self._field:
                    first = (chunk[place + 1 :], places[at + 1 :] - place - 1, depths[at + 1 :])
                    return offset + place + 1, self._items(chain([first], self._chunks), depth)
                if path is None:
                    raise ConfigError(f"{self._location} is an array itself. Leave out field=.")
                arrays += [path] * (len(arrays) < _MOST_SHOWN)
            offset, before = offset + len(chunk), text[-_LONGEST_KEY:]
        cause = f"has no array under {quoted([self._field])}" if self._field else "is an object, not an array"
        remedy = 'Write the rows as an array of objects, as pandas does with orient="records".'
        if arrays:
            remedy = f"Pass field= with the key of the rows: it has arrays under {quoted(arrays)}."
        raise ConfigError(f"{self._location}: the JSON document {cause}. {remedy}")

    def _items(self, chunks: Iterator[tuple[bytes, Ints, Ints]], depth: int) -> Iterator[bytes]:
        for chunk, places, depths in chunks:
            lines = _as_lines(chunk, places, depths == depth)
            if (outside := depths < depth).any():
                yield lines[: places[outside.argmax()]]
                break
            yield lines
        for _ in chunks:
            pass


def _key_before(text: bytes, place: int) -> str | None:
    match = _KEY.search(text, max(place - _LONGEST_KEY, 0), place)
    try:
        return json.loads(match[1]) if match else None
    except ValueError:
        return None


def _index(field: str | None, scan: Scan) -> Index:
    head, _ = scan.head(4096)
    if head.lstrip()[:1] not in b"[{" or not head:
        raise DataError(f"{scan.location} is not a JSON array or object. Check the path and the format.")
    start, lines = _Document(scan.chunks(), scan.location, field).rows()
    shape = Shape()
    index = scan.blocks(partial(inspect_block, shape), Syntax(), 0, chunks=lines)
    index["blocks"][:, :2] += start
    return {**index, "shape": shape.to_json()}


class ArrayFile(TextFile):
    def records(self, block: int) -> TextRecords:
        data = super().records(block).data
        places, depths = _Structure(self.location).marks(data)
        return TextRecords(_as_lines(data, places, depths == 0))


def index_array(file: File, encoding: str | None, field: str | None) -> TextFile:
    build = partial(scan_text, file, encoding, 1, partial(_index, field))
    return ArrayFile.of(file, cached_index("json", INDEX_VERSION, file, build, encoding, field))


class JsonArraySource(JsonlSource):
    _lines = False

    def place(self, row: int) -> str:
        block, within = self.block_of(row)
        part, _, first_row = self.part_of(block)
        return f"{part.location}, item {first_row + within}"
