import gzip
import struct
import zipfile

import numpy as np
import pytest

import stoker
from stoker.sources.tokens import source

TOKENS = np.random.default_rng(0).integers(0, 50_000, 5000)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 2000)


def rows_of(dataset, **options):
    rows = []
    with stoker.Loader(
        dataset.ragged("input_ids"), 7, **{"num_workers": 0, "output": "numpy", **options}
    ) as loader:
        for batch in loader:
            values, offsets = batch["input_ids"]
            assert values.dtype == np.int64
            rows += [row.tolist() for row in np.split(values, offsets[1:-1])]
    return rows


def stretches(tokens, length, stride=None):
    return [tokens[at : at + length].tolist() for at in range(0, len(tokens) - length + 1, stride or length)]


def write_llmc(path, magic=20240520, dtype="<u2"):
    path.write_bytes(struct.pack("<3i1012x", magic, 1, len(TOKENS)) + TOKENS.astype(dtype).tobytes())
    return path


def write_megatron(stem, documents, dtype="<u2", *, ends_documents=True):
    """Each document is a list of sequences, as with Megatron's --split-sentences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    edges = np.cumsum([0, *map(len, documents if ends_documents else ())])
    stem.with_suffix(".bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences))
    with open(stem.with_suffix(".idx"), "wb") as index:
        index.write(b"MMIDIDX\x00\x00" + struct.pack("<Q", 1) + bytes([{"<u2": 8, "<i4": 4}[dtype]]))
        index.write(struct.pack("<QQ", len(sequences), len(edges)))
        index.write(np.array([len(sequence) for sequence in sequences], "<i4").tobytes())
        index.write(np.cumsum([0, *(sequence.nbytes for sequence in sequences)])[:-1].astype("<i8").tobytes())
        index.write(edges.astype("<i8").tobytes())
    return [[token for sequence in document for token in sequence] for document in documents]


def random_documents(count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        [rng.integers(1, 50_000, rng.integers(20)).tolist() for _ in range(rng.integers(4))]
        for _ in range(count)
    ]


@pytest.mark.parametrize(("length", "stride"), [(16, None), (17, 16), (8, 50), (1025, 300)])
def test_rows_are_stretches_of_each_file_in_turn(tmp_path, length, stride):
    parts = [TOKENS[:3001], TOKENS[3001:3005], TOKENS[3005:]]
    for number, part in enumerate(parts):
        part.astype("<u2").tofile(tmp_path / f"{number}.bin")
    (tmp_path / "meta.pkl").write_bytes(b"notes")
    expected = [row for part in parts for row in stretches(part, length, stride)]
    assert rows_of(stoker.read_tokens(tmp_path, length, stride, "uint16")) == expected
    found = stoker.read(tmp_path, length=length, stride=stride, dtype=np.uint16)
    shuffled = rows_of(found, shuffle=True, num_workers=2)
    assert shuffled != expected
    assert sorted(shuffled) == sorted(expected)


def test_headers_are_recognised_or_skipped(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS.astype(">i4"))
    np.save(tmp_path / "rows.npy", TOKENS.reshape(-1, 10))
    (tmp_path / "other.dat").write_bytes(b"1234567" + TOKENS.astype("<u4").tobytes())
    TOKENS.astype("<u2").tofile(tmp_path / "raw.npy")
    for dataset in [
        stoker.read(write_llmc(tmp_path / "gpt2.bin"), length=10),
        stoker.read_tokens(write_llmc(tmp_path / "llama.bin", 20240801, "<u4"), 10),
        stoker.read_tokens(write_llmc(tmp_path / "wide.bin", dtype="<u4"), 10),
        stoker.read(tmp_path / "a.npy", length=10),
        stoker.read_tokens(tmp_path / "rows.npy"),
        stoker.read_tokens(tmp_path / "raw.npy", 10, dtype="uint16"),
        stoker.read_tokens(tmp_path / "other.dat", 10, dtype="uint32", offset=7),
    ]:
        assert rows_of(dataset) == stretches(TOKENS, 10)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_a_type_that_nothing_states_is_told_from_the_values_with_a_warning(tmp_path, dtype):
    TOKENS.astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.warns(RuntimeWarning, match=f'dtype="{dtype}"'):
        assert rows_of(stoker.read_tokens(tmp_path, 100)) == stretches(TOKENS, 100)


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_megatrons_files_give_a_row_for_each_document(tmp_path, dtype):
    first = write_megatron(tmp_path / "a", [[], *random_documents(90), []], dtype)
    expected = first + write_megatron(tmp_path / "b", random_documents(40, 1), dtype)
    dataset = stoker.read(tmp_path)
    assert rows_of(dataset) == rows_of(stoker.read(tmp_path / "*")) == expected
    assert sorted(rows_of(dataset, shuffle=True, shuffle_window=30, num_workers=2)) == sorted(expected)
    assert rows_of(dataset.take([3, 50, 51, 100])) == [expected[at] for at in (3, 50, 51, 100)]
    assert rows_of(stoker.read(tmp_path / "a.bin")) == rows_of(stoker.read(tmp_path / "a.idx")) == first
    assert rows_of(stoker.read_tokens(tmp_path / "a")) == first
    assert rows_of(stoker.read_tokens(tmp_path / "a", 9)) == stretches(np.concatenate(first).astype(int), 9)
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for name in ("a.bin", "a.idx"):
            archive.write(tmp_path / name, name)
    assert rows_of(stoker.read(tmp_path / "both.zip")) == first


def test_sequences_are_rows_where_the_writer_ended_no_document(tmp_path):
    write_megatron(tmp_path / "a", [[[1, 2], [3]]], ends_documents=False)
    assert rows_of(stoker.read(tmp_path)) == [[1, 2], [3]]


def test_megatrons_documents_are_packed_by_the_lengths_in_their_index(tmp_path, monkeypatch):
    documents = write_megatron(tmp_path / "a", random_documents(90))
    packed = stoker.read(tmp_path).pack_tokens("input_ids", 64, method="concat")
    with monkeypatch.context() as patch:
        patch.delattr(source.DocumentSource, "read")
        assert len(packed) == -(-sum(map(len, documents)) // 64)
    assert [t for row in rows_of(packed) for t in row if t] == [t for one in documents for t in one]


def test_a_checkpoint_knows_the_length_and_the_stride(tmp_path):
    path = write_llmc(tmp_path / "a.bin")
    state = stoker.Loader(stoker.read_tokens(path, 2000), 1).state_dict()
    stoker.Loader(stoker.read_tokens(write_llmc(tmp_path / "copy.bin"), 2000), 1).load_state_dict(state)
    with pytest.raises(stoker.ConfigError):
        stoker.Loader(stoker.read_tokens(path, 2000, 1999), 1).load_state_dict(state)


def test_damage_is_a_data_error_that_names_the_file(tmp_path):
    def cut(path, count):
        path.write_bytes(path.read_bytes()[:-count])

    cut(write_llmc(tmp_path / "llmc.bin"), 2)
    (tmp_path / "odd.bin").write_bytes(b"abc")
    np.save(tmp_path / "floats.npy", np.zeros(9))
    for stem in ("data", "index"):
        write_megatron(tmp_path / stem, random_documents(9))
    cut(tmp_path / "data.bin", 2)
    cut(tmp_path / "index.idx", 8)
    for name, message in [
        ("llmc.bin", "llmc.bin: .*claims 5,000 tokens"),
        ("odd.bin", "odd.bin: .*no whole number of uint16"),
        ("floats.npy", "floats.npy: it holds float64"),
        ("data.bin", "data.idx: .*that file has"),
        ("index.bin", "index.idx: .*claims"),
    ]:
        with pytest.raises(stoker.DataError, match=message):
            stoker.read_tokens(tmp_path / name, 1)


def test_an_index_with_any_byte_changed_is_a_data_error(tmp_path):
    write_megatron(tmp_path / "a", [[[1, 2], [3]], [[4]], [[5, 6, 7]]])
    whole = (tmp_path / "a.idx").read_bytes()
    for at in range(9, len(whole)):
        (tmp_path / "a.idx").write_bytes(whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :])
        with pytest.raises(stoker.DataError, match=r"a\.idx"):
            rows_of(stoker.read_tokens(tmp_path))


def test_arguments_that_cannot_work_are_refused(tmp_path):
    path = write_llmc(tmp_path / "a.bin")
    for options, message in [
        ({}, "pass the length of a row"),
        ({"length": 0}, "length=0"),
        ({"length": 9, "stride": 1.5}, "stride=1.5"),
        ({"length": 9, "offset": -1}, "offset=-1"),
        ({"length": 9, "dtype": "float32"}, "integer types"),
        ({"length": 9, "dtype": "uint32"}, "are uint16, not uint32"),
        ({"length": 9999}, "no file has 9,999 tokens"),
    ]:
        with pytest.raises(stoker.ConfigError, match=message):
            stoker.read(path, **options)
    write_llmc(tmp_path / "b.bin", 20240801, "<u4")
    with pytest.raises(stoker.DataError, match=r"uint16 in .*a\.bin but uint32"):
        stoker.read_tokens(tmp_path, 9)


def test_compressed_bytes_are_not_taken_for_tokens(tmp_path):
    tokens = np.arange(16, dtype=np.uint16)
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(tokens.tobytes()))
    np.savez(tmp_path / "a.npz", tokens)
    for name, kind in (("a.bin.gz", "gzip"), ("a.npz", "zip")):
        with pytest.raises(stoker.DataError, match=f"{name}: it starts as a {kind} file"):
            stoker.read_tokens(tmp_path / name, 4, dtype="uint16")
    np.array([0x8B1F, 8, 1, 2], np.uint16).tofile(tmp_path / "b.bin")
    [row] = stoker.read_tokens(tmp_path / "b.bin", 4, dtype="uint16", offset=0)
    assert row["input_ids"].tolist() == [0x8B1F, 8, 1, 2]
