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
from stoker.readers.detect import format_of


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
        ("yes/1.wav no/1.wav", "files", 2),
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
    make(tmp_path, "two/a.csv two/b.jsonl a.wav")
    with pytest.raises(ConfigError, match="read_csv or read_jsonl"):
        stoker.read(tmp_path / "two")
    with pytest.raises(ConfigError, match="read_files"):
        stoker.read(tmp_path / "a.wav")
    with pytest.raises(ConfigError, match='read_csv, which has no option "split"'):
        stoker.read(tmp_path / "two/a.csv", split="train")
    with pytest.raises(FileNotFoundError):
        stoker.read(tmp_path / "nothing")
