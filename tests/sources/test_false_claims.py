"""Small inputs that claim to stand for a vast number of rows or files are refused before any is made."""

import io
import json
import struct
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import stoker
from stoker import ConfigError, DataError
from stoker.storage import patterns
from tests.storage.faulty_http import server

__all__ = ["server"]

ROWS, CLAIM = 12_345, 1 << 50


def zigzag(number):
    number, out = 2 * number, bytearray()
    while number >> 7:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def parquet(path):
    pq.write_table(pa.table({"x": np.zeros(ROWS)}), path)
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[start:-8].replace(zigzag(ROWS), zigzag(CLAIM))
    path.write_bytes(data[:start] + footer + struct.pack("<I", len(footer)) + b"PAR1")


def arrow(path, compression="zstd", column=None):
    feather.write_feather(pa.table({"x": np.zeros(ROWS) if column is None else column}), path, compression)
    path.write_bytes(path.read_bytes().replace(struct.pack("<q", ROWS), struct.pack("<q", CLAIM)))


def npy_bytes(shape):
    out = io.BytesIO()
    np.lib.format.write_array_header_1_0(out, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return out.getvalue()


def npz(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_bytes((CLAIM, 0)))


def lance(path):
    module = pytest.importorskip("lance")
    dataset = module.write_dataset(pa.table({"x": np.zeros(ROWS)}), path)
    fragment = dataset.get_fragments()[0].metadata
    fragment.physical_rows = CLAIM
    module.LanceDataset.commit(path, module.LanceOperation.Overwrite(dataset.schema, [fragment]))


def hdf5(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_dataset("x", (CLAIM,), "f4", chunks=(1024,))


FILES = {
    "a.parquet": parquet,
    "zstd.arrow": arrow,
    "plain.arrow": lambda path: arrow(path, "uncompressed"),
    "nulls.arrow": lambda path: arrow(path, "uncompressed", pa.nulls(ROWS)),
    "a.npy": lambda path: path.write_bytes(npy_bytes((CLAIM,))),
    "empty-rows.npy": lambda path: path.write_bytes(npy_bytes((CLAIM, 0))),
    "a.npz": npz,
    "a.lance": lance,
    "a.h5": hdf5,
    "a.zarr": lambda path: pytest.importorskip("zarr").create_array(
        path, shape=(CLAIM,), dtype="f4", chunks=(1024,)
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_header_that_claims_too_many_rows_is_refused(tmp_path, name):
    FILES[name](tmp_path / name)
    with pytest.raises((DataError, ConfigError), match=f"{name}.*(1,125,899,906,842,624|{CLAIM})"):
        stoker.read(tmp_path / name)


def test_constant_columns_may_hold_more_rows_than_bits(tmp_path):
    pq.write_table(pa.table({"x": pa.nulls(1 << 24)}), tmp_path / "a.parquet", 1 << 24, compression="zstd")
    assert len(stoker.read(tmp_path / "a.parquet")) == 1 << 24 > 8 * (tmp_path / "a.parquet").stat().st_size


def test_an_index_beside_a_shard_that_claims_too_many_rows_is_not_used(tmp_path):
    stoker.pack(stoker.from_table({"x": np.arange(5)}), tmp_path)
    index, manifest = tmp_path / "shard-000000.idx", tmp_path / "stoker.json"
    with np.load(index) as stored:
        arrays = {**stored, "blocks": np.array([CLAIM])}
    with open(index, "wb") as out:
        np.savez(out, **arrays)
    described = json.loads(manifest.read_bytes())
    described["shards"]["shard-000000.tar"].update(rows=CLAIM, index_checksum=zlib.crc32(index.read_bytes()))
    manifest.write_text(json.dumps(described))
    assert sorted(row["x"] for row in stoker.read(tmp_path)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("present", [0, 3])
@pytest.mark.parametrize("remote", [False, True])
def test_a_vast_range_of_missing_files_is_refused_before_it_is_expanded(server, monkeypatch, remote, present):
    for number in range(present):
        (server.root / f"s-{number}.tar").touch()
    monkeypatch.delattr(patterns.Braces, "names")
    with pytest.raises(FileNotFoundError, match=r"s-\d+\.tar"):
        stoker.read((server.url("") if remote else f"{server.root}/") + "s-{0..9000000}.tar")
    assert len(server.requests) < 200


def test_a_sampled_name_is_the_one_that_expanding_gives():
    braces = patterns.Braces("{a,b,}/{10..08}-{0..2}.tar", "?{x,y}")
    assert [braces.name(at) for at in range(braces.count)] == braces.names()
    assert braces.names()[3:5] == ["a/09-0.tar?{x,y}", "a/09-1.tar?{x,y}"]
