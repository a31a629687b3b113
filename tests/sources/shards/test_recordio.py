import gzip
import struct

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.core.errors import DataError, StokerError
from stoker.readers.shards import read_recordio
from tests.sources.reading import mutations, read_all, rows_of, source_of
from tests.sources.shards.writers import RECORDIO_MAGIC, recordio_bytes

MAGIC_AS_LABEL = struct.unpack("<f", RECORDIO_MAGIC)[0]
IMAGES = st.lists(st.sampled_from([RECORDIO_MAGIC, b"x", b"four", bytes(3000)]), min_size=1, max_size=5)


@pytest.fixture
def shard(tmp_path):
    def shard(data):
        (tmp_path / "train.rec").write_bytes(data)
        (tmp_path / "train.idx").write_text("0\t0\n")
        return tmp_path

    return shard


@given(
    st.lists(st.tuples(st.sampled_from([2.0, MAGIC_AS_LABEL]), IMAGES.map(b"".join)), min_size=1, max_size=8),
    st.booleans(),
    st.sampled_from([bytes, gzip.compress]),
)
def test_records_that_the_writer_split_are_joined_again(shard, records, two_labels, pack):
    records = [([label, 0.5] if two_labels else label, image) for label, image in records]
    source = source_of(read_recordio, shard(pack(recordio_bytes(records))))
    expected = [{"image": image, "label": label} for label, image in records]
    assert read_all(source) == expected
    assert all(row in expected for row in read_all(source, step=2))


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        ([0, 999], pa.int64()),
        ([0, 0.5], pa.float32()),
        ([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        ([[1, 2], [3, 4, 5]], pa.large_list(pa.float32())),
    ],
)
def test_labels_take_the_type_that_fits_them_all(shard, labels, kind):
    # The first record is a table of identities, as face datasets have.
    data = recordio_bytes([([7, 8, 9, 10], b""), *((label, b"jpeg") for label in labels)])
    source = source_of(read_recordio, shard(data), columns=["label"])
    assert source.schema.field("label").type == kind
    assert read_all(source) == [{"label": label} for label in labels]
    assert source.place(1).endswith("train.rec, record 1")


def test_a_file_cut_inside_a_record_is_refused(shard):
    first, second = recordio_bytes([(1, b"jpeg")]), recordio_bytes([(1, b"jpeg" + RECORDIO_MAGIC + b"more")])
    for size in range(1, len(second)):
        with pytest.raises(DataError, match="cut short"):
            read_recordio(shard(first + second[:size]))


@pytest.mark.parametrize(
    ("data", "mention"),
    [
        (b"another kind of file", "not a RecordIO"),
        (recordio_bytes([(1, b"jpeg")]) + bytes(16), "damaged at byte 36"),
        (RECORDIO_MAGIC + struct.pack("<I", 4) + b"text", "no image record"),
        (RECORDIO_MAGIC + struct.pack("<IIfQQ", 24, 2**32 - 1, 0, 0, 0), "limit of"),
    ],
)
def test_what_is_no_image_record_is_refused(shard, data, mention):
    with pytest.raises(DataError, match=mention):
        read_recordio(shard(data))


def test_damaged_files_give_rows_or_a_refusal(shard):
    outcomes = set()
    for data in mutations(
        recordio_bytes([([1, 2], b"abcd" + RECORDIO_MAGIC + b"efg")] * 3), seed=6, count=200
    ):
        try:
            outcomes.add(len(rows_of(read_recordio, shard(data))))
        except StokerError:
            outcomes.add("refused")
    assert outcomes >= {3, "refused"}
