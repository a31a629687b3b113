"""Each doubt about a text file is one warning, which the option that it names ends."""

import datetime
import re

import pandas as pd
import pytest

import stoker
from tests.doubts import with_doubts, without_doubt
from tests.sources.reading import rows_of

TWO = {"names": ["a", "b"]}
TEXT = {"types": {"b": "string"}}


@pytest.mark.parametrize(
    ("content", "mention", "options", "first"),
    [
        ("x.jpg,cat\ny.jpg,dog\nz.jpg,cow\n", "line 1 .*header.*names=", TWO, ["x.jpg", "cat"]),
        ("red,cat\nblue,dog\npink,cat\n", "recurs", TWO, ["red", "cat"]),
        ("red,cat\nblue,dog\npink,cat\n", "skip_rows=0", {"skip_rows": 0}, ["blue", "dog"]),
        ("ann,True\nbob,False\n", "a boolean", TWO, ["ann", True]),
        ("ann,1 Mar 2024\nbob,2 Mar 2024\n", "a date", TWO, ["ann", datetime.date(2024, 3, 1)]),
        ("id_001,ann\nid_002,bob\nid_003,cy\n", "looks like", TWO, ["id_001", "ann"]),
        ("ham\tSee you at noon.\nspam\tWin a car now!\n", "sentence", TWO, ["ham", "See you at noon."]),
        ("lo,lo,many,x\nlo,hi,3,y\nhi,lo,4,x\n", "recurs", {"skip_rows": 0}, ["lo", "hi", 3, "y"]),
        ("/m/a,/film/genre\n/m/b,/tv/show\n", "a path", TWO, ["/m/a", "/film/genre"]),
        ("1,2\n", "the only row", TWO, [1, 2]),
        ("a\n\n1\n \n2\n", "line 2.*keep_empty_rows", {"keep_empty_rows": True}, [None]),
        ("a,b\nx,($3.50)\ny,$1\n", "float64", {"types": {"b": "float64"}}, ["x", -3.5]),
        ("a,b\nx,14.03.24\n", "date_format=", {"date_format": "%d.%m.%y"}, ["x", datetime.date(2024, 3, 14)]),
        ("a,b\nx,14th March 2024\n", "no known format", TEXT, ["x", "14th March 2024"]),
        ("a,b\nx,2024-03-14\ny,15/03/2024\n", "no known format", TEXT, ["x", "2024-03-14"]),
        ("a,b\nx,14-Mar-65\n", "1969 and 2068", TEXT, ["x", "14-Mar-65"]),
        ("name  n\nann   1\nbob  22\n", "spaces", {"delimiter": "whitespace"}, ["ann", 1]),
        ('a,b\nx,"so" it is\n', "line 2.*quote=None", {"quote": None}, ["x", '"so" it is']),
        ('a\tb\nx\t"one\ny\ttwo"\n', "line 2.*spans lines", {"quote": None}, ["x", '"one']),
        ('a\tb\nx\t"one\ny\ttwo"\n', "spans lines", {"quote": '"'}, ["x", "one\ny\ttwo"]),
        ("a,b\n'x','y'\n'z','w'\n", "single quotes", {"quote": "'"}, ["x", "y"]),
        ("a,b\n,\n1,2\n", "line 2.*keep_empty_rows", {"keep_empty_rows": True}, [None, None]),
        ("a,b\n,\n1,2\n", "keep_empty_rows", {"keep_empty_rows": False}, [1, 2]),
        ("a,b\nx,\\N\ny,2\n", 'line 2: column "b".*null_values', {"null_values": [r"\N"]}, ["x", None]),
        ("a,b\n\\N,1\ny,2\n", 'column "a".*null_values', {"null_values": [r"\N"]}, [None, 1]),
        ("a,b\nx,?\ny,?\nz,2.5\n", r'null_values=\["\?"\]', {"null_values": "?"}, ["x", None]),
        ("a,b\nx,$12.50\ny,$3\n", "float64", {"types": {"b": "float64"}}, ["x", 12.5]),
        ("a,b\nx,12%\ny,3.5%\n", '"12%"', TEXT, ["x", "12%"]),
        ("a\tb\nx\t2,10\ny\t4\nz\t2,1\n", "list of labels", TEXT, ["x", "2,10"]),
        ("a\tb\nx\t2,10\ny\t4\nz\t2,1\n", "decimal=", {"decimal": ","}, ["x", 2.1]),
        ("a,b\nx,147 616\ny,9\n", "list of labels", TEXT, ["x", "147 616"]),
        (
            "a,b\nx,01/02/2024\ny,03/04/2024\n",
            'cannot be told apart.*date_format="%d/%m/%Y" or "%m/%d/%Y"',
            {"date_format": "%m/%d/%Y"},
            ["x", datetime.date(2024, 1, 2)],
        ),
        (
            "a,b\nx,2024-01-02 10:00:00\ny,2024-01-02 10:00:00.5\n",
            "another unit",
            {"types": {"b": "timestamp[ms]"}},
            ["x", datetime.datetime(2024, 1, 2, 10)],
        ),
        ("a,b\nksiążka,1\n".encode("cp1250"), "Windows-1252", {"encoding": "cp1250"}, ["książka", 1]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_doubt_names_the_file_and_the_option_that_ends_it(write, content, mention, options, first):
    path = write(content, "data.csv")
    for _ in ("scanned", "from its stored index"):
        [doubt] = with_doubts(stoker.read_csv, path)[1]
        assert re.search(rf"(?s)data\.csv.*{mention}", doubt)
    assert list(without_doubt(rows_of, stoker.read_csv, path, **options)[0].values()) == first


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("table", [{"a": [None, 1, None] * 30}, {"a": [None, 1] * 30, "b": [None, 2.5] * 30}])
def test_kept_empty_rows_are_the_nulls_that_polars_wrote(tmp_path, table):
    import polars

    polars.DataFrame(table).write_csv(tmp_path / "a.csv")
    rows = without_doubt(rows_of, stoker.read_csv, tmp_path / "a.csv", keep_empty_rows=True)
    assert rows == polars.DataFrame(table).to_dicts()


@pytest.mark.parametrize(("row", "option"), [("1,a\\,b", "escape="), ('1,"a,b",c', "quote=None")])
def test_a_row_with_too_many_fields_names_the_option_that_may_read_it(write, row, option):
    assert option in rows_of(stoker.read_csv, write(f"n,text\n2,x\n3,y\n{row}\n"))[-1][1]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "table",
    [
        {"file": ["a.jpg", "b.jpg"], "label": ["cat", "cat"]},
        {"text": ['She said "no".', '"Why", he asked,\nand left.'], "label": [0, 1]},
        {"2019": [1.5, 2.5], "2020": [3.5, None], "country": ["Peru", "Chad"]},
        {"x1": [1, 2], "x2": [0.25, 3.0], "when": pd.to_datetime(["2024-01-02 10:00", "2024-01-03 00:00"])},
        {"How did you hear of us?": ["From a good friend", "On the web"], "ok": [True, False]},
    ],
)
def test_what_pandas_writes_raises_no_doubt(tmp_path, table, delimiter):
    pd.DataFrame(table).to_csv(tmp_path / "a.csv", sep=delimiter, index=False)
    rows = without_doubt(rows_of, stoker.read, tmp_path / "a.csv")
    pd.testing.assert_frame_equal(pd.DataFrame(rows), pd.DataFrame(table), check_dtype=False)


@pytest.mark.parametrize(
    ("suffix", "train", "test"),
    [("csv", "a,b\nx,1.5\n", "a,b\nx,1\n"), ("jsonl", '{"b": 1.5}', '{"b": 1}')],
)
def test_splits_whose_values_give_different_types_are_named(write, suffix, train, test):
    without_doubt(stoker.read, write(train, f"train.{suffix}"))
    [doubt] = with_doubts(stoker.read, path := write(test, f"test.{suffix}"))[1]
    assert re.search(r'test\..*"b" is int64 here, but float64 in .*train\..*types=', doubt)
    without_doubt(stoker.read, path, types={"b": "float64"})


def test_public_data_raises_no_doubt(public_data):
    files = [
        path for name in ("tables", "molecules", "webdataset") for path in public_data.glob(f"{name}/*.*")
    ]
    folders = ["photos", "png", "exif", "coco/train2017", "video/clips", "audio"]
    for path in [*files, *(public_data / name for name in folders)]:
        assert len(without_doubt(stoker.read, path))
