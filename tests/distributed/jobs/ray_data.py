"""Datasets of every kind that the Ray executor treats differently, and a way to compare their batches."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from reports import FOLDER

import stoker
from stoker import image


def table():
    path = FOLDER / "table.parquet"
    if not path.exists():
        rows = np.arange(3000)
        vectors = pa.FixedSizeListArray.from_arrays(np.arange(3000 * 64, dtype=np.float32), 64)
        columns = {"row": rows, "vector": vectors, "text": [f"row {row}" for row in rows]}
        pq.write_table(pa.table(columns), path, row_group_size=100)
    return stoker.read(path)


def photos():
    generator = np.random.default_rng(0)
    for index in range(24):
        path = FOLDER / "photos" / "ab"[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (60, 80, 3), np.uint8)).save(path)
    (FOLDER / "photos/a/broken.jpg").write_bytes(b"<html>")
    steps = image.RandomResizedCrop(48), image.RandomHorizontalFlip(), image.Normalize()
    return stoker.read(FOLDER / "photos").map_image(*steps)


def digests(batches):
    """One for each batch. Changing each array afterwards shows that it is the caller's own."""
    result = []
    for batch in batches:
        state = hashlib.sha256()
        for name, value in batch.items():
            is_array = isinstance(value, np.ndarray)
            state.update(
                repr((name, value.dtype, value.shape, value.tobytes()) if is_array else value).encode()
            )
            if is_array:
                value[...] = 0
        result.append(state.hexdigest()[:12])
    return result
