import gzip
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError
from tfrecord import TFRecordWriter, example_pb2

from stoker.core.errors import DataError, StokerError
from stoker.readers.shards import read_tfrecord
from stoker.sources.shards import example, plain_records
from tests.sources.reading import mutations, read_all, rows_of, source_of
from tests.sources.shards.writers import tfrecord_bytes

KINDS = {"image": "byte", "label": "int", "box": "float", "tokens": "int", "words": "byte", "rare": "float"}
ROWS = [
    {
        "box": [n / 4, 1.0],
        "image": bytes([n]) * (n * 37 % 5000),
        "label": [n, -n, 2**63 - 1][n % 3],
        "rare": 0.5 if n == 77 else None,
        "tokens": list(range(n % 4)),
        "words": [b"", b"w"][: n % 3],
    }
    for n in range(140)
]


def message(row):
    return TFRecordWriter.serialize_tf_example({k: (v, KINDS[k]) for k, v in row.items() if v is not None})


@pytest.fixture(autouse=True, params=["native", "python"])
def kernel(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(example, "_native", lambda: None)
    else:
        pytest.importorskip("stoker._records")


@pytest.fixture
def shard(tmp_path):
    def shard(data):
        (tmp_path / "train.tfrecord-00000-of-00001").write_bytes(data)
        return tmp_path

    return shard


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_examples_become_columns(shard, pack):
    source = source_of(read_tfrecord, shard(pack(tfrecord_bytes(map(message, ROWS)))))
    assert len(source.blocks) > 5
    assert source.schema.field("box").type == pa.list_(pa.float32(), 2)
    assert read_all(source) == ROWS
    assert all(row in ROWS for row in read_all(source, step=3))


def test_the_checksum_is_the_standard_crc32c():
    # The check value of the CRC catalogue, and the vectors of RFC 3720, B.4.
    vectors = {b"123456789": 0xE3069283, bytes(32): 0x8A9136AA, bytes(range(32)): 0x46DD794E, b"": 0}
    for data, expected in vectors.items():
        args = np.frombuffer(b"." + data, np.uint8), np.array([1]), np.array([len(data)])
        assert plain_records.crc32c(*args) == [expected]
        if native := example._native():
            assert native.crc32c(*args) == native.crc32c(*args, portable=True) == [expected]


def test_a_wrong_checksum_or_another_message_fails_its_row_alone(shard):
    # Its only field has the number 3, which neither an Example nor a SequenceExample has.
    messages = [message({"image": b"first"}), message({"image": b"spoilt"}), b"\x1a\x01x"]
    data = tfrecord_bytes([*messages, message({"image": b"last"})]).replace(b"spoilt", b"Spoilt")
    first, spoilt, foreign, last = rows_of(read_tfrecord, shard(data))
    assert (first, last) == ({"image": b"first"}, {"image": b"last"})
    assert spoilt[0].endswith("record 1")
    assert "wrong checksum" in spoilt[1]
    assert "not a tf.train.Example" in foreign[1]


def test_broken_framing_is_refused(shard):
    one = tfrecord_bytes([message(ROWS[1])])
    absurd = struct.pack("<Q", 1 << 62)
    cases = {
        one + one[:5]: "cut short",
        one + one[:-1]: "cut short",
        one + b"\xff" + one[1:]: "record 1: its length has a wrong checksum",
        one + absurd + TFRecordWriter.masked_crc(absurd): "limit of 1 GiB",
        b"some other kind of file": "not a TFRecord",
    }
    for data, mention in cases.items():
        with pytest.raises(DataError, match=mention):
            read_tfrecord(shard(data))


def test_a_feature_of_two_kinds_is_refused_unless_left_out(shard):
    other = TFRecordWriter.serialize_tf_example({"label": (1.5, "float"), "image": (b"b", "byte")})
    folder = shard(tfrecord_bytes([message({"label": 1, "image": b"a"}), other]))
    with pytest.raises(DataError, match=r'feature "label" is float in .* and int64 in'):
        read_tfrecord(folder)
    assert rows_of(read_tfrecord, folder, columns=["image"]) == [{"image": b"a"}, {"image": b"b"}]


def parsed(record):
    features, malformed = example.parse_examples(
        np.frombuffer(record, np.uint8), np.array([0]), np.array([len(record)])
    )
    found = {}
    for feature in (feature for feature in features if len(feature.rows)):
        pairs = feature.values.reshape(-1, 2).tolist() if feature.kind == plain_records.BYTES else None
        found[feature.name] = (
            feature.values.tolist() if pairs is None else [record[a : a + n] for a, n in pairs]
        )
    return None if malformed else found


def test_unusual_encodings_parse_as_in_protobuf():
    def field(number, payload):
        return bytes([number << 3 | 2, len(payload)]) + payload

    def entry(*parts):
        return field(1, field(1, b"".join(parts)))

    name, unpacked = field(1, b"x"), field(2, field(3, b"\x08\x01\x08\x02"))
    floats = field(2, field(2, b"\x0d" + struct.pack("<f", 1.5)))
    for record in (
        entry(unpacked, name),
        entry(name, floats),
        entry(name, unpacked, unpacked),
        entry(name, unpacked, floats),
        entry(name, floats) + entry(name, unpacked),
    ):
        feature = example_pb2.Example.FromString(record).features.feature["x"]
        assert parsed(record) == {b"x": list(getattr(feature, feature.WhichOneof("kind")).value)}


def test_damaged_messages_never_give_values_that_protobuf_does_not():
    agreed = 0
    sound = example_pb2.Example.FromString(message(ROWS[2])).SerializeToString(deterministic=True)
    for record in mutations(sound, seed=4, count=1500):
        found = parsed(record)
        try:
            expected = example_pb2.Example.FromString(record).features.feature
        except DecodeError:
            continue
        for name, feature in expected.items() if found is not None else ():
            if kind := feature.WhichOneof("kind"):
                np.testing.assert_equal(found[name.encode()], list(getattr(feature, kind).value))
                agreed += 1
    assert agreed > 100


def test_damaged_files_give_right_rows_faults_or_a_refusal(shard):
    outcomes = set()
    for data in mutations(tfrecord_bytes(message({"image": b"x" * 40}) for _ in range(4)), seed=5, count=80):
        try:
            rows = rows_of(read_tfrecord, shard(data))
        except StokerError:
            continue
        outcomes |= {"fault" if isinstance(row, tuple) else row["image"] for row in rows}
    assert outcomes == {"fault", b"x" * 40}
