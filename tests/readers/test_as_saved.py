"""Files as people really save them give the clean file's rows, or a message that names the cause."""

import csv

import numpy as np
import pytest
from PIL import Image

import stoker
from stoker import ConfigError, DataError, image
from tests.sources.shards.writers import tar_bytes

NUMBERS = np.array([[1.5, 2], [3, np.nan], [5, 6]])


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


@pytest.mark.parametrize(("header", "options"), [("", {}), ("x y", {"skip_rows": 1})])
def test_numbers_between_spaces_are_not_taken_for_a_column_of_text(tmp_path, header, options):
    np.savetxt(tmp_path / "a.txt", NUMBERS, header=header)
    with pytest.raises(ConfigError, match='delimiter="whitespace"'):
        stoker.read(tmp_path / "a.txt")
    rows = stoker.read(tmp_path / "a.txt", delimiter=" ", names=["x", "y"], **options)
    assert [row["x"] for row in rows] == [1.5, 3, 5]


def test_one_column_may_hold_numbers_and_spaces(tmp_path):
    assert list(stoker.read(saved(tmp_path, "a.csv", "ids\n1 2\n3 4\n"))) == [{"ids": "1 2"}, {"ids": "3 4"}]


@pytest.mark.parametrize("comments", ["# made by x, v2\n# date: today\n", "# made by x, v2\n", "# a,b,c\n"])
def test_comments_that_hold_delimiters_are_not_the_header(tmp_path, comments):
    rows = stoker.read(saved(tmp_path, "a.csv", comments + "a,b\n1,2\n3,4\n"))
    assert list(rows) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


def test_a_header_that_numpy_wrote_as_a_comment_loses_no_row(tmp_path):
    np.savetxt(tmp_path / "a.csv", NUMBERS, delimiter=",", header="x,y")
    assert [row["# x"] for row in stoker.read(tmp_path / "a.csv")] == [1.5, 3, 5]


@pytest.mark.parametrize("end", ["last\t1\n", "last\t1", ""])
@pytest.mark.parametrize("between", ["", "fine\t1\n"])
def test_stray_quotes_in_tab_separated_text_do_not_swallow_rows(tmp_path, between, end):
    text = f'text\tlabel\nfirst\t1\n"Go on\t0\n{between}she said" twice\t0' + (end and "\n" + end)
    expected = [line.partition("\t")[0] for line in text.splitlines()[1:]]
    assert [row["text"] for row in stoker.read(saved(tmp_path, "a.tsv", text))] == expected


def test_quoted_tabs_and_line_ends_are_still_text(tmp_path):
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([["text", "label"], ['a\t"0\nb', 1], ["c", 2]])
    assert [row["text"] for row in stoker.read(tmp_path / "a.tsv")] == ['a\t"0\nb', "c"]


@pytest.mark.parametrize(
    ("name", "advice"), [("a.xlsx", "as CSV"), ("a.pt", "from_table"), ("a.bundle", "suffix .zip")]
)
def test_only_an_archive_of_data_is_to_be_renamed(tmp_path, name, advice):
    with pytest.raises(ConfigError, match=advice):
        stoker.read(saved(tmp_path, name, b"PK\x03\x04" + bytes(60)))


@pytest.mark.parametrize("columns", [3, [["txt"]], []])
def test_columns_that_are_no_names_are_refused_by_every_kind_of_reader(tmp_path, columns):
    np.save(tmp_path / "a.npy", NUMBERS)
    saved(tmp_path, "a.csv", "txt\nx\n")
    saved(tmp_path, "a.tar", tar_bytes([("a.txt", b"x")]))
    saved(tmp_path, "a.jpg", b"\xff\xd8\xff")
    for name in ("a.npy", "a.csv", "a.tar", "a.jpg"):
        with pytest.raises(ConfigError, match="columns="):
            stoker.read(tmp_path / name, columns=columns)


@pytest.mark.parametrize(("value", "dtype"), [(0.5, "f4"), (-3, "f4"), (np.nan, "f4"), (40_000, "i4")])
def test_deep_samples_are_not_clipped_to_black_or_white(tmp_path, value, dtype):
    Image.fromarray(np.full((4, 4), value, dtype)).save(tmp_path / "a.tif")
    with pytest.raises(DataError, match=r"a\.tif.*not levels from 0 to 255"):
        stoker.read(tmp_path).map_image()[0]


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_deep_samples_that_are_levels_are_read(tmp_path, dtype):
    Image.fromarray(np.full((4, 4), 200, dtype)).save(tmp_path / "a.tif")
    assert np.array_equal(stoker.read(tmp_path).map_image()[0]["image"], np.full((3, 4, 4), 200))


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 4)])
def test_float_pixels_get_three_channels_as_levels_do(shape):
    levels = np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)
    from_levels, from_floats = (
        stoker.from_table({"image": pixels}).map_image(image.Normalize())[0]["image"]
        for pixels in (levels, levels / np.float32(255))
    )
    np.testing.assert_allclose(from_floats, from_levels, atol=1e-5, strict=True)
