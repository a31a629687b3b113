"""Writes the samples in `written/` with libraries that are too heavy for the tests to install or start.

Beside each sample, `expected.json` has the rows that the library's own reader gave. Run it as
`python write_samples.py spark` (or `ray`, or `tensorflow`) where that library is installed.
"""

import datetime
import decimal
import json
import shutil
import sys
from pathlib import Path

import numpy as np

EPOCH = datetime.datetime(1970, 1, 1)


def plain(value):
    """Returns the value as JSON holds it. Times are in microseconds, dates in days and bytes in Latin-1."""
    if hasattr(value, "asDict"):
        return plain(value.asDict())
    if hasattr(value, "toArray"):
        return value.toArray().tolist()
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, datetime.datetime):
        return (value - EPOCH) // datetime.timedelta(microseconds=1)
    if isinstance(value, datetime.date):
        return (value - EPOCH.date()).days
    if isinstance(value, bytes | bytearray):
        return value.decode("latin-1")
    return float(value) if isinstance(value, decimal.Decimal) else value


def spark(folder):
    from pyspark.ml.linalg import Matrices, Vectors
    from pyspark.sql import Row, SparkSession

    settings = {
        "spark.ui.enabled": False,
        "spark.driver.host": "127.0.0.1",
        "spark.sql.session.timeZone": "UTC",
    }
    session = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    vectors = [Vectors.dense(1, 2, 3), Vectors.sparse(3, [2], [9]), Vectors.sparse(3, [], []), None]
    matrices = [
        Matrices.dense(2, 3, range(6)),
        Matrices.sparse(2, 3, [0, 1, 1, 3], [1, 0, 1], [7, 8, 9]),
        type(Matrices.dense(1, 1, [0]))(2, 3, range(6), isTransposed=True),
        None,
    ]
    times = [datetime.datetime(2024, 3, 14, 1, 2, 3, 4), datetime.datetime(1969, 1, 1), EPOCH, None]
    rows = [
        Row(
            id=at,
            vector=vectors[at],
            vectors=[vectors[1], vectors[0]][: at % 2 + 1],
            inside=Row(vector=vectors[at % 3], n=at),
            matrix=matrices[at],
            time=times[at],
            until=datetime.datetime(9999, 12, 31) if at == 1 else times[0],
            day=datetime.date(2024, 3, 14 + at),
            price=decimal.Decimal(at) / 4,
            blob=bytearray([at]),
            group=at // 2,
        )
        for at in range(4)
    ]
    frame = session.createDataFrame(rows).coalesce(1)
    frame.write.partitionBy("group").parquet(str(folder / "parquet"))
    return session.read.parquet(str(folder / "parquet")).orderBy("id").collect()


def ray(folder):
    import ray

    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    rows = [
        {
            "id": at,
            "image": np.arange(12, dtype=np.uint8).reshape(2, 2, 3) + at,
            "vector": np.arange(3, dtype=np.float32) * at,
            "mask": np.eye(2, dtype=bool) ^ bool(at % 2),
            "varying": np.arange(2 * at + 2, dtype=np.float32).reshape(-1, 2),
        }
        for at in range(4)
    ]
    ray.data.from_items(rows, override_num_blocks=1).write_parquet(str(folder / "parquet"))
    return ray.data.read_parquet(str(folder / "parquet")).take_all()


def tensorflow(folder):
    import tensorflow_datasets as tfds

    kinds = tfds.features
    features = {
        "id": kinds.Scalar(np.int64),
        "label": kinds.ClassLabel(names=["cat", "dog"]),
        "flag": kinds.Scalar(np.bool_),
        "grid": kinds.Tensor(shape=(2, 3), dtype=np.float32),
        "one": kinds.Tensor(shape=(1,), dtype=np.int64),
        "tags": kinds.Sequence(kinds.ClassLabel(names=["a", "b", "c"])),
        "text": kinds.Text(),
    }
    rows = [
        {
            "id": at,
            "label": at % 2,
            "flag": at > 1,
            "grid": np.arange(6, dtype=np.float32).reshape(2, 3) + at,
            "one": [at],
            "tags": [at % 3],
            "text": f"row {at}",
        }
        for at in range(4)
    ]
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "pets",
        "1.0.0",
        kinds.FeaturesDict(features),
        {"train": list(enumerate(rows))},
        data_dir=str(folder),
        disable_shuffling=True,
    )
    return list(tfds.as_numpy(builder.as_dataset(split="train")))


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / "written" / sys.argv[1]
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    found = {"spark": spark, "ray": ray, "tensorflow": tensorflow}[sys.argv[1]](target)
    (target / "expected.json").write_text(json.dumps(plain(found)) + "\n")
