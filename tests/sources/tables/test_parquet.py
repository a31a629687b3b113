import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stoker.core.errors import ConfigError, DataError
from stoker.sources.tables import native, parquet
from stoker.sources.tables.parquet_footers import FOOTER_VERSION, build_index
from stoker.storage import open_file
from tests.sources.tables.reading import GOLDEN, LOCAL, check_source, every_type, read_rows, table_values


@pytest.fixture(autouse=True, params=["native", "pyarrow"])
def decoder(request, monkeypatch):
    if request.param == "pyarrow":
        monkeypatch.setattr(native, "kernel", None)
    elif native.kernel is None:
        pytest.skip("the Parquet kernel was not built")


def write(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)
    return path


def opened(path, columns=None):
    return parquet.open_parquet(path, columns, LOCAL)


def test_every_type_reads_as_it_was_written(tmp_path):
    table = every_type().drop_columns(["runs", "sparse", "dense", "list_view", "vector", "lists", "view"])
    source = opened(write(tmp_path / "a.parquet", table, row_group_size=40))
    assert source.blocks.tolist() == [40, 40, 40, 30]
    check_source(pickle.loads(pickle.dumps(source)), table_values(table))
    assert list(read_rows(source, [3], ["text", "bool"])) == ["text", "bool"]


def test_the_public_files_read_as_in_pyarrow(public_data):
    paths = list((public_data / "parquet").glob("*.parquet"))
    assert len(paths) > 50
    for path in paths:
        if path.name == "incorrect_map_schema.parquet":
            with pytest.raises(DataError, match=r"incorrect_map_schema.*its schema declares a map"):
                opened(path)
        elif path.name == "int96_from_spark.parquet":
            # pyarrow lets these times overflow its nanoseconds.
            assert sorted(opened(path).read(0, np.arange(6), ["a"]).faults) == [2, 5]
        else:
            assert read_rows(opened(path)) == table_values(pq.ParquetFile(path).read()), path.name


def test_a_folder_is_unified_without_its_junk(tmp_path):
    write(
        tmp_path / "a.parquet", {"n": pa.array([1], pa.int8()), "word": pa.array(["x"]).dictionary_encode()}
    )
    write(tmp_path / "b" / "000000_0", {"word": ["y"], "n": [2**60 + 1]})
    write(tmp_path / "c.parquet", {"other": pa.array([], pa.int8())})
    with pq.ParquetWriter(tmp_path / "d.parquet", pa.schema({"n": pa.int64(), "word": pa.null()})) as writer:
        for numbers in ([], [3], []):
            writer.write_table(pa.table({"n": numbers, "word": [None] * len(numbers)}, writer.schema))
    for name in ("_SUCCESS", ".a.parquet.crc", "_metadata", "README", "notes.txt"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "empty.parquet").touch()
    source = opened(tmp_path)
    assert read_rows(source) == {"n": [1, 2**60 + 1, 3], "word": ["x", "y", None]}
    assert source.place(2) == f"{tmp_path}/d.parquet, row 0"
    write(tmp_path / "e.parquet", {"n": [0.5], "word": ["z"]})
    with pytest.raises(DataError, match=r"a\.parquet but double in .*e\.parquet"):
        opened(tmp_path)


def test_folders_named_for_keys_become_columns(tmp_path):
    table = pa.table({"n": range(4), "year": [2020, 2020, 2021, None], "city": ["a/b", "é =", None, "007"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "city"])
    found = read_rows(opened(tmp_path))
    assert pa.table(found).sort_by("n") == table
    assert read_rows(opened(tmp_path, ["year"])) == {"year": found["year"]}


def test_keys_that_differ_only_as_text_stay_text(tmp_path):
    for code in ("007", "7"):
        write(tmp_path / f"code={code}" / "month=01" / "a.parquet", {"n": [1]})
    assert read_rows(opened(tmp_path, ["code", "month"])) == {"code": ["007", "7"], "month": [1, 1]}


def test_a_delta_table_is_refused_since_its_folder_holds_dead_rows(tmp_path):
    write(tmp_path / "a.parquet", {"n": [1]})
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / "0.json").write_text("{}")
    with pytest.raises(ConfigError, match="Delta Lake"):
        opened(tmp_path)


