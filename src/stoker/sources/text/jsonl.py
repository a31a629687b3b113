"""JSON Lines files as a source.

Arrow parses a block against the types seen so far. Python's `json` reads the blocks that do not fit them,
to learn the new types or to find the bad lines.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from stoker.core.doubts import Doubt
from stoker.core.errors import DataError, printable, quoted
from stoker.core.keys import Ints
from stoker.protocols.source import Stored
from stoker.sources.casting import convert_or_fault
from stoker.sources.chosen import chosen_columns
from stoker.sources.suffixes import with_extension
from stoker.sources.text.encoding import is_utf8, undecodable
from stoker.sources.text.lines import Piece, Syntax, TextRecords
from stoker.sources.text.scan import Scan, TextFile, TextSource, encoding_doubts, given_types, scan_text
from stoker.sources.text.shapes import Shape
from stoker.storage import File, Index, cached_index

INDEX_VERSION = 3
DEEPEST = 64
MOST_COLUMNS = 4096
#: In `types=`, asks for structs that hold every key of any row, where objects would be delivered as they are.
AS_ARROW = "struct"

_MOST_CELLS = 4 << 20
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_is_document = with_extension("json")


def _depth(line: str) -> int:
    codes = np.frombuffer(_STRING.sub("", line).encode(), np.uint8) | 0x20
    return int(np.cumsum((codes == ord("{")).astype(np.int8) - (codes == ord("}"))).max(initial=0))


def _load(line: str) -> dict[str, Any]:
    if line.count("[") + line.count("{") > DEEPEST and _depth(line) > DEEPEST:
        raise DataError(f"the row is nested deeper than the limit of {DEEPEST} levels.")
    try:
        # Files that were joined end to end keep their byte-order marks.
        row = json.loads(line.lstrip("\ufeff"))
        if _SURROGATE.search(line):
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise DataError("the row holds half of a surrogate pair, which is not text. Mend it.") from error
    except ValueError as error:
        cause = (
            f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise DataError(f"the row is not valid JSON ({printable(cause)}). Mend or remove it.") from error
    if not isinstance(row, dict):
        raise DataError('the row is not a JSON object. Write each row as {"name": value, ...}.')
    return row


def load_all(records: TextRecords, rows: Ints) -> tuple[list[dict[str, Any]], dict[int, Exception]]:
    faults = undecodable(records, rows)
    loaded = []
    for at, (start, stop) in enumerate(
        np.stack([records.bounds[rows], records.bounds[rows + 1]], 1).tolist()
    ):
        try:
            loaded.append({} if at in faults else _load(records.data[start:stop].decode()))
        except DataError as error:
            faults[at] = error.with_traceback(None)
            loaded.append({})
    return loaded, faults


def _parse(text: bytes, fields: Any, others: str) -> pa.StructArray | None:
    """None where Arrow does not take the text as these fields."""
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 16),
            pyarrow.json.ParseOptions(pa.schema(fields), unexpected_field_behavior=others),
        )
        # Half a surrogate pair gets past the parser, as bytes that are not UTF-8.
        table.validate(full=b"\\u" in text)
    except pa.ArrowException:
        return None
    return table.to_struct_array().combine_chunks()


def _one_object_a_line(records: TextRecords) -> bool:
    """Arrow also takes objects that span lines. None can, if each line starts with { and ends with }."""
    lines = pc.ascii_trim_whitespace(records.array().view(pa.large_string()))
    return pc.sum(pc.and_(pc.starts_with(lines, "{"), pc.ends_with(lines, "}"))).as_py() == len(records.rows)


def parse_if_sound(records: TextRecords, types: Mapping[str, pa.DataType]) -> dict[str, Any] | None:
    """Returns some columns of a text that no scan has seen, or None if any row may be bad."""
    parsed = _parse(records.data, types, "ignore") if _one_object_a_line(records) else None
    if parsed is None or len(parsed) != len(records.rows) or not is_utf8(records.data):
        return None
    return dict(zip(types, parsed.flatten(), strict=True))


def _hides_changes(shape: Shape, parsed: pa.StructArray) -> bool:
    """Arrow gives a missing key as a null and 3 as 3.0, so where it gives those, Python has to look."""
    columns = zip(shape.fields.values(), parsed.flatten(), strict=True)
    return any(not member.changes_objects() and member.may_hide_changes(values) for member, values in columns)


def _add_rows(shape: Shape, records: TextRecords, rows: Ints) -> bool:
    """Adds the good rows to the shape, and returns whether all were good."""
    loaded, faults = load_all(records, rows)
    shape.add_values([row for at, row in enumerate(loaded) if at not in faults], MOST_COLUMNS)
    return not faults


def inspect_block(shape: Shape, piece: Piece) -> tuple[int, bool]:
    """Adds a block to the shape of the blocks before it."""
    records, rows = piece.records, piece.records.rows
    if not len(rows):
        return 0, True
    _add_rows(shape, records, rows[:32])
    to = shape.type()
    # Arrow keeps room for every key in every row, which in a file of rare keys is far more than its text.
    fits = isinstance(to, pa.StructType) and shape.places() * len(rows) < _MOST_CELLS
    if fits and _one_object_a_line(records) and is_utf8(records.data):
        parsed = _parse(records.data, list(to or ()), "error")
        agrees = parsed is not None and len(parsed) == len(rows) and not _hides_changes(shape, parsed)
        if agrees and shape.add_array(parsed):
            return len(rows), True
    sound = True
    for start in range(0, len(rows), 4096):
        sound &= _add_rows(shape, records, rows[start : start + 4096])
    return len(rows), sound


def _index(scan: Scan) -> Index:
    head, mark = scan.head(4096)
    arrays_as_lines = re.match(rb"\s*\[.*\]\s*\n\s*\[", head)
    if re.match(rb"\s*(\[\s*\{|\{\s*[\r\n])", head) and not arrays_as_lines:
        raise DataError(
            f"{scan.location} is a JSON document, not JSON Lines, which has one whole object on each line. "
            "Use read_json, with field= if the rows are an array inside an object."
        )
    shape = Shape()
    return {**scan.blocks(partial(inspect_block, shape), Syntax(), mark), "shape": shape.to_json()}


def index_lines(file: File, encoding: str | None) -> TextFile:
    # One thread a file, since each block is parsed against the types of those before it.
    build = partial(scan_text, file, encoding, 1, _index)
    return TextFile.of(file, cached_index("jsonl", INDEX_VERSION, file, build, encoding))


def _arrays_of_objects(shape: Shape) -> Iterator[str]:
    """The keys under which an object holds them, spelled as `field=` takes them."""
    for name, member in shape.fields.items():
        if member.item and member.item.fields:
            yield name
        yield from (f"{name}.{inner}" for inner in _arrays_of_objects(member))


def _document_doubts(parts: Sequence[TextFile], shape: Shape) -> Iterator[Doubt]:
    """A `.json` file of one line is more often a document that holds the rows than a dataset of one row."""
    if not all(part.blocks.sum() == 1 and _is_document(part.location) for part in parts):
        return
    if arrays := sorted(_arrays_of_objects(shape), key=lambda path: path.count(".")):
        remedy = (
            f"If those are the rows, use read_json with field={quoted(arrays[:1])}; if not, pass columns=."
        )
        yield Doubt(parts[0].location, f"it is read as one row, with an array in {quoted(arrays)}.", remedy)
    elif len(parts) == 1 and any(one.kinds & {"list", "struct", "object"} for one in shape.fields.values()):
        remedy = (
            'If it is a table, write it as an array of objects, as pandas does with orient="records"; '
            "if not, pass columns=."
        )
        yield Doubt(parts[0].location, "the whole document is read as one row.", remedy)


def _convert(values: pa.Array | list[Any], to: pa.DataType) -> pa.Array:
    if not isinstance(values, list):
        # Narrowing a float is what was asked for, so it may round.
        return values.cast(to, safe=not pa.types.is_floating(to))
    if to in (pa.string(), pa.large_string()) or pa.types.is_primitive(to):
        texts = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
        return pa.array(texts, pa.string()).cast(to)
    return pa.array(values, to)


class JsonlSource(TextSource):
    #: Whether the rows are the files' lines, and not the items of an array.
    _lines = True

    def __init__(
        self,
        name: str,
        parts: Sequence[TextFile],
        columns: Sequence[str] | None,
        types: Mapping[str, Any] | None,
        encoding: str | None,
    ) -> None:
        shape = Shape()
        for part in parts:
            shape.add_shape(Shape.from_json(part.index["shape"]), MOST_COLUMNS)
        if "object" in shape.kinds:
            raise DataError(
                f"{name}: the rows have more than the limit of {MOST_COLUMNS:,} different keys. Move keys "
                "that are data into one nested object."
            )
        if not shape.fields:
            raise DataError(
                f'{name}: no line or item of {parts[0].location} is a JSON object such as {{"name": value}}.'
            )
        names = chosen_columns(columns, shape.fields, name)
        as_arrow = [n for n, to in types.items() if str(to) == AS_ARROW] if isinstance(types, Mapping) else []
        if as_arrow:
            chosen_columns(as_arrow, shape.fields, f"{name}, types=")
            types = {column: to for column, to in (types or {}).items() if column not in as_arrow}
        self.given_types = given_types(types, list(shape.fields), name)
        arrow = {n: shape.fields[n].type() if shape.fields[n].kinds else None for n in names}
        inexact = {
            n: to
            for n, to in arrow.items()
            if to is not None
            and n not in as_arrow
            and n not in self.given_types
            and shape.fields[n].changes_objects()
        }
        #: As stored, before `types=` applies. None stands for Python objects.
        self.stored_types = {n: None if n in inexact else to for n, to in arrow.items()}
        may_be_document = self._lines and not columns
        self.doubts = (
            *encoding_doubts(parts, encoding),
            *(_document_doubts(parts, shape) if may_be_document else ()),
        )
        final = {column: self.given_types.get(column, stored) for column, stored in self.stored_types.items()}
        schema = pa.schema([(column, pa.null() if to is None else to) for column, to in final.items()])

        rows = sum(int(part.blocks.sum()) for part in parts)
        text = sum(int(np.diff(part.index["blocks"][:, :2]).sum()) for part in parts)
        fixed = {
            n for n, member in shape.fields.items() if not member.kinds & {"text", "list", "struct", "object"}
        }
        share = text / max(len(shape.fields) - len(fixed), 1)
        # A short number takes twice the room in a list that it takes as text, and more as a Python object.
        factors = {n: 4 if to is None else 1 if to == pa.string() else 2 for n, to in arrow.items()}
        sizes = {n: 8 * rows if n in fixed else share * factors[n] for n in names}
        super().__init__(name, parts, schema, sizes, inexact)
        self._sizes.update({column: 2 * self._sizes[column] for column in inexact})

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        part, own, _ = self.part_of(block)
        records = part.records(own)
        stored = {name: self.stored_types[name] for name in columns}
        values: dict[str, Any] = {}
        faults: dict[int, Exception] = {}
        if part.is_sound(own) and all(to is not None for to in stored.values()):
            text = records.data if len(rows) == part.blocks[own] else records.joined(records.rows[rows])
            parsed = _parse(text, stored, "ignore")
            if parsed is not None and len(parsed) == len(rows):
                values = dict(zip(columns, parsed.flatten(), strict=True))
        if not values:
            loaded, faults = load_all(records, records.rows[rows])
            for name, to in stored.items():
                column = [row.get(name) for row in loaded]
                values[name] = column if to is None else pa.array(column, to)
        return self.with_given_types(values, faults)

    def with_given_types(self, values: dict[str, Any], faults: dict[int, Exception]) -> Stored:
        for name in values:
            if (to := self.given_types.get(name)) is not None:
                convert = partial(_convert, to=to)
                values[name] = convert_or_fault(name, values[name], to, convert, faults, "Change types=.")
        return Stored(values, faults)
