"""`read_json` and `read_text`, and objects that must arrive as `json.loads` gives them."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import ConfigError, DataError
from stoker.sources import contents
from tests.doubts import with_doubts, without_doubt
from tests.sources.reading import read_all, rows_of, source_of

ROWS = [{"id": n, "text": f'é "{n}", [x]\\'} for n in range(20)]


@pytest.mark.usefixtures("small_blocks")
@given(
    st.lists(st.text('a"\\,[]{}\né', max_size=9), min_size=1, max_size=9),
    st.sampled_from([None, 2]),
    st.sampled_from([None, "data", "a.b"]),
    st.integers(3, 40),
)
def test_an_array_gives_the_rows_of_json_load(write, texts, indent, field, chunk):
    document = rows = [{"text": text, "inner": [{"t": text}]} for text in texts]
    for key in reversed(field.split(".") if field else []):
        document = {"before": [{"data": [1]}, texts], key: document, "after": texts}
    path = write(json.dumps(document, indent=indent, ensure_ascii=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contents, "FRAME", chunk)
        source = source_of(stoker.read_json, path, field)
    assert read_all(source) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_read_tells_an_array_however_it_was_saved(write, encoding, pack):
    text = json.dumps(ROWS, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert list(without_doubt(stoker.read, write(pack(text.encode(encoding)), "a.json"))) == ROWS


@pytest.mark.parametrize(
    ("content", "field", "error", "mention"),
    [
        (json.dumps({"v": 1, "data": ROWS}, indent=1), None, ConfigError, 'field=.*"data"'),
        (json.dumps({"data": ROWS}), "rows", ConfigError, 'no array under "rows".*"data"'),
        (json.dumps(ROWS), "data", ConfigError, "Leave out field="),
        (json.dumps({"id": {"0": 1}}, indent=1), None, ConfigError, 'orient="records"'),
        (json.dumps(ROWS)[:-1], None, DataError, "cut short"),
        (json.dumps(ROWS) * 2, None, DataError, "more follows"),
        ('[{"a": "x\ny"}]', None, DataError, "line 1: a string is not closed"),
        ("[1, 2]", None, DataError, "JSON object"),
        ("a,b\n", None, DataError, "not a JSON array"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_document_without_rows_is_refused_with_its_cause(write, content, field, error, mention):
    with pytest.raises(error, match=mention):
        stoker.read_json(write(content), field)


def test_a_document_on_one_line_is_not_one_row_in_silence(write):
    path = write(json.dumps({"version": 1, "data": ROWS}), "a.json")
    assert 'field="data"' in with_doubts(stoker.read, path)[1][0]
    assert list(without_doubt(stoker.read, path, field="data")) == ROWS


@pytest.mark.parametrize(
    ("document", "mention"),
    [({"id": {"0": 1, "1": 2}}, 'orient="records"'), ({"reply": {"items": ROWS}}, 'field="reply.items"')],
)
def test_other_documents_on_one_line_name_the_way_to_their_rows(write, document, mention):
    assert mention in with_doubts(stoker.read, write(json.dumps(document), "a.json"))[1][0]
    assert len(without_doubt(stoker.read, write(json.dumps(document), "a.jsonl"))) == 1


@pytest.mark.parametrize("text", ['["a", "b"]', "[[1, 2]]", "// a comment\n[]", ""])
def test_json_without_objects_is_never_taken_for_a_table(write, text):
    with pytest.raises(DataError, match="JSON"):
        stoker.read(write(text, "a.json"))


def test_a_bad_item_fails_alone(write):
    path = write('[{"a": 1}, {"a": tru}, 7, {"a": 4}]')
    rows = rows_of(stoker.read_json, path)
    assert [rows[0], rows[1][0], rows[2][0], rows[3]] == [
        {"a": 1},
        f"{path}, item 1",
        f"{path}, item 2",
        {"a": 4},
    ]


@pytest.mark.parametrize(
    ("usual", "late"),
    [
        ({"days": 3}, {"x": 1}),
        ({"days": 3, "x": 1}, {"days": 3}),
        ({"days": 0.5}, {"days": 3}),
        ([{"type": "text", "text": "hi"}], [{"type": "image", "image": "a.jpg"}]),
        ({"a": {"b": 1, "c": None}}, {"a": {"b": 1}}),
    ],
    ids=str,
)
def test_objects_reach_a_function_as_json_loads_gives_them(write, usual, late):
    values = [usual] * 50 + [late]
    path = write("".join(json.dumps({"v": value}) + "\n" for value in values))
    data = stoker.read_jsonl(path).map(lambda row: {"text": json.dumps(row["v"])})
    with stoker.Loader(data, 100, num_workers=0, output="numpy") as loader:
        assert [batch["text"] for batch in loader] == [list(map(json.dumps, values))]


def test_struct_gives_every_object_all_keys(write):
    rows = rows_of(stoker.read_jsonl, write('{"v": {"a": 1}}\n{"v": {"b": 2}}'), types={"v": "struct"})
    assert rows == [{"v": {"a": 1, "b": None}}, {"v": {"a": None, "b": 2}}]


@pytest.mark.usefixtures("small_blocks")
@given(st.text('ab ,"\t\n\ré', max_size=200), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_lines_are_those_of_a_python_file(write, text, encoding):
    path = write(f"x{text}".encode(encoding))
    with open(path, encoding=encoding) as file:
        expected = [{"text": line.removesuffix("\n")} for line in file]
    source = source_of(stoker.read_text, path)
    assert read_all(source) == expected
    assert all(row in expected for row in read_all(source, step=2))


def test_a_line_that_is_not_utf8_fails_alone(write):
    path = write("éé\n".encode() + b"\xff\nb\n")
    rows = rows_of(stoker.read_text, path)
    assert [rows[0], rows[1][0], rows[2]] == [{"text": "éé"}, f"{path}, line 2", {"text": "b"}]


@pytest.mark.parametrize(
    "lines",
    [
        ["It was a dark night.", "Well, nobody came to see us.", "", "Then the rain stopped."],
        [" ", " = A title = ", " ", " It is a game , made by a firm in Japan ."],
        ["今天天气很好。", "我们去公园吧。"],
    ],
)
def test_read_takes_sentences_for_lines(write, lines):
    assert [row["text"] for row in without_doubt(stoker.read, write("\n".join(lines)))] == lines


def seen_by_a_function(paths):
    def text(row):
        return {"text": json.dumps(row["m"], default=lambda value: value.tolist())}

    with stoker.Loader(stoker.read_jsonl(paths).map(text), 100, num_workers=0, output="numpy") as loader:
        return [text for batch in loader for text in batch["text"]]


@pytest.mark.parametrize("place", ["first", "last", "first file", "last file"])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ({"v": 3}, {"m": None}),
        ({"v": 3}, {"other": 1}),
        ({"a": {"v": 3}}, {"m": {"a": None}}),
        ([{"v": 3}], {"m": [None]}),
        ([{"a": {"v": 3}}], {"m": [{"a": None}]}),
        ({"v": [3]}, {"m": {"v": [0.5]}}),
        ({"v": [0.5]}, {"m": {"v": [3]}}),
        ({"v": [[0.5]]}, {"m": {"v": [[3]]}}),
    ],
    ids=str,
)
def test_one_odd_row_changes_no_object_wherever_it_lies(write, usual, odd, place):
    parts = [[odd], [{"m": usual}] * 50][:: 1 if "first" in place else -1]
    files = parts if "file" in place else [parts[0] + parts[1]]
    paths = [write("\n".join(map(json.dumps, rows)), f"{n}.jsonl") for n, rows in enumerate(files)]
    assert seen_by_a_function(paths) == [json.dumps(row.get("m")) for rows in files for row in rows]


def test_vectors_in_objects_stay_tensors_beside_a_bad_line(write):
    path = write('{"m": {"v": [0, 0.5]}}\n' * 50 + "broken\n")
    (batch,) = stoker.Loader(stoker.read_jsonl(path).take(50), 50, num_workers=0)
    assert batch["m"]["v"].tolist() == [[0, 0.5]] * 50
