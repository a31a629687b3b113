import gzip
import io
import os
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset

from stoker.core.errors import ConfigError, DataError, StokerError
from stoker.readers.shards import read_tar
from stoker.sources.shards import members, tar
from stoker.sources.shards.common import cut_out
from stoker.storage import File
from tests.sources.reading import mutations, read_all, rows_of, source_of
from tests.sources.shards.writers import tar_bytes


@pytest.fixture
def shard(tmp_path):
    def shard(content, name="a.tar"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else tar_bytes(content))
        return tmp_path / name

    return shard


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def as_webdataset_reads(path):
    def value(name, data):
        if name.endswith(".gz"):
            name, data = name[:-3], gzip.decompress(data)
        return webdataset.autodecode.basichandlers(name, data) if name in ("cls", "txt", "json") else data

    samples = webdataset.WebDataset(str(path), shardshuffle=False)
    return [{k: value(k, v) for k, v in s.items() if k not in ("__url__", "__local_path__")} for s in samples]


def test_public_shards_read_as_in_webdataset(public_data):
    for name in ("compressed.tar", "mpdata.tar", "sample.tgz"):
        expected = as_webdataset_reads(public_data / "webdataset" / name)
        assert expected
        assert rows_of(read_tar, public_data / "webdataset" / name) == expected


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_what_webdataset_writes_reads_as_in_webdataset(tmp_path, name):
    rng = np.random.default_rng(0)
    with webdataset.TarWriter(str(tmp_path / name)) as writer:
        for n in range(60):
            image = rng.bytes(int(rng.choice([0, 1, 512, 700, 90_000])))
            sample = {"jpg": image, "seg.png": b"m", "cls": n - 5, "txt": f"é{n}", "json": {"n": [n]}}
            writer.write({"__key__": f"v1.0/{n}", **sample})
    source, expected = source_of(read_tar, tmp_path), as_webdataset_reads(tmp_path / name)
    assert len(source.blocks) > 5
    assert read_all(source) == expected
    assert all(row in expected for row in read_all(source, step=2))


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_key_runs_to_the_first_dot_of_the_base_name(shard, form):
    long = "földer.v2/" * 12 + "x"
    junk = ["._a.jpg", "d.1/._b.jpg", "__MACOSX/c.jpg", ".DS_Store", "README", "__meta__/m.json"]
    names = ["./a.JPG", "a.seg.png", "d.1/b.jpg", f"{long}.jpg", "../up.jpg", *junk]
    rows = rows_of(read_tar, shard(tar_bytes({name: name.encode() for name in names}, form)))
    assert rows == [
        {"__key__": "a", "jpg": b"./a.JPG", "seg.png": b"a.seg.png"},
        *(
            {"__key__": key, "jpg": f"{key}.jpg".encode(), "seg.png": None}
            for key in ("d.1/b", long, "../up")
        ),
    ]


@pytest.mark.skipif(not shutil.which("tar") or os.uname().sysname != "Linux", reason="needs GNU tar")
@pytest.mark.parametrize("form", ["gnu", "posix", "ustar", "v7"])
def test_gnu_tar_archives_with_links_give_every_sample(tmp_path, form):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.bin").write_bytes(b"first")
    os.link(folder / "a.bin", folder / "b.bin")
    (folder / "c.bin").symlink_to("a.bin")
    (folder / "d.bin").symlink_to("/nowhere")
    with open(folder / "e.bin", "wb") as holes:
        for at in range(8):
            holes.seek(at << 16)
            holes.write(b"x")
    (folder / "f.bin").write_bytes(b"last")
    sparse = ["--sparse"] if form in ("gnu", "posix") else []
    subprocess.run(
        ["tar", "cf", "a.tar", f"--format={form}", "--sort=name", *sparse, "-Cin", "."],
        cwd=tmp_path,
        check=True,
    )
    a, b, c, d, e, f = rows_of(read_tar, tmp_path / "a.tar", columns=["bin"])
    assert (a, b, c, f) == ({"bin": b"first"},) * 3 + ({"bin": b"last"},)
    assert d[0].endswith('a.tar, sample "d"')
    assert "--dereference" in d[1]
    assert "--sparse" in e[1] if isinstance(e, tuple) else e["bin"] == (folder / "e.bin").read_bytes()


def test_members_apart_are_grouped_and_missing_ones_are_none(shard):
    images = {f"{n}.jpg": bytes([n]) * 3000 for n in range(20)}
    labels = {f"{n}.cls": b" %d\n" % n for n in reversed(range(1, 20))}
    rows = rows_of(read_tar, shard(images | labels))
    assert rows == [{"__key__": str(n), "jpg": bytes([n]) * 3000, "cls": n or None} for n in range(20)]


def test_joined_archives_and_repeated_keys_lose_no_sample(shard):
    rows = rows_of(read_tar, shard(tar_bytes({"a.txt": b"1"}) + tar_bytes({"a.txt": b"2"})))
    assert [row["txt"] for row in rows] == ["1", "2"]


def test_columns_take_the_first_member_that_exists(shard, tmp_path):
    shard({"a.png": b"p", "a.jpg": b"j", "a.cls": b"1", "b.png": b"q"}, "1.tar")
    shard({}, "2.tar")
    shard({"c.txt": b"t"}, "3.tar")
    rows = rows_of(read_tar, tmp_path, columns={"image": "jpg;webp;png", "id": "__key__"})
    assert rows == [{"image": b"j", "id": "a"}, {"image": b"q", "id": "b"}, {"image": None, "id": "c"}]
    with pytest.raises(ConfigError, match='no column "jpeg"'):
        read_tar(tmp_path, columns=["jpeg"])
    with pytest.raises(ConfigError, match="differ in type"):
        read_tar(tmp_path, columns={"x": "jpg;cls"})


