"""Small corpora whose rows know their own numbers, and a job of several ranks in one process."""

import gzip
import json

import pyarrow as pa

import stoker


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = {".zst": "zstd", ".bz2": "bz2"}.get(path.suffix)
    packed = gzip.compress(data, mtime=0) if path.suffix == ".gz" else data
    path.write_bytes(pa.compress(data, codec, asbytes=True) if codec == "zstd" else packed)
    return path


def jsonl(path, rows):
    return write(path, "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def tokens_of(number):
    """No token is in two documents, and none is 0."""
    return [100 * number + at + 1 for at in range(1 + number * 7 % 11)]


def corpus(folder, counts, suffix=".jsonl", first=0):
    """Writes a file for each of `counts`, and returns the folder."""
    for index, count in enumerate(counts):
        rows = ({"id": n, "tokens": tokens_of(n)} for n in range(first, first + count))
        jsonl(folder / f"part-{index:04}{suffix}", rows)
        first += count
    return folder


def loader(stream, batch_size, **options):
    return stoker.Loader(stream, batch_size, **{"output": "numpy", "num_workers": 0, **options})


def ranks(stream, batch_size, world_size, **options):
    options = options if "steps" in options else {"equal_steps": False, **options}
    return [
        loader(stream, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]


def values(batches, column="id"):
    return [value for batch in batches for value in batch[column].tolist()]


def saved(one):
    return json.loads(json.dumps(one.state_dict()))