def test_hugging_face_images_become_bytes(tmp_path):
    info = {"info": {"features": {"image": {"_type": "Image"}, "y": {"_type": "ClassLabel", "names": ["a"]}}}}
    (tmp_path / "b.jpg").write_bytes(b"beside")
    images = [{"bytes": b"own", "path": None}, {"bytes": None, "path": "b.jpg"}]
    table = pa.table({"image": images, "y": [0, 0]}, metadata={"huggingface": json.dumps(info)})
    source = opened(write(tmp_path / "a.parquet", table))
    assert (read_rows(source)["image"], source.classes) == ([b"own", b"beside"], ["a"])


def test_only_the_columns_asked_for_are_read(tmp_path, fetched):
    random = np.random.default_rng(0)
    path = write(tmp_path / "a.parquet", {name: random.random(20_000) for name in "abcd"})
    source = opened(path)
    fetched.clear()
    read_rows(source, columns=["b"])
    assert sum(fetched) == pq.read_metadata(path).row_group(0).column(1).total_compressed_size


def test_a_large_row_group_is_streamed_once(tmp_path, monkeypatch, fetched):
    monkeypatch.setattr(parquet, "_SMALL_BYTES", 50_000)
    table = pa.table({"x": np.random.default_rng(0).random(60_000), "text": [str(n) for n in range(60_000)]})
    path = write(tmp_path / "a.parquet", table, data_page_size=10_000, use_dictionary=False)
    source, expected = opened(path), table_values(table)
    fetched.clear()
    for start in range(0, 60_000, 6000):
        found = read_rows(source, range(start, start + 6000))
        assert found == {name: values[start : start + 6000] for name, values in expected.items()}
    assert sum(fetched) < 1.1 * path.stat().st_size
    assert max(fetched) < path.stat().st_size / 3
    read_rows(source, [5])
    source.release()
    check_source(source, expected)


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False, "column_encoding": {"t": "DELTA_BYTE_ARRAY"}}]
)
def test_row_bytes_is_the_decoded_size(tmp_path, options):
    table = {"t": ["x" * 1000] * 5000, "n": [7] * 5000, "lists": [[1.0] * 10] * 5000}
    source = opened(write(tmp_path / "a.parquet", table, **options))
    assert source.row_bytes == pytest.approx(1008 + 8 + 88, rel=0.02)


def test_the_fingerprint_tells_data_apart_without_statistics(tmp_path):
    a, copy, other = (
        opened(write(tmp_path / f"{number}.parquet", {"n": values}, write_statistics=False))
        for number, values in enumerate([[1, 2], [1, 2], [2, 1]])
    )
    assert a.fingerprint == copy.fingerprint != other.fingerprint


def test_damage_names_the_file_and_the_row_group(tmp_path):
    table = {"x": np.random.default_rng(0).random(2000)}
    path = write(tmp_path / "a.parquet", table, row_group_size=1000, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset + 500] ^= 1
    path.write_bytes(data)
    source = opened(path)
    assert read_rows(source, [0]) == {"x": [table["x"][0]]}
    with pytest.raises(DataError, match=r"a\.parquet, row group 1: damaged"):
        read_rows(source, [1000])
    path.write_bytes(data[:-100])
    with pytest.raises(DataError, match="changed"):
        read_rows(source, [0])
    with pytest.raises(DataError, match=r"a\.parquet: damaged, cut short or not Parquet"):
        opened(path)


def test_a_damaged_footer_gives_an_error_or_rows_and_never_a_crash(tmp_path):
    path = write(tmp_path / "a.parquet", {"t": ["a", None], "n": [1, 2]}, store_schema=False)
    data, failures = path.read_bytes(), []
    for at in range(len(data) - 8 - pq.read_metadata(path).serialized_size, len(data) - 8):
        path.write_bytes(data[:at] + b"\0" + data[at + 1 :])
        try:
            read_rows(opened(path))
        except (ConfigError, DataError) as error:
            failures.append(str(error))
    assert len(failures) > 50
    assert all("a.parquet" in failure for failure in failures)


def test_the_cached_footer_keeps_its_format():
    index = build_index(open_file(GOLDEN / "small.parquet", LOCAL))
    found = {"version": FOOTER_VERSION, **index, "footer": index["footer"].hex()}
    assert found == json.loads((GOLDEN / "parquet-index.json").read_text())
