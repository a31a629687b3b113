import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.sources.custom import chunked
from tests.sources.epochs import check_shuffles_shards_and_resumes, epoch
from tests.sources.reading import source_of

h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")

X = np.random.default_rng(0).integers(0, 1000, (120, 5, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(chunked, "_BLOCK_BYTES", 1500)


def write_hdf5(path, first=0, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/x", data=X, **options)
        file["id"], file["version"] = np.arange(120) + first, 3
    return path


def write_zarr(path, zarr_format=3, **options):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    group.create_array("group/x", data=X, chunks=(10, 2, 3), **options)
    group.create_array("id", data=np.arange(120), chunks=(50,))
    return path


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_hdf5, {}),
        (write_hdf5, {"chunks": (7, 2, 3), "compression": "gzip", "shuffle": True}),
        (write_hdf5, {"chunks": (50, 5, 1), "compression": "lzf", "fletcher32": True}),
        (write_zarr, {"zarr_format": 2}),
        (write_zarr, {"shards": (40, 6, 3)}),
    ],
)
def test_arrays_are_recognised_and_shuffle_shard_and_resume(tmp_path, write, options):
    data = stoker.read(write(tmp_path / "data", **options))
    assert data.columns == ["group/x", "id"]
    check_shuffles_shards_and_resumes(data, "id", list(range(120)), shuffle_window=60)
    rows = epoch(data.take([0, 1, 3, 77, 119]), shuffle=True)
    assert rows["group/x"] == X[rows["id"]].tolist()


@given(
    st.tuples(st.integers(1, 120), st.integers(1, 5), st.integers(1, 3)),
    st.sampled_from(["u1", "<i2", ">i4", "<f2", ">f8"]),
    st.booleans(),
    st.integers(0, 120),
)
def test_gzip_chunks_give_what_h5py_does(tmp_path_factory, chunks, dtype, shuffle, written):
    path = tmp_path_factory.mktemp("gzip") / "a.h5"
    with h5py.File(path, "w") as file:
        options = {"chunks": chunks, "compression": "gzip", "shuffle": shuffle, "fillvalue": 9}
        array = file.create_dataset("x", X.shape, dtype, **options)
        array[:written] = X[:written]
        expected = array[:].tolist()
    assert epoch(stoker.read_hdf5(path))["x"] == expected
    assert epoch(stoker.read_hdf5(path).take(np.arange(45, 99)))["x"] == expected[45:99]


@pytest.mark.parametrize("userblock_size", [0, 512])
def test_contiguous_arrays_give_what_h5py_does(tmp_path, userblock_size):
    values = np.arange(60).reshape(10, 2, 3)
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = -values
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock_size) as root:
        root["little"], root["big"] = values.astype("<f4"), values.astype(">i2")
        root["linked"] = h5py.ExternalLink("other.h5", "x")
        root.create_dataset("unwritten", (10,), "i4", fillvalue=7)
        root.create_dataset("external", data=values, external=[(tmp_path / "raw", 8, values.nbytes)])
    [batch] = stoker.Loader(stoker.read_hdf5(tmp_path / "a.h5").take([1, 2, 8]), 3, output="numpy")
    with h5py.File(tmp_path / "a.h5") as root:
        expected = {name: root[name][[1, 2, 8]].tolist() for name in root}
    assert {name: column.tolist() for name, column in batch.items()} == expected


