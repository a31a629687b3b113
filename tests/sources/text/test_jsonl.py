import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.core.errors import DataError, StokerError
from stoker.readers.text import read_jsonl
from stoker.sources.text import jsonl, lines
from tests.sources.reading import mutations, read_all, rows_of, source_of

ROWS = [
    {"id": 1, "text": "Zoë", "tags": ["a"], "box": {"x": 1.5}},
    {"id": 2, "text": "", "tags": [], "box": {"x": 2.5}},
]


def dumped(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else (value, value is True)


@pytest.mark.parametrize(
    "content",
    [
        dumped(ROWS).rstrip(),
        dumped(ROWS).replace("\n", "\r\n"),
        dumped(ROWS).replace("\n", "  \n\n \t"),
        *(dumped(ROWS).encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        b"".join(dumped([row]).encode("utf-8-sig") for row in ROWS),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_rows(write, content):
    assert rows_of(read_jsonl, write(content)) == ROWS


@pytest.mark.parametrize("block", [256, 1 << 20])
@pytest.mark.parametrize(
    ("usual", "late", "kind"),
    [
        (1, 1.5, pa.float64()),
        (None, 2**53 + 1, pa.int64()),
        (1, 2**64 - 1, pa.uint64()),
        (1, 2**64, pa.null()),
        (1.5, 2**53 + 1, pa.null()),
        (1, "1", pa.null()),
        ("1", 1, pa.null()),
        (1.5, "1.5", pa.null()),
        (1, True, pa.null()),
        (None, None, pa.null()),
        ("2024-01-02", "2024-01-03T10:00:00", pa.string()),
        ([], [None, 1.5], pa.list_(pa.float64())),
        ([], [3], pa.list_(pa.int64())),
        ({"a": 1}, {"b": "x"}, pa.null()),
        ({"a": 1}, {"a": None}, pa.struct({"a": pa.int64()})),
        ({"a": 1}, {str(n): n for n in range(300)}, pa.null()),
        ("short", "long" * 1000, pa.string()),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_column_has_one_type_that_loses_nothing(write, monkeypatch, block, usual, late, kind):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    rows = [{"x": usual}] * 60 + [{"x": late}]
    source = source_of(read_jsonl, write(dumped(rows)))
    assert source.schema.field("x").type == kind
    assert without_nulls(read_all(source)) == without_nulls(rows)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@pytest.mark.usefixtures("small_blocks")
@settings(max_examples=120)
@given(st.lists(st.dictionaries(st.sampled_from("xyz"), VALUES, min_size=1), min_size=1, max_size=5))
def test_any_rows_read_as_in_pythons_json(write, rows):
    assert without_nulls(rows_of(read_jsonl, write(dumped(rows)))) == without_nulls(rows)


def test_regular_rows_are_parsed_by_arrow(write, monkeypatch):
    load, calls = jsonl._load, []
    monkeypatch.setattr(jsonl, "_load", lambda line: calls.append(line) or load(line))
    assert rows_of(read_jsonl, write(dumped(ROWS * 500))) == ROWS * 500
    assert len(calls) <= 32


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1', "not valid JSON"),
        (b'{"id": 1}{"id": 2}', "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b"null", "not a JSON object"),
        (b'{"text": "\xff"}', "UTF-8"),
        (b'{"text": "\\udc00"}', "surrogate"),
        (b'{"id": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "limit of 64 levels"),
        (b'{"new": ' + b'{"a":' * 100_000 + b"1" + b"}" * 100_001, "limit of 64 levels"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_line_fails_alone_and_names_its_line(write, line, cause):
    good = dumped(ROWS * 20).encode()
    path = write(good + b"\n" + line + b"\n" + good)
    rows = rows_of(read_jsonl, path)
    place, message = rows.pop(40)
    assert (place, rows) == (f"{path}, line 42", ROWS * 40)
    assert cause in message


def test_files_pool_their_keys_and_types(write, tmp_path):
    write('{"a": 1}\n', "1.jsonl")
    write('{"b": "x", "a": 0.5}\n', "2.jsonl")
    write('{\n"about": "this"}', "info.json")
    assert rows_of(read_jsonl, tmp_path) == [{"a": 1.0, "b": None}, {"a": 0.5, "b": "x"}]
    assert rows_of(read_jsonl, tmp_path, columns=["b"]) == [{"b": None}, {"b": "x"}]


def test_types_override_and_a_value_that_does_not_fit_fails_its_row(write):
    rows = [
        {"n": 1, "v": [1, 2.5], "m": 7},
        {"n": "2", "v": [3, 4], "m": "x"},
        {"n": 1.5, "v": [5, 6], "m": 1},
    ]
    types = {"n": "int8", "v": pa.list_(pa.float32(), 2), "m": "string"}
    found = rows_of(read_jsonl, write(dumped(rows)), types=types)
    assert found[:2] == [{"n": 1, "v": [1, 2.5], "m": "7"}, {"n": 2, "v": [3, 4], "m": "x"}]
    assert 'column "n" holds "1.5"' in found[2][1]


@pytest.mark.parametrize(
    ("content", "mention"),
    [
        (json.dumps(ROWS), "not JSON Lines"),
        (json.dumps(ROWS[0], indent=2), "not JSON Lines"),
        ("a,b\n1,2\n", "no line"),
        (dumped({str(n): n} for n in range(5000)), "4,096 different keys"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_not_json_lines_is_refused(write, content, mention):
    with pytest.raises(DataError, match=mention):
        read_jsonl(write(content))


def test_each_line_of_a_damaged_file_reads_as_in_pythons_json_or_fails(write):
    compared = 0
    for data in mutations(dumped(ROWS * 40).encode(), seed=2, count=80):
        try:
            rows = rows_of(read_jsonl, write(data), encoding="utf-8")
        except StokerError:
            continue
        for line, row in zip(filter(bytes.strip, data.splitlines()), rows, strict=True):
            try:
                expected = json.loads(line.decode())
            except ValueError:
                assert isinstance(row, tuple)
            else:
                assert without_nulls(row) == without_nulls(expected)
        compared += 1
    assert compared > 60
