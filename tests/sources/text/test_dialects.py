"""Delimiters, quoting, dates and width, beside Python's csv module, strftime and pandas."""

import csv
import datetime
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import ConfigError
from stoker.sources.text import fields
from tests.doubts import without_doubt
from tests.sources.reading import read_all, rows_of, source_of

DAYS = [datetime.datetime(2024, 3, 1, 9, 5), datetime.datetime(2025, 1, 30, 23, 59)]


def written(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        ({"escapechar": "\\", "doublequote": False}, {"escape": "\\"}),
        ({"escapechar": "\\", "quoting": csv.QUOTE_NONE, "quotechar": None}, {"escape": "\\", "quote": None}),
        ({"quotechar": "'"}, {"quote": "'"}),
    ],
)
@given(cells=st.lists(st.text("x,\"'\\\n é", max_size=12), min_size=1, max_size=8))
def test_other_writers_quotes_and_escapes_are_read_back(write, dialect, options, cells):
    rows = [["k", f"x{cell}"] for cell in cells]
    path = write(written(rows, **dialect))
    found = rows_of(stoker.read_csv, path, names=["a", "b"], delimiter=",", **options)
    assert [list(row.values()) for row in found] == rows


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("clean_rows", [0, 20_000])
@pytest.mark.parametrize(
    "cells", [['"It will rain, he said.', 'a "b" c'], ['"Great" is not it'], ['"Go on', "and", 'say" so']]
)
def test_plain_quotes_in_tab_separated_text_are_found_wherever_they_lie(
    write, monkeypatch, cells, clean_rows
):
    monkeypatch.setattr("stoker.sources.text.lines.BLOCK_BYTES", 1 << 16)
    cells = ["plain"] * clean_rows + cells + ["fine"]
    path = write("label\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells), "a.tsv")
    assert [row["text"] for row in without_doubt(rows_of, stoker.read, path)] == cells


def test_backslashes_before_quotes_are_found(write):
    rows = [["text", "n"], ['a "b", c', 1], ['5" nail, bent', 2]]
    path = write(written(rows, escapechar="\\", doublequote=False), "a.csv")
    assert [list(row.values()) for row in without_doubt(rows_of, stoker.read, path)] == rows[1:]


@pytest.mark.parametrize(
    ("between", "delimiter"),
    [("::", "::"), ("::", None), (" ||| ", " ||| "), ("→", "→"), (" \t ", "whitespace")],
)
def test_a_delimiter_may_be_several_characters(write, between, delimiter):
    rows = [["id", "title"], [1, '"The, Film"'], [2, "a|b:c"]]
    path = write("".join(between.join(map(str, row)) + "\r\n" for row in rows))
    expected = [{"id": 1, "title": "The, Film"}, {"id": 2, "title": "a|b:c"}]
    assert without_doubt(rows_of, stoker.read_csv, path, delimiter=delimiter) == expected


@pytest.mark.parametrize("clock", ["", " %H:%M", " %I:%M:%S %p"])
@pytest.mark.parametrize(
    "spelling", ["%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y"]
)
def test_dates_in_other_spellings_are_what_iso_dates_are(write, spelling, clock):
    path = write(written([["id", "when"], *([1, day.strftime(spelling + clock)] for day in DAYS)]))
    found = [row["when"] for row in without_doubt(rows_of, stoker.read_csv, path)]
    assert found == [day if clock else day.date() for day in DAYS]
    assert (
        rows_of(stoker.read_csv, path, types={"when": "string"})[0]["when"] == f"{DAYS[0]:{spelling}{clock}}"
    )


def test_a_cell_that_is_no_date_in_the_given_format_fails_its_row(write):
    path = write("n,day\n1,20240228\n2,20240230\n3,20240301\n")
    rows = rows_of(stoker.read_csv, path, date_format={"day": "%Y%m%d"})
    assert [rows[0]["day"], rows[2]["day"]] == [datetime.date(2024, 2, 28), datetime.date(2024, 3, 1)]
    assert rows[1][0] == f"{path}, line 3"


def test_a_date_type_does_not_guess_between_day_and_month(write):
    with pytest.raises(ConfigError, match="date_format="):
        stoker.read_csv(write("n,day\n1,01/02/2024\n"), types={"day": "date32"})


def test_a_wide_table_is_read_as_a_narrow_one_is(write, monkeypatch):
    rng = np.random.default_rng(0)
    kinds = [
        ["1", "0"],
        ["-7", "12", ""],
        ["0.125", "1e5", "NA"],
        ["true", "False"],
        ['"a,\nb"', ""],
        ["007"],
    ]
    kinds += [["2024-01-02"], ["30/01/2024"], [str(2**63)], [" 5", "+6"]]
    rows = [",".join(rng.choice(kind) for kind in kinds * 3) for _ in range(30)]
    text = "\n".join([",".join(f"c{n}" for n in range(30)), *rows, "1,2"])
    narrow = source_of(stoker.read_csv, write(text, "narrow.csv"))
    expected = read_all(narrow)
    monkeypatch.setattr(fields, "WIDE", 4)
    wide = source_of(stoker.read_csv, write(text, "wide.csv"))
    assert (wide.schema, wide.fingerprint, wide.row_bytes) == (
        narrow.schema,
        narrow.fingerprint,
        narrow.row_bytes,
    )
    assert read_all(wide)[:-1] == expected[:-1]
    assert "2 field(s)" in read_all(wide)[-1][1]


def test_thousands_of_columns_give_pandas_values(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 1500)).round(4)).add_prefix("g")
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert without_doubt(rows_of, stoker.read, tmp_path / "a.csv") == frame.to_dict("records")
