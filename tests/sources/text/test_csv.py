import csv
import datetime
import io
import pickle

import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.core.errors import ConfigError, DataError, StokerError
from stoker.readers.text import read_csv
from stoker.sources.text import lines
from tests.sources.reading import mutations, read_all, rows_of, source_of

CLEAN = "name,age,height\nZoë,31,1.5\nJosé,4,0.75\nAl,57,1.82\n"
PEOPLE = [
    {"name": "Zoë", "age": 31, "height": 1.5},
    {"name": "José", "age": 4, "height": 0.75},
    {"name": "Al", "age": 57, "height": 1.82},
]
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN + "\x1a",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        SEMICOLONS,
        SEMICOLONS.replace(".", ","),
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", ").replace("31", '"31"'),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace("height,", "height"),
        "People\n" + CLEAN,
        "People, as of March\n\n" + CLEAN,
        "People,,\nas of March,,\n,,\n" + CLEAN,
        "People, as of March;;\n" + SEMICOLONS.replace(".", ","),
        "\n\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n,,\n  \n"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_rows(write, content):
    assert rows_of(read_csv, write(content)) == PEOPLE


@pytest.mark.parametrize(
    ("content", "mention", "options", "first"),
    [
        ("a;b\nx;1,234\ny;5\n", 'line 2.*"1,234".*decimal=', {"decimal": ","}, {"a": "x", "b": 1.234}),
        ("a;b\nx;1.234\ny;5\n", "decimal=", {"decimal": ","}, {"a": "x", "b": 1234}),
        ('a,b\nx,"1,234"\ny,5\n', "decimal=", {"decimal": "."}, {"a": "x", "b": 1234}),
        ('a,b\nx,"1,5"\ny,5\n', "types=", {"types": {"b": "string"}}, {"a": "x", "b": "1,5"}),
        ("a;b\nx;1,234\n", "decimal=", {"columns": ["a"]}, {"a": "x"}),
        ("a,b;c\nd,e;f\n", "delimiter=", {"delimiter": ";"}, {"a,b": "d,e", "c": "f"}),
        ("5.1,x\n4.9,y\n", "names=", {"names": ["n", "s"]}, {"n": 5.1, "s": "x"}),
        ("id,7\nx,1\n", "skip_rows=0", {"skip_rows": 0}, {"id": "x", "7": 1}),
        (
            "a,b\nr1,1,2\nr2,3,4\n",
            "names=",
            {"names": list("rab"), "skip_rows": 1},
            {"r": "r1", "a": 1, "b": 2},
        ),
        ("Size,Other\nw,h\n1,2\n3,4\n5,6\n", "two rows.*skip_rows=1", {"skip_rows": 1}, {"w": 1, "h": 2}),
        ("text\nno, not\nyes, it\n", "delimiter=", {"delimiter": "\t"}, {"text": "no, not"}),
        (
            "имя,n\nЮлия,1\n".encode("cp1251"),
            "encoding=",
            {"encoding": "cp1251"},
            {"имя": "Юлия", "n": 1},
        ),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_option_that_settles_it(
    write, content, mention, options, first
):
    with pytest.raises(ConfigError, match=mention):
        read_csv(write(content))
    assert rows_of(read_csv, write(content), **options)[0] == first


@pytest.mark.filterwarnings("ignore:.*among numbers")
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("usual", "late", "kind", "values"),
    [
        ("1", "1.5", "double", (1.0, 1.5)),
        ("2", "n/a", "int64", (2, None)),
        ("2", "none", "string", ("2", "none")),
        ("12", "007", "string", ("12", "007")),
        ("1.5", "-007", "string", ("1.5", "-007")),
        ("12", "0x1F", "string", ("12", "0x1F")),
        ("1.5", "\N{MINUS SIGN}2.5", "double", (1.5, -2.5)),
        ("12", "\uff13\uff14", "int64", (12, 34)),
        ("1.5", "#DIV/0!", "double", (1.5, None)),
        ("12", " +3 ", "int64", (12, 3)),
        ("1.5", "-inf", "double", (1.5, float("-inf"))),
        ("1.5", "1e300", "double", (1.5, 1e300)),
        ("", str(2**53 + 1), "int64", (None, 2**53 + 1)),
        ("2", str(2**64 - 1), "uint64", (2, 2**64 - 1)),
        ("-2", str(2**64 - 1), "string", ("-2", str(2**64 - 1))),
        ("2", str(2**64), "string", ("2", str(2**64))),
        ("1.5", str(2**53 + 1), "string", ("1.5", str(2**53 + 1))),
        ("1.5", '"1,234.5"', "double", (1.5, 1234.5)),
        ('"1,234"', '"1,234,567"', "int64", (1234, 1234567)),
        ("192.168.100.200", "192.168.100.201", "string", ("192.168.100.200", "192.168.100.201")),
        ("0", "True", "bool", (False, True)),
        ("2", "true", "string", ("2", "true")),
        ("2024-02-28", "2024-02-30", "string", ("2024-02-28", "2024-02-30")),
        ("10:30", "23:59:59", "time32[s]", (datetime.time(10, 30), datetime.time(23, 59, 59))),
        (
            "2024-02-28",
            "2024-02-29 10:30:00",
            "timestamp[s]",
            (datetime.datetime(2024, 2, 28), datetime.datetime(2024, 2, 29, 10, 30)),
        ),
        ("", "NA", "null", (None, None)),
    ],
)
def test_a_column_has_one_type_that_loses_nothing(write, usual, late, kind, values):
    source = source_of(read_csv, write("key,x\n" + f"k,{usual}\n" * 40 + f"k,{late}\n"))
    assert len(source.blocks) > 1
    assert str(source.schema.field("x").type) == kind
    assert [row["x"] for row in read_all(source)] == [values[0]] * 40 + [values[1]]


@pytest.mark.parametrize(
    ("last", "mention"),
    [("k,(18.25)", 'line 6: column "x" holds "\\(18.25\\)"'), ("Total,6", "line 6.*total")],
)
def test_a_row_that_spoils_a_column_is_kept_with_a_warning(write, last, mention):
    with pytest.warns(RuntimeWarning, match=mention):
        assert len(rows_of(read_csv, write("key,x\n" + "k,1.5\n" * 4 + last))) == 5


def test_other_columns_settle_the_decimal_mark(write):
    rows = rows_of(read_csv, write("a;b;c;d\n1,5;1,234;1.234;1.234,5\n"))
    assert rows == [{"a": 1.5, "b": 1.234, "c": 1234, "d": 1234.5}]


def test_files_share_types_whatever_their_dialects_and_column_order(write, tmp_path):
    write("a,b\n1,7\n", "1.csv")
    write("", "2.csv")
    write("b;a\n007;1.5\n".encode("utf-16"), "3.csv")
    write("Not a table.", "notes.txt")
    assert rows_of(read_csv, tmp_path) == [{"a": 1.0, "b": "7"}, {"a": 1.5, "b": "007"}]
    write("a,c\n1,2\n", "4.csv")
    with pytest.raises(DataError, match=r'1\.csv and .*4\.csv.*"b", "c"'):
        read_csv(tmp_path)
    assert rows_of(read_csv, tmp_path, columns=["a"]) == [{"a": 1.0}, {"a": 1.5}, {"a": 1.0}]


def test_blank_and_repeated_names_lose_no_column(write):
    rows = rows_of(read_csv, write(",a,a,a_2\n0,1,2,3\n"))
    assert rows == [{"column_1": 0, "a": 1, "a_3": 2, "a_2": 3}]


@settings(max_examples=300)
@given(st.text('ab,,""\n\r \\', max_size=60), st.integers(1, 20), st.sampled_from(['"', ""]))
def test_records_end_where_pythons_csv_ends_them(text, block, quote):
    syntax = lines.Syntax(",", quote=quote)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", block)
        pieces = list(lines.cut([bytes([byte]) for byte in text.encode()], "x", syntax, 0, 1))
    found = []
    for piece in pieces:
        fresh = lines.TextRecords(piece.records.data, syntax)
        assert fresh.bounds.tolist() == piece.records.bounds.tolist()
        found += [(piece.line_of(at), width) for at, width in enumerate(piece.records.widths)]
    quoting = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    reader, expected, line = csv.reader(io.StringIO(text, newline=""), quoting=quoting), [], 1
    for row in reader:
        expected.append((line, max(len(row), 1)))
        line = reader.line_num + 1
    assert found == expected


@pytest.mark.usefixtures("small_blocks")
@given(st.lists(st.text('x,"\n\r é', max_size=90), min_size=1, max_size=20), st.sampled_from(["\n", "\r\n"]))
def test_quoted_line_ends_and_stray_quotes_read_as_in_pythons_csv(write, cells, end):
    quoted = (cell.replace('"', '""') for cell in cells)
    text = f"a,b,c{end}" + "".join(f'5" nail,"x{cell}","so" it is"{end}' for cell in quoted)
    expected = list(csv.DictReader(io.StringIO(text, newline="")))
    source = source_of(read_csv, write(text))
    assert read_all(source) == expected
    assert all(row in expected for row in read_all(source, step=2))


@pytest.mark.parametrize("block", [16, 1 << 20])
def test_a_bad_row_fails_alone_and_names_its_line(write, monkeypatch, block):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block)
    text = 'Title\n\nn,s\n1,"é\né"\n\n2,b,extra\n3,é\n4\nn,s\n'.encode() + b'x\xff,e\n6,f\n7,"g'
    path = write(text)
    rows = rows_of(read_csv, path)
    assert [row for row in rows if isinstance(row, dict)] == [
        {"n": 1, "s": "é\né"},
        {"n": 3, "s": "é"},
        {"n": 6, "s": "f"},
    ]
    causes = {7: "3 field", 9: "1 field", 10: "repeats the header", 11: "UTF-8", 13: "inside a quoted field"}
    bad = [row for row in rows if isinstance(row, tuple)]
    for (place, message), (line, cause) in zip(bad, causes.items(), strict=True):
        assert place == f"{path}, line {line}"
        assert cause in message


