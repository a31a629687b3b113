"""Text and shards through the loader, as a user reads them."""

import gzip
import io
import json

import numpy as np
import pytest
from PIL import Image
from tfrecord import TFRecordWriter

import stoker
from stoker import image
from stoker.sources.shards import common
from stoker.sources.text import lines
from tests.sources.shards.writers import recordio_bytes, tar_bytes, tfrecord_bytes

ROWS = 300


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 100)
    monkeypatch.setattr(common, "BLOCK_BYTES", 2000)


def grey(level):
    out = io.BytesIO()
    Image.new("L", (4, 4), level % 256).save(out, "PNG")
    return out.getvalue()


def example(n):
    return TFRecordWriter.serialize_tf_example({"image": (grey(n), "byte"), "label": (n, "int")})


FILES = {
    "a.csv": lambda: b"label,text\n" + b"".join(b'%d,"a\nb"\n' % n for n in range(ROWS)),
    "a.jsonl.gz": lambda: gzip.compress(b"".join(b'{"label": %d}\n' % n for n in range(ROWS))),
    "a.tar": lambda: tar_bytes(
        {f"{n}.{end}": data for n in range(ROWS) for end, data in (("png", grey(n)), ("cls", b"%d" % n))}
    ),
    "a.tfrecord": lambda: tfrecord_bytes(map(example, range(ROWS))),
    "a.rec": lambda: recordio_bytes([(n, grey(n)) for n in range(ROWS)]),
}


def batches(dataset, size, **options):
    with stoker.Loader(dataset, size, output="numpy", **options) as loader:
        return list(loader)


@pytest.mark.parametrize("name", FILES)
def test_three_ranks_shuffle_one_file_and_see_every_row_once(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name]())
    dataset = stoker.read(
        tmp_path, **{"columns": {"image": "png", "label": "cls"}} if name == "a.tar" else {}
    )
    if "image" in dataset.columns:
        dataset = dataset.map_image(image.Resize((2, 2)))
    seen = []
    for rank in range(3):
        for batch in batches(dataset, 32, shuffle=True, shuffle_window=50, rank=rank, world_size=3):
            seen += batch["label"].tolist()
            if "image" in batch:
                assert batch["image"][:, 0, 0, 0].tolist() == (batch["label"] % 256).tolist()
    assert seen != sorted(seen) == list(range(ROWS))
    assert dataset[123]["label"] == 123


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", "n,m\n1,1\n\n2,2,2\n3,3\n"), ("a.jsonl", '\n{"n": 1}\n\n{"n": 2\n{"n": 3}\n')],
)
def test_a_bad_line_raises_with_its_number_or_is_skipped_alone(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    dataset = stoker.read(tmp_path / name)
    assert len(dataset) == 3
    with pytest.raises(stoker.DataError, match=f"{name}, line 4"):
        batches(dataset, 3)
    (batch,) = batches(dataset, 3, on_error="skip")
    assert batch["n"].tolist() == [1, 3]


def test_members_arrive_as_arrays_and_objects(tmp_path):
    content = {}
    for n in range(4):
        np.save(out := io.BytesIO(), np.full((2, 3), n, np.float16))
        content |= {
            f"{n}.npy": out.getvalue(),
            f"{n}.json": json.dumps({"n": n}).encode(),
            f"{n}.a.json": b"[1]",
        }
    (tmp_path / "a.tar").write_bytes(tar_bytes(content))
    (batch,) = batches(stoker.read(tmp_path), 4)
    assert (batch["npy"].shape, batch["npy"].dtype) == ((4, 2, 3), np.float16)
    assert batch["npy"][:, 0, 0].tolist() == [0, 1, 2, 3]
    assert batch["json"] == [{"n": n} for n in range(4)]
    assert batch["a.json"] == [[1]] * 4
