"""Indexes and unpacked copies outlive the program that wrote them: a change needs a new format version."""

import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from stoker.readers.shards import read_recordio, read_tar, read_tfrecord
from stoker.readers.text import read_csv, read_json, read_jsonl, read_text
from stoker.sources import contents
from stoker.sources.shards import recordio, tar_index, tfrecord
from stoker.sources.text import csv, json_array, jsonl, plain
from stoker.storage import StorageOptions, open_file, unpacked, zips
from tests.sources.reading import read_all, source_of
from tests.sources.shards.writers import recordio_bytes, tar_bytes, tfrecord_bytes
from tests.storage.faulty_http import server  # noqa: F401

GOLDEN = Path(__file__).parent / "golden"
EXAMPLE = bytes.fromhex("0a0c0a0a0a016e12051a030a0107")
SAMPLES = {
    "csv": (csv, read_csv, b'Title\n\na;b;c\n1;1,5;"x\ny"\n\n-2;3;007\n'),
    "jsonl": (jsonl, read_jsonl, b'{"a": 1, "b": [0.5]}\n{"c": {"d": "x"}}\n'),
    "json": (json_array, read_json, b'[{"a": 1},\n {"b": {"c": "x"}}]'),
    "text": (plain, read_text, b"one\r\n\ntwo"),
    "tar": (tar_index, read_tar, tar_bytes({"a.jpg": b"j", "b.jpg": b"jj", "a.cls": b"1"})),
    "tfrecord": (tfrecord, read_tfrecord, tfrecord_bytes([EXAMPLE, EXAMPLE])),
    "recordio": (recordio, read_recordio, recordio_bytes([(1, b"jpeg"), (2, b"jpg")])),
}


def described(source):
    return {"fingerprint": source.fingerprint, "index": as_json(source.parts[0].index)}


def as_json(index):
    values = {k: [v.dtype.str, v.tolist()] if isinstance(v, np.ndarray) else v for k, v in index.items()}
    return json.loads(json.dumps(values, default=bytes.decode))


@pytest.mark.parametrize("kind", SAMPLES)
def test_an_index_is_built_once_and_keeps_its_format(tmp_path, monkeypatch, kind):
    module, reader, data = SAMPLES[kind]
    (tmp_path / "data").write_bytes(data)
    golden = json.loads((GOLDEN / f"{kind}-index-{module.INDEX_VERSION}.json").read_text())
    built = source_of(reader, tmp_path / "data")
    assert described(built) == golden
    monkeypatch.setattr(contents.Contents, "chunks", None)
    cached = source_of(reader, tmp_path / "data")
    assert described(cached) == golden
    assert read_all(cached) == read_all(built)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_a_newer_index_keeps_the_fingerprint_of_version_1(tmp_path, kind):
    _, reader, data = SAMPLES[kind]
    (tmp_path / "data").write_bytes(data)
    golden = json.loads((GOLDEN / f"{kind}-index-1.json").read_text())
    assert source_of(reader, tmp_path / "data").fingerprint == golden["fingerprint"]


def test_the_index_of_an_archive_keeps_its_format(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("b/2.jpg", "two")
        archive.writestr("a.txt", "one")
    golden = json.loads((GOLDEN / f"zip-index-{zips.INDEX_VERSION}.json").read_text())
    assert as_json(zips._index(open_file(tmp_path / "a.zip", StorageOptions()))) == golden


def test_an_unpacked_copy_of_version_1_is_read():
    head = b"stoker unpacked 1\n" + b"0" * 32
    frames = unpacked.read_copy(GOLDEN / "unpacked-1.golden", head, [0, 9])
    assert [bytes(frame) for frame in frames] == [b"frame 0", b"frame 9"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", SAMPLES)
def test_remote_files_give_the_local_rows_and_fingerprint(server, kind, pack):  # noqa: F811
    pytest.importorskip("obstore")
    _, reader, data = SAMPLES[kind]
    (server.root / "data").write_bytes(pack(data))
    server.fail("data", "503")
    remote, local = source_of(reader, server.url("data")), source_of(reader, server.root / "data")
    assert read_all(remote) == read_all(local)
    assert remote.fingerprint == local.fingerprint
    remote.release()


def test_a_remote_shard_takes_no_request_per_header_and_an_epoch_fetches_it_once(server):  # noqa: F811
    pytest.importorskip("obstore")
    data = tar_bytes(
        {f"{n}.{end}": bytes(size) for n in range(200) for end, size in (("jpg", 50_000), ("x", 1))}
    )
    (server.root / "a.tar").write_bytes(data)
    source = source_of(read_tar, server.url("a.tar"))
    assert len(server.requests) < 20
    server.take_count()
    assert len(read_all(source)) == 200
    assert server.take_count() <= len(data)
    source.release()