def test_types_override_and_a_cell_that_does_not_fit_fails_its_row(write):
    path = write("a,b,c\n007,1.5,3\n2.0,2,4\n300,3,5\nx,4,6\n")
    rows = rows_of(read_csv, path, types={"a": pa.uint8(), "b": "float32", "c": str})
    assert rows[:2] == [{"a": 7, "b": 1.5, "c": "3"}, {"a": 2, "b": 2.0, "c": "4"}]
    assert [row[0] for row in rows[2:]] == [f"{path}, line 4", f"{path}, line 5"]
    assert 'column "a" holds "300", which is not uint8' in rows[2][1]


@pytest.mark.usefixtures("small_blocks")
def test_windows_1252_is_noticed_on_the_last_line(write):
    rows = rows_of(read_csv, write(("n,s\n" + "1,plain\n" * 100 + "2,5 €\n").encode("cp1252")))
    assert rows == [{"n": 1, "s": "plain"}] * 100 + [{"n": 2, "s": "5 €"}]


@pytest.mark.parametrize(
    ("content", "options", "error", "mention"),
    [
        ("", {}, DataError, "no header and no row"),
        ('a,b\n1,2\n3,"x\n4,y\n5,z\n', {}, DataError, "line 3.*never closed"),
        ("a,b\n1,2\n3," + "x" * 5000 + "\n", {}, DataError, "line 3.*longer than the limit"),
        (b"PK\x03\x04rest", {}, DataError, "Excel"),
        (bytes(300), {}, DataError, "binary"),
        (CLEAN, {"columns": ["agee"]}, ConfigError, 'Did you mean "age"'),
        (CLEAN, {"types": {"age": "number"}}, ConfigError, "unknown type"),
        (CLEAN, {"types": {"weight": "int8"}}, ConfigError, "no column"),
        (CLEAN, {"delimiter": '"'}, ConfigError, "cannot hold"),
        (CLEAN, {"delimiter": r"\s+"}, ConfigError, '"whitespace"'),
        (CLEAN, {"quote": "''"}, ConfigError, "one ASCII sign"),
        (CLEAN, {"date_format": "dd/mm/yyyy"}, ConfigError, "not a format"),
        (CLEAN, {"date_format": "%d/%m/%Y"}, ConfigError, "no column"),
        (CLEAN, {"null_values": {"age": "?"}}, ConfigError, "a list of cells"),
        (CLEAN, {"encoding": "latin-99"}, ConfigError, "unknown"),
        (CLEAN, {"encoding": "ascii"}, DataError, "not all ascii"),
        (CLEAN, {"names": ["a"], "delimiter": ","}, ConfigError, "3 fields"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_refused_with_its_cause(write, monkeypatch, content, options, error, mention):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 64)
    monkeypatch.setattr(lines, "LONGEST_RECORD", 4096)
    with pytest.raises(error, match=mention):
        read_csv(write(content), **options)


def test_a_copy_has_the_same_fingerprint_and_a_change_is_noticed(write):
    path = write(CLEAN, "a.csv")
    source = pickle.loads(pickle.dumps(source_of(read_csv, path)))
    copy = source_of(read_csv, write(CLEAN, "b.csv"))
    assert copy.fingerprint == source.fingerprint
    assert copy.cache_key() != source.cache_key()
    write(CLEAN.replace("31", "312"), "a.csv")
    with pytest.raises(DataError, match="changed"):
        read_all(source)
    changed = source_of(read_csv, path)
    assert changed.fingerprint != source.fingerprint
    assert read_all(changed)[0]["age"] == 312


@pytest.mark.filterwarnings("ignore:.*among numbers")
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.filterwarnings("ignore::stoker.core.doubts.DoubtWarning")
def test_damaged_files_give_rows_faults_or_a_refusal(write):
    read = 0
    for data in mutations((CLEAN + 'x,"1",2\n"a\nb",3,4\n' * 4).encode(), seed=1, count=150):
        try:
            source = source_of(read_csv, write(data))
        except StokerError:
            continue
        read += len(read_all(source)) == source.blocks.sum()
    assert read > 75


def test_public_tables_give_pyarrows_values(public_data):
    paths = [*(public_data / "tables").iterdir(), *(public_data / "molecules").iterdir()]
    assert paths
    for path in paths:
        expected, source = pyarrow.csv.read_csv(path), source_of(read_csv, path)
        # pyarrow drops the zeros that ZIP codes start with.
        if "zip" in expected.column_names:
            options = pyarrow.csv.ConvertOptions(column_types={"zip": pa.string()})
            expected = pyarrow.csv.read_csv(path, convert_options=options)
        assert source.schema == expected.schema
        assert read_all(source) == expected.to_pylist()
