"""Pipelines whose batches, draws and cache keys were recorded with the first release.

They use the public API alone. Add a pipeline to pin more, but never change one: the files in `golden` say
what users' programs got, and must go on getting.
"""

import hashlib
import io
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import stoker
from stoker import image


def table(rows=60, first=0):
    ids = range(first, first + rows)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "small": pa.array([None if n % 11 == 3 else n % 100 for n in ids], pa.int8()),
            "score": pa.array([None if n % 7 == 0 else n / 3 for n in ids], pa.float64()),
            "word": [("ant", "bee", "cat")[n % 3] for n in ids],
            "tokens": pa.array([[n + k for k in range(1 + n * 7 % 9)] for n in ids], pa.list_(pa.int32())),
            "label": [n * 4 // (first + rows) for n in ids],
        }
    )


def stored(*columns, rows=60, first=0):
    return stoker.from_table(table(rows, first).select(list(columns)))


def parquet(folder, *columns, rows=120, first=0):
    path = folder / f"{rows}-{first}.parquet"
    pq.write_table(table(rows, first), path, row_group_size=10)
    return stoker.read_parquet(path, columns=list(columns))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def pictures(rows=24, *, encoded=True):
    """Each pixel holds its own place and its image's number, so a crop or a flip shows what was drawn."""
    images, masks = [], []
    for n in range(rows):
        y, x = np.indices((30 + n % 5, 36 - n % 4) if encoded else (30, 36), np.uint8)
        images.append(np.dstack([y * 6, x * 6, np.full_like(y, n * 10)]))
        masks.append((y // 4 + x // 4).astype(np.uint8))
    if not encoded:
        return stoker.from_table({"id": np.arange(rows), "image": np.stack(images), "mask": np.stack(masks)})
    return stoker.from_table({"id": range(rows), "image": [*map(png, images)], "mask": [*map(png, masks)]})


def photos():
    return pictures().select("id", "image")


def draw(row):
    return {"id": row["id"], "draw": int(stoker.rng().integers(1 << 30))}


def draw_more(row):
    return {"more": float(stoker.rng().random())}


def draw_for_batch(batch):
    return {"shift": batch["id"] + stoker.rng().integers(1000)}


def drop_some(row):
    return None if row["id"] % 5 == 1 else row


def fail_some(row):
    if row["id"] % 9 == 4:
        raise ValueError("bad row")
    return row


def tokenize(row):
    return {"id": row["id"], "tokens": [row["id"]] * (row["id"] % 4), "half": row["id"] / 2}


def sometimes_none(row):
    return {"id": row["id"], "maybe": None if row["id"] % 4 == 0 else row["id"] / 4, "word": row["word"]}


def paint_a_draw(picture):
    picture.putpixel((0, 0), tuple(stoker.rng().integers(256, size=3).tolist()))
    return picture


def sum_of_ids(rows):
    return sum(row["id"] for row in rows), int(stoker.rng().integers(1000)), len(rows)


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.full((2,), index / 2), index


CROP = image.RandomResizedCrop(12, interpolation="nearest")
FLIP = image.RandomHorizontalFlip()
SHUFFLE = {"shuffle": True, "seed": 3}
WINDOWS = {**SHUFFLE, "shuffle_window": 40}
SKIP = {"on_error": "skip", "max_error_rate": 1}

#: Each takes an empty folder, and returns a dataset and the options of its loader.
BATCHES = {
    "in order": lambda f: (stored("id", "score", "word"), {}),
    "shuffled": lambda f: (stored("id", "word").with_row_index(), {**SHUFFLE, "drop_last": True}),
    "windows": lambda f: (parquet(f, "id", "score"), WINDOWS),
    "one rank of three": lambda f: (parquet(f, "id"), {**WINDOWS, "rank": 1, "world_size": 3}),
    "fixed shares": lambda f: (stored("id"), {**SHUFFLE, "fixed_shares": True, "rank": 0, "world_size": 2}),
    "balanced": lambda f: (stored("id", "label").take(40), {"weights": "balanced"}),
    "buckets": lambda f: (stored("id", "tokens").pad("tokens"), {**SHUFFLE, "bucket_by": "tokens"}),
    "split and filter": lambda f: (
        stored("id", "word").split(0.7, 0.3, seed=2)[0].filter(pc.field("word") != "bee"),
        SHUFFLE,
    ),
    "table steps": lambda f: (
        stored("id", "small", "score", "word")
        .fill_null({"small": -1, "score": 0.5})
        .encode({"word": ["cat", "ant"]}, unknown=9)
        .stack("features", ["small", "score", "word"])
        .rename({"id": "key"}),
        {},
    ),
    "ragged": lambda f: (parquet(f, "id", "tokens").ragged("tokens").rename({"tokens": "t"}), {}),
    "padded to a length": lambda f: (stored("tokens").pad("tokens", 4, value=-1), {}),
    "packed tokens": lambda f: (stored("tokens").pack_tokens("tokens", 12), SHUFFLE),
    "draws": lambda f: (stored("id").map(draw).select("id", "draw").map(draw_more, merge=True), SHUFFLE),
    "draws of batches": lambda f: (stored("id").map(draw).map_batches(draw_for_batch, merge=True), SHUFFLE),
    "merged types": lambda f: (stored("id", "small", "score").map(draw, merge=True).fill_null(0), {}),
    "padded after a function": lambda f: (stored("id").map(tokenize).pad("tokens"), SHUFFLE),
    "function after padding": lambda f: (stored("id", "tokens").pad("tokens").map(drop_some), {}),
    "ragged through a function": lambda f: (stored("id", "tokens").ragged("tokens").map(draw, True), {}),
    "missing values": lambda f: (stored("id", "word").map(sometimes_none), SHUFFLE),
    "dropped rows": lambda f: (stored("id").map(drop_some), SHUFFLE),
    "refilled": lambda f: (stored("id").map(drop_some).map(draw), {**SHUFFLE, "refill": True}),
    "refilled and padded": lambda f: (
        stored("id", "tokens").map(fail_some).pad("tokens"),
        {**SHUFFLE, **SKIP, "refill": True},
    ),
    "collated": lambda f: (stored("id").map(drop_some), {**SHUFFLE, "collate_fn": sum_of_ids}),
    "torch dataset": lambda f: (stoker.from_dataset(Pairs()), SHUFFLE),
    "concat": lambda f: (
        stoker.concat([stoker.concat([stored("id", rows=9), stored("id", first=100)]), stored("id", rows=5)]),
        SHUFFLE,
    ),
    "mix with draws": lambda f: (
        stoker.mix([stored("id").map(draw), stored("id", rows=20, first=100).map(draw)], [2, 1]).map(
            draw_more, merge=True
        ),
        SHUFFLE,
    ),
    "mix of padded parts": lambda f: (
        stoker.mix([stored("tokens").pad("tokens"), stored("tokens", first=100).pad("tokens")], [1, 1]),
        {},
    ),
    "batch functions in parts": lambda f: (
        stoker.concat([stored("id", rows=20).map_batches(draw_for_batch) for _ in range(2)]),
        SHUFFLE,
    ),
    "unaligned zip": lambda f: (
        stoker.zip({"a": stored("id").map(draw), "b": stored("word", rows=25)}, aligned=False),
        SHUFFLE,
    ),
    "cached": lambda f: (stored("id").map(tokenize).cache(f).map(draw_more, True).pad("tokens"), SHUFFLE),
    "crop and flip": lambda f: (photos().map_image(CROP, FLIP), SHUFFLE),
    "padded crop": lambda f: (
        photos().map_image(image.RandomCrop(28, padding=3), image.RandomVerticalFlip(), image.Normalize()),
        SHUFFLE,
    ),
    "resampled": lambda f: (photos().map_image(image.Resize(20, "bicubic"), image.CenterCrop(16)), {}),
    "masks": lambda f: (pictures().map_image(CROP, FLIP, masks=["mask"]), SHUFFLE),
    "two views": lambda f: (photos().map_image(CROP, output="other").map_image(CROP, FLIP), SHUFFLE),
    "torchvision": lambda f: (
        photos().map_image(v2.Compose([v2.RandomCrop(20), v2.RandomHorizontalFlip(), v2.ToImage()])),
        SHUFFLE,
    ),
    "function between image steps": lambda f: (
        photos().map_image(image.RandomCrop(24), paint_a_draw, FLIP, ImageOps.invert, CROP),
        SHUFFLE,
    ),
    # These foreign steps change no pixel. They must take no draws from the built-in steps around them, and
    # they count in the numbering of the steps that may draw, on which the later function's draws depend.
    "random foreign steps between image steps": lambda f: (
        photos()
        .map_image(CROP, v2.RandomGrayscale(0), FLIP, v2.RandomSolarize(128, 0), image.RandomCrop(8))
        .map(draw_more, merge=True),
        SHUFFLE,
    ),
    "foreign step before draws": lambda f: (
        photos().map_image(image.CenterCrop(8), v2.Pad(1)).map_image(FLIP).map(draw_more, merge=True),
        SHUFFLE,
    ),
    "images after a function": lambda f: (photos().map(drop_some).map_image(CROP, FLIP), SHUFFLE),
}


def flip_picture(picture):
    return picture.transpose(0)


def as_ragged(batch):
    return {"count": [len(stoker.Ragged(batch["id"], None).values)] * len(batch["id"])}


def as_pair(item):
    return item, "text"


def numbers(rows=6, first=0):
    return stoker.from_table({"id": np.arange(first, first + rows), "score": np.arange(rows) / 2})


def lists():
    return stored("id", "tokens", "word", rows=6)


def pixels():
    return pictures(4, encoded=False)


#: Each returns a dataset to be cached.
CACHES = {
    "table": numbers,
    "names": lambda: numbers().select("score", "id").rename({"id": "key"}).with_row_index("n"),
    "subsets": lambda: numbers().take([4, 1, 2]).filter(pc.field("id") > 1),
    "split": lambda: numbers().split(0.5, 0.5)[1],
    "table steps": lambda: lists().encode({"word": ["ant", 0.5]}, unknown=-1).stack("s", ["id"], "float16"),
    "filled": lambda: numbers().fill_null(0).fill_null({"score": 1.5}),
    "padded": lambda: lists().pad("tokens", 3, value=7),
    "packed tokens": lambda: lists().pack_tokens("tokens", 8),
    "concat": lambda: stoker.concat([numbers(), stoker.from_table({"score": [1.0], "id": np.ones(1, "i2")})]),
    "zip": lambda: stoker.zip({"a": numbers(), "b": numbers(first=9)}),
    "images": lambda: pixels().map_image(
        image.Resize(9, "bicubic"), image.CenterCrop(8), image.Normalize(), output="out", masks=["mask"]
    ),
    "grey images": lambda: pixels().map_image(image.ToFloat("float16"), mode="L", exif=False),
    "torchvision": lambda: pixels().map_image(v2.Resize(8), v2.ToImage()),
    "images for a device": lambda: pixels().map_image(image.CenterCrop(8), device="cpu"),
    "function: map": lambda: numbers().map(tokenize, merge=True),
    "function: map_batches": lambda: numbers().map_batches(as_ragged),
    "function: image step": lambda: pixels().map_image(image.Resize(8), flip_picture, image.CenterCrop(4)),
    "function: dataset": lambda: stoker.from_dataset([1, 2, 3]).map(as_pair),
    "function: missing values": lambda: lists().map(sometimes_none).select("maybe", "word"),
    "function: whole rows": lambda: stoker.zip({"a": stoker.from_dataset([1, 2, 3]), "b": numbers(3)}),
}


def described(value):
    """All that a program can tell of a batch: names and their order, types, shapes and values."""
    if isinstance(value, Mapping):
        return [(name, described(member)) for name, member in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(member) for member in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), tuple(value.shape), value.tolist()
    return value


def digests(data, batch_size=7, **options):
    """A digest of each batch of two epochs."""
    with stoker.Loader(data, batch_size, **options) as loader:
        texts = [repr(described(batch)) for _ in range(2) for batch in loader]
    return " ".join(hashlib.sha256(text.encode()).hexdigest()[:8] for text in texts)
