"""Each doubt about a text file is one warning, which the option that it names ends."""

import datetime
import gzip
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
        ("0,1,2\n3,4,5\n6,7,8\n", "whole numbers.*skip_rows=0", {"names": list("abc")}, [0, 1, 2]),
        ("a\n\n1\n \n2\n", "line 2.*keep_empty_rows", {"keep_empty_rows": True}, [None]),
        ("a,b\nx,($3.50)\ny,$1\n", "float64", {"types": {"b": "float64"}}, ["x", -3.5]),
        ("a,b\nx,14.03.24\n", "date_format=", {"date_format": "%d.%m.%y"}, ["x", datetime.date(2024, 3, 14)]),
        ("a,b\nx,14th March 2024\n", "no known format", TEXT, ["x", "14th March 2024"]),
        ("a,b\nx,2024-03-14\ny,15/03/2024\n", "no known format", TEXT, ["x", "2024-03-14"]),
        ("a,b\nx,14-Mar-65\n", "1969 and 2068", TEXT, ["x", "14-Mar-65"]),
        ("a,b\nx,14/03/35\ny,15/03/82\n", "1969 and 2068", TEXT, ["x", "14/03/35"]),
        ("a,b\nx,20-11-35\ny,30-10-12\n", "read as text.*a code", TEXT, ["x", "20-11-35"]),
        (
            "a,b\nx,10-20-15\n",
            'date_format="%m-%d-%y"',
            {"date_format": "%m-%d-%y"},
            ["x", datetime.date(2015, 10, 20)],
        ),
        (
            ",,label\nx,y,cat\nz,w,dog\nq,r,cow\n",
            "line 1 is left out.*skip_rows=0",
            {"skip_rows": 0},
            ["x", "y", "cat"],
        ),
        ("# name,n\nfoo,x\nbar,3\nbaz,4\n", "line 1 is left out.*skip_rows=1", {"skip_rows": 1}, ["bar", 3]),
        ("name,,\na,b,c\nd,e,f\n", "line 1 is left out", {"skip_rows": 0}, ["a", "b", "c"]),
        ("Al,1990,2010\nBob,1985,2005\nCy,1970,1999\n", "a year", {"names": list("abc")}, ["Al", 1990, 2010]),
        *(
            (f"Al,{gap}\nBob,3\nCy,4\n", "a missing value", {**TWO, "null_values": "?"}, ["Al", None])
            for gap in ("NA", "", "?")
        ),
        ("a,b\nx,2\nTotal,2\n", "line 3.*keep_total_row", {"keep_total_row": True}, ["x", 2]),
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


@pytest.mark.parametrize(
    "content",
    [
        "Sales by year,,\nname,low,high\nx,1,2\n",
        "# a comment\nname,n\nx,1\n",
        ",text\n0,hello\n1,bye\n",
        "product,NA,EU\nx,1,2\ny,3,4\n",
        "country,2019,2020\nPeru,1990,12\nChad,7,2020\n",
        "day,n\n03/14/24,1\n03/15/99,2\n",
    ],
)
def test_what_only_resembles_a_doubtful_file_raises_none(write, content):
    assert len(without_doubt(stoker.read_csv, write(content, "data.csv")))


@pytest.mark.parametrize(
    ("us", "uk"),
    [
        ("d,v\n03/14/2024,1\n", "d;v\n01/02/2024;1\n"),
        ("d\tv\n03/14/2024\t1.5\n", "d\tv\n01/02/2024\t1,5\n"),
    ],
)
def test_a_date_order_is_not_taken_from_a_file_of_another_dialect(write, us, uk):
    paths = [write(us, "us.csv"), write(uk, "uk.csv")]
    rows, [doubt] = with_doubts(rows_of, stoker.read_csv, paths, types={"v": "string"})
    assert {row["d"] for row in rows} == {"03/14/2024", "01/02/2024"}
    assert re.search(r"uk\.csv, line 2.*date_format=.*concat", doubt)
    with pytest.raises(stoker.ConfigError, match=r"uk\.csv.*date_format="):
        stoker.read_csv(paths, types={"d": "date32", "v": "string"})
    rows = without_doubt(rows_of, stoker.read_csv, paths, date_format="%m/%d/%Y", types={"v": "string"})
    assert {row["d"] for row in rows} == {datetime.date(2024, 3, 14), datetime.date(2024, 1, 2)}


@pytest.mark.parametrize("other", ["d,v\n01/02/2024,1\n", "d;v\n01/02/2024;1\n01/20/2024;1\n"])
def test_a_date_order_holds_within_a_dialect(write, other):
    paths = [write(other, "a.csv"), write("d,v\n03/14/2024,1.5\n", "b.csv")]
    assert without_doubt(rows_of, stoker.read_csv, paths)[0]["d"] == datetime.date(2024, 1, 2)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_total_row_that_is_left_out_changes_no_type(write, encoding, pack):
    text = "année,n\r\n" + "".join(f"{n},1\r\n" for n in range(40))
    paths = [write(pack(f"{text}Total,40\r\n".encode(encoding)), "a.csv"), write(text, "b.csv")]
    assert len(without_doubt(stoker.read_csv, paths, keep_total_row=True, types={"année": "string"})) == 81
    rows = without_doubt(rows_of, stoker.read_csv, paths, keep_total_row=False)
    assert rows == [{"année": n, "n": 1} for n in range(40)] * 2


def test_public_data_raises_no_doubt(public_data):
    files = [
        path for name in ("tables", "molecules", "webdataset") for path in public_data.glob(f"{name}/*.*")
    ]
    folders = ["photos", "png", "exif", "coco/train2017", "video/clips", "audio"]
    for path in [*files, *(public_data / name for name in folders)]:
        assert len(without_doubt(stoker.read, path))