def test_a_block_of_images_is_one_read_and_labels_alone_skip_the_images(shard, monkeypatch):
    monkeypatch.setattr("stoker.sources.shards.common.BLOCK_BYTES", 1 << 21)
    content = {f"{n}.{end}": data for n in range(10) for end, data in (("jpg", bytes(50_000)), ("cls", b"1"))}
    source, reads, real = source_of(read_tar, shard(content)), [], File.read_ranges
    monkeypatch.setattr(File, "read_ranges", lambda file, *r: reads.append(r[1]) or real(file, *r))
    source.read(0, np.arange(10), ["jpg", "cls"])
    source.read(0, np.arange(10), ["cls"])
    assert [len(lengths) for lengths in reads] == [1, 10]
    assert reads[1].sum() == 10 * 1024


def test_arrays_keep_their_values(shard):
    arrays = [np.arange(6, dtype=">i4").reshape(2, 3).T, np.float16(2), np.zeros((0, 2), bool)]
    rows = rows_of(read_tar, shard({f"{n}.npy": npy(array) for n, array in enumerate(arrays)}))
    for row, array in zip(rows, arrays, strict=True):
        np.testing.assert_array_equal(row["npy"], array)
        assert row["npy"].dtype == array.dtype.newbyteorder("=")


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(shard, tmp_path):
    trap = Trap(tmp_path / "sprung")
    pickled, objects = rows_of(read_tar, shard({"a.pyd": pickle.dumps(trap), "b.npy": npy(np.array([trap]))}))
    assert pickled["pyd"] == pickle.dumps(trap)
    assert "never unpickles" in objects[1]
    assert not os.path.exists(trap.path)


@pytest.mark.parametrize(
    ("suffix", "good", "bad", "cause"),
    [
        ("cls", b"1", b"cat", "not int64"),
        ("txt", b"x", b"\xff", "not large_string"),
        ("json", b"1", b"[" * 100_000, "cannot be read"),
        ("npy", npy(np.zeros(1)), npy(np.zeros(1)).replace(b"(1,), }    ", b"(99999,), }"), "its shape"),
        ("txt.gz", gzip.compress(b"x"), gzip.compress(bytes(2 << 20)), "limit of 1 MiB"),
        ("bin", b"x", bytes(200_001), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_member_fails_its_row_alone(shard, monkeypatch, suffix, good, bad, cause):
    monkeypatch.setattr(members, "LARGEST_UNPACKED", 1 << 20)
    monkeypatch.setattr(tar, "LARGEST_RECORD", 200_000)
    a, b, c = rows_of(read_tar, shard({f"a.{suffix}": good, f"b.{suffix}": bad, f"c.{suffix}": good}))
    assert a[suffix] == c[suffix] is not None
    assert b[0].endswith('sample "b"')
    assert cause in b[1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_tar_cut_anywhere_is_refused(shard, pack):
    whole = tar_bytes({"a.jpg": bytes(1024), "b" * 200 + ".jpg": b"x"})
    for size in range(0, 7 * 512 + 1, 256):
        with pytest.raises(DataError, match=r"cut short|not a tar"):
            read_tar(shard(pack(whole[:size])))
    assert len(rows_of(read_tar, shard(pack(whole[: 8 * 512])))) == 2


def test_a_damaged_header_or_an_absurd_claim_is_refused(shard):
    whole = tar_bytes({"a.jpg": b"x", "b.jpg": b"y"})
    with pytest.raises(DataError, match="damaged header at byte 1,024"):
        read_tar(shard(whole.replace(b"b.jpg", b"c.jpg")))
    for kind, mention in ((tarfile.REGTYPE, "cut short"), (tarfile.XHDTYPE, "limit of 1 MiB")):
        info = tarfile.TarInfo("a.jpg")
        info.size, info.type = 1 << 50, kind
        with pytest.raises(DataError, match=mention):
            read_tar(shard(info.tobuf(tarfile.GNU_FORMAT) + bytes(2048)))


def test_fingerprints_follow_the_data_not_the_place(shard):
    one, copy, other = (
        source_of(read_tar, shard({"a.bin": data}, f"{n}.tar")) for n, data in enumerate([b"1", b"1", b"2"])
    )
    assert one.fingerprint == copy.fingerprint != other.fingerprint
    assert read_all(pickle.loads(pickle.dumps(one))) == [{"__key__": "a", "bin": b"1"}]


def test_damaged_shards_give_rows_faults_or_a_refusal(shard):
    content = {"é.npy": npy(np.arange(3)), "é.cls": b"1", "b.txt.gz": gzip.compress(b"x", mtime=0)}
    outcomes = set()
    for data in mutations(tar_bytes(content, tarfile.PAX_FORMAT)[:5632], seed=3, count=200):
        try:
            outcomes.add(len(rows_of(read_tar, shard(data))))
        except StokerError:
            outcomes.add("refused")
    assert outcomes >= {2, "refused"}


@pytest.mark.parametrize("most", [100, 100_000])
@pytest.mark.parametrize("native", [True, False])
def test_small_and_large_values_are_cut_out_whole(monkeypatch, most, native):
    if not native:
        monkeypatch.setattr("stoker.storage.binary._concatenate", np.concatenate)
    random = np.random.default_rng(0)
    data = random.integers(0, 256, 20 * most, np.uint8)
    starts, sizes = random.permutation(20) * most, np.append(0, random.integers(0, most, 19))
    expected = [data[start : start + size].tobytes() for start, size in zip(starts, sizes, strict=True)]
    assert cut_out(data, starts, sizes).to_pylist() == expected