def test_blocks_hold_whole_chunks(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", chunks=(7, 5, 3))
    assert source_of(stoker.read_hdf5, path).blocks.tolist() == [21] * 5 + [15]


def test_hdf5_types_and_links_give_their_values(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"], file["fixed"], file["flag"] = ["é", "bc"], np.array([b"a", b"bc"]), [True, False]
        file["record"] = np.array([(1, [0.5, 1]), (2, [2, 3])], [("a", "i2"), ("b", "f4", 2)])
        file["complex"], file["link"] = np.array([1j, 2]), h5py.SoftLink("/flag")
        tokens = file.create_dataset("tokens", (2,), h5py.vlen_dtype(np.int32))
        tokens[0], tokens[1] = [1, 2], [3]
    assert epoch(stoker.read(tmp_path / "a.h5").pad("tokens")) == {
        "complex": [1j, 2],
        "fixed": [b"a", b"bc"],
        "flag": [True, False],
        "link": [True, False],
        "record": [{"a": 1, "b": [0.5, 1]}, {"a": 2, "b": [2, 3]}],
        "text": ["é", "bc"],
        "tokens": [[1, 2], [3, 0]],
        "tokens_length": [2, 1],
    }


def test_zarr_text_and_times_and_a_lone_array(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("text", shape=(2,), dtype=str)[:] = ["é", "bc"]
    group.create_array("time", data=np.array([5, 6], "M8[s]"))
    assert epoch(stoker.read(tmp_path / "a.zarr")) == {"text": ["é", "bc"], "time": [5, 6]}
    assert epoch(stoker.read(tmp_path / "a.zarr" / "time")) == {"array": [5, 6]}
    shutil.make_archive(tmp_path / "b.zarr", "zip", tmp_path / "a.zarr")
    assert epoch(stoker.read(tmp_path / "b.zarr.zip"))["time"] == [5, 6]


def test_hdf5_files_follow_one_another(tmp_path):
    for number in range(2):
        write_hdf5(tmp_path / f"{number}.h5", 120 * number)
    assert epoch(stoker.read(tmp_path, columns=["id"])) == {"id": list(range(240))}


def test_what_cannot_be_rows_is_refused_with_the_way_out(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["a"], file["b"] = np.arange(3), np.arange(4)
        file.create_dataset("wide", (3, 2**31), "u1", chunks=(1, 1024))
        file.create_dataset("long", (2**50,), "u1", chunks=(1024,))
        file.create_dataset("references", (3,), h5py.ref_dtype)
        layout = h5py.VirtualLayout((3,), "i8")
        layout[:] = h5py.VirtualSource("gone.h5", "a", (3,))
        file.create_virtual_dataset("virtual", layout)
    for columns, problem in [
        (["a", "b"], "one length with columns="),
        (["c"], 'no column "c"'),
        (["wide"], "limit of 1 GiB"),
        (["long"], "limit of 10,000,000 blocks"),
        (["references"], "holds references"),
        (["virtual"], '"gone.h5", which is missing'),
    ]:
        with pytest.raises(stoker.StokerError, match=problem):
            stoker.read_hdf5(path, columns)


def test_a_damaged_chunk_names_its_file(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", chunks=(7, 5, 3), compression="gzip")
    with h5py.File(path) as file:
        at = file["group/x"].id.get_chunk_info(3).byte_offset
    with open(path, "r+b") as stream:
        stream.seek(at + 20)
        stream.write(b"damage")
    with pytest.raises(stoker.DataError, match=r"a\.h5, row 21.*damaged"):
        epoch(stoker.read(path))
    (write_zarr(tmp_path / "a.zarr") / "id/c/1").write_bytes(b"damage")
    with pytest.raises(stoker.DataError, match=r"a\.zarr, row \d+.*damaged"):
        epoch(stoker.read(tmp_path / "a.zarr"))


def test_a_copy_keeps_the_fingerprint_and_a_change_renews_the_cache(tmp_path):
    path = write_zarr(tmp_path / "a.zarr")
    before = source_of(stoker.read_zarr, path)
    key = before.cache_key()
    copy = shutil.copytree(path, tmp_path / "b.zarr")
    assert source_of(stoker.read_zarr, copy).fingerprint == before.fingerprint
    zarr.open(path)["id"][60] = -1
    assert source_of(stoker.read_zarr, path).cache_key() != key
    zarr.open(path)["id"][0] = -1
    assert source_of(stoker.read_zarr, path).fingerprint != before.fingerprint

    data = stoker.read(write_hdf5(tmp_path / "a.h5"))
    os.replace(write_hdf5(tmp_path / "b.h5", 5, chunks=True), tmp_path / "a.h5")
    with pytest.raises(stoker.DataError, match="changed"):
        epoch(data)


def test_remote_arrays_equal_local_ones(tmp_path, s3, server):
    write_hdf5(tmp_path / "a.h5", chunks=(7, 5, 3), compression="gzip")
    write_zarr(tmp_path / "two", 2), write_zarr(tmp_path / "three", shards=(40, 6, 3))
    files = (file for file in tmp_path.rglob("*") if file.is_file())
    s3.put({f"arrays/{file.relative_to(tmp_path)}": file.read_bytes() for file in files})
    expected = {"group/x": X.tolist(), "id": list(range(120))}
    for name in ("a.h5", "two", "three"):
        assert epoch(stoker.read(f"s3://data/arrays/{name}", storage_options=s3.options)) == expected
    shutil.copytree(tmp_path / "three", server.root / "three")
    assert epoch(stoker.read_zarr(server.url("three"), list(expected))) == expected
