import bz2
import gzip
import io
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import ConfigError
from stoker.readers.detect import detect
from tests.sources.shards.writers import recordio_bytes, tfrecord_bytes


def format_of(path):
    return detect(path)[0]


def written(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def write_tar(out):
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name in ("a.txt", "b.txt"):
            archive.addfile(tarfile.TarInfo(name))


def write_arrow(out):
    with pa.ipc.new_stream(out, pa.schema([("a", pa.int64())])) as writer:
        writer.write_table(pa.table({"a": [1, 2]}))


#: A tf.train.Example whose feature "a" is the int64 1.
EXAMPLE = b"\n\x0c\n\n\n\x01a\x12\x05\x1a\x03\n\x01\x01"
#: Each table has two rows.
CONTENTS = {
    "parquet": lambda: written(lambda out: pq.write_table(pa.table({"a": [1, 2]}), out)),
    "arrow": lambda: written(write_arrow),
    "npy": lambda: written(lambda out: np.save(out, np.arange(2))),
    "npz": lambda: written(lambda out: np.savez(out, a=np.arange(2))),
    "tar": lambda: written(write_tar),
    "tgz": lambda: gzip.compress(written(write_tar)),
    "csv": lambda: b"a,b\n1,2\n3,4\n",
    "csv.gz": lambda: gzip.compress(b"a,b\n1,2\n3,4\n"),
    "jsonl": lambda: b'\xef\xbb\xbf{"a": 1}\n{"a": 2}\n',
    "jsonl.gz": lambda: gzip.compress(CONTENTS["jsonl"]()),
    "tfrecord": lambda: tfrecord_bytes([EXAMPLE] * 2),
    "tfrecord.bz2": lambda: bz2.compress(CONTENTS["tfrecord"]()),
    "rec": lambda: recordio_bytes([(1.0, b"image")] * 2),
    "rec.gz": lambda: gzip.compress(CONTENTS["rec"]()),
    "jpg": lambda: b"\xff\xd8\xff\xe0",
    "wav": lambda: b"RIFF\0\0\0\0WAVE",
    "txt": lambda: b"A fine film, I thought.\n",
}


def make(root, files):
    """`name=kind` gives a file the contents of another kind."""
    for file in files.split():
        name, _, kind = file.partition("=")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(CONTENTS.get(kind or name.partition(".")[2], lambda: b"{}")())
    return root


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        *[(f"a.{kind}", kind) for kind in ("parquet", "arrow", "tar", "csv", "jsonl")],
        *[
            (f"{name}={kind}", kind)
            for kind in ("parquet", "arrow", "tar", "csv", "jsonl")
            for name in ("part", "a.txt")
        ],
        ("a.npy", "numpy"),
        ("a.npz", "numpy"),
        ("a.tgz", "tar"),
        ("a.tar.gz=tgz", "tar"),
        ("a.CSV.gz=csv.gz", "csv"),
        ("a.json=jsonl", "jsonl"),
        ("a.csv=parquet", "parquet"),
    ],
)
def test_a_file_is_told_by_its_bytes_and_its_name(tmp_path, file, expected):
    path = make(tmp_path, file) / file.partition("=")[0]
    assert (format_of(path), len(stoker.read(path))) == (expected, 2)


@pytest.mark.parametrize(
    ("files", "expected", "rows"),
    [
        ("1.jpg labels.csv README.md", "images", 1),
        ("1.jpg 2.jpg train.csv", "images", 2),
        ("1.jpg 1.txt 1.json 1.xml 2.jpg 2.txt 2.json 2.xml metadata.parquet", "images", 2),
        ("a.csv plot.jpg", "csv", 2),
        ("data/a.parquet figure.jpg other.jpg dataset_infos.json stats.csv .gitattributes", "parquet", 2),
        ("part-0=parquet part-1=parquet _SUCCESS", "parquet", 4),
        ("0.tar 0.idx 0.parquet 0_stats.json 1.tar 1.idx 1.parquet", "tar", 4),
        ("a.txt=csv b.txt=csv README.txt", "csv", 4),
        ("a.json=jsonl b.json=jsonl", "jsonl", 4),
        ("metadata.csv", "csv", 2),
        ("pos/1.txt neg/1.txt", "files", 2),
        ("yes/1.wav no/1.wav", "audio", 2),
        ("yes/1.mid=wav no/1.mid=wav", "files", 2),
    ],
)
def test_a_folder_is_told_by_its_data_and_not_by_what_lies_beside_it(tmp_path, files, expected, rows):
    assert (format_of(make(tmp_path, files)), len(stoker.read(tmp_path))) == (expected, rows)


def test_folders_that_other_libraries_saved(tmp_path):
    datasets, lance = pytest.importorskip("datasets"), pytest.importorskip("lance")
    part = datasets.Dataset.from_dict({"a": [1, 2]})
    datasets.DatasetDict(train=part, test=part).save_to_disk(tmp_path / "saved")
    lance.write_dataset(pa.table({"a": [1, 2]}), tmp_path / "vectors")
    assert (format_of(tmp_path / "saved"), format_of(tmp_path / "vectors")) == ("arrow", "lance")
    assert len(stoker.read(tmp_path / "saved", split="test")) == len(stoker.read(tmp_path / "vectors")) == 2


def test_public_files_are_told_even_without_their_names(public_data, tmp_path):
    for folder, expected in {
        "arrow": "arrow",
        "parquet": "parquet",
        "webdataset": "tar",
        "tables": "csv",
        "exif": "images",
    }.items():
        paths = [
            path for path in (public_data / folder).rglob("*.*") if path.stem not in ("LICENSE", "README")
        ]
        assert paths
        for path in paths:
            shutil.copy(path, tmp_path / "data")
            assert format_of(tmp_path / "data") == ("csv" if path.suffix == ".csv" else expected), path


def test_what_is_ambiguous_or_unknown_is_refused(tmp_path):
    make(tmp_path, "two/a.csv two/b.jsonl a.mid=wav")
    with pytest.raises(ConfigError, match="read_csv or read_jsonl"):
        stoker.read(tmp_path / "two")
    with pytest.raises(ConfigError, match="read_files"):
        stoker.read(tmp_path / "a.mid")
    with pytest.raises(ConfigError, match='read_csv, which has no option "split"'):
        stoker.read(tmp_path / "two/a.csv", split="train")
    with pytest.raises(FileNotFoundError):
        stoker.read(tmp_path / "nothing")


@pytest.mark.parametrize(
    "files",
    [
        "a.parquet b.parquet.gzip=parquet",
        "a.parquet.snappy=parquet b.PARQUET.zstd=parquet",
        "a.tar b.tar.gzip=tgz",
        "shard-0=tar shard-1=tar",
        "a.tfrecord b.TFRECORD=tfrecord",
        "a.tfrecord.bz2 b.tfrecord",
        "a.rec b.rec.gz",
        "a.data=csv b.data=csv",
        "a.tab=csv b.psv=csv",
        "part-0=csv part-1=csv _SUCCESS",
        "part-0=jsonl part-1.gz=jsonl.gz",
        "a.txt=jsonl b.txt=jsonl",
        "a.jsonl b.jsonlines=jsonl",
    ],
)
def test_the_reader_takes_every_file_by_which_a_folder_was_told(tmp_path, files):
    assert len(stoker.read(make(tmp_path, files))) == 4


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet", "arrow", "npy", "tar", "tfrecord", "rec"])
@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 9\n", "lfs pull"),
        (b"\n<!DOCTYPE html>\n<html>\n<body>Sign in</body>\n</html>\n", "an HTML page"),
    ],
    ids=["lfs", "html"],
)
def test_a_failed_download_is_named_for_what_it_is(tmp_path, extension, stored, cause):
    (make(tmp_path, f"a.{extension}") / f"b.{extension}").write_bytes(stored)
    for path in (tmp_path, tmp_path / f"b.{extension}"):
        with pytest.raises(stoker.DataError, match=rf"b\.{extension} is .*{cause}"):
            stoker.read(path)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "npy"])
def test_a_table_that_was_gzipped_whole_is_not_called_damaged(tmp_path, kind):
    (tmp_path / f"a.{kind}.gz").write_bytes(gzip.compress(CONTENTS[kind]()))
    with pytest.raises(stoker.DataError, match=r"gzip\. Unpack it"):
        stoker.read(tmp_path / f"a.{kind}.gz")


@pytest.mark.filterwarnings("error:stoker")
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "arrow", "npy", "tar", "tfrecord", "rec"])
def test_splits_that_are_read_as_one_get_a_warning_unless_each_was_named(tmp_path, kind):
    make(tmp_path, f"data/train-0.{kind} data/validation-0.{kind}")
    with pytest.warns(RuntimeWarning, match=r"train-0.*validation-0.*different splits"):
        assert len(stoker.read(tmp_path)) == 4
    assert len(stoker.read(tmp_path / "**/train*")) == 2
    assert len(stoker.read(sorted(tmp_path.glob("data/*")))) == 4


@pytest.mark.filterwarnings("error:stoker")
@pytest.mark.parametrize("files", ["trains.csv latest.csv", "train/a.csv train/test-rig.csv"])
def test_other_names_are_not_taken_for_splits(tmp_path, files):
    assert len(stoker.read(make(tmp_path, files))) == 4


def test_photos_that_need_a_plugin_are_not_left_out_in_silence(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"1 photo.*cat/2\.HEIC"):
        assert len(stoker.read(make(tmp_path, "cat/1.jpg cat/2.HEIC dog/1.jpg"))) == 2
