"""Batchings and streams, each with what its epochs must hold, as plain arithmetic gives it.

Every row is a document with a number, `x`. Its tokens, its group and its picture all follow from that.
"""

from __future__ import annotations

import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import stoker
from benchmarks.soak.sources import ROWS, checked, judge, level, png, survives
from benchmarks.soak.trouble import require
from stoker import image

#: No document is this long, so a token tells its document and its place in it.
LONGEST = 64
MAX_TOKENS, PACKED_LENGTH, GROUPS = 400, 48, 7
#: The (height, width) of each bucket, and the (width, height) of a picture that is nearest to it.
BUCKETS = {(16, 16): (30, 31), (12, 24): (41, 20), (24, 12): (20, 39)}


@dataclass(frozen=True)
class Job:
    name: str
    data: stoker.Dataset | stoker.Stream
    options: dict[str, Any]
    #: Checks a batch, and returns its items: the numbers of its rows, or its tokens.
    items_of: Callable[[dict], list[int]]
    #: The items of an epoch, or with `steps` of a pass.
    expected: Callable[[int], Counter[int]]
    #: For a mix: the items of a pass over each part.
    parts: list[Counter[int]] = field(default_factory=list)
    items_in_a_row: int = 1
    most_ranks: int = 3
    batch_sizes: tuple[int, int] = (4, 24)


def tokens_of(number: int) -> list[int]:
    return [number * LONGEST + place + 1 for place in range(number * 37 % (LONGEST - 4) + 1)]


def always(items: Iterable[int]) -> Callable[[int], Counter[int]]:
    counts = Counter(items)
    return lambda epoch: counts


def every_token() -> Callable[[int], Counter[int]]:
    return always(token for number in range(ROWS) for token in tokens_of(number))


def add_level(row: dict) -> dict:
    """Stands for a user's function, which makes the loader fork workers."""
    return {"level": level(row["x"])}


def collate(rows: list[dict]) -> dict:
    """Does what `add_level` does. Unlike a `map`, it need not run first to find lengths and groups."""
    batch = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return batch | add_level(batch)


def padded_rows(batch: dict) -> list[int]:
    for number, row, length in zip(checked(batch), batch["ids"], batch["ids_length"], strict=True):
        require(row[:length].tolist() == tokens_of(number) and not row[length:].any(), f"Wrong tokens: {row}")
    return batch["x"].tolist()


def within_budget(batch: dict) -> list[int]:
    require(batch["ids"].size <= MAX_TOKENS, f"A batch has {batch['ids'].shape} tokens.")
    return padded_rows(batch)


def of_one_group(items_of: Callable[[dict], list[int]]) -> Callable[[dict], list[int]]:
    def check(batch: dict) -> list[int]:
        require(len(set((batch["x"] % GROUPS).tolist())) == 1, f"A batch mixes groups: {batch['x']}")
        return items_of(batch)

    return check


def bucketed_pictures(batch: dict) -> list[int]:
    for number, picture in zip(batch["x"].tolist(), batch["image"], strict=True):
        expected = np.full((3, *list(BUCKETS)[number % len(BUCKETS)]), level(number))
        require(np.array_equal(picture, expected), f"Row {number} has a wrong picture of {picture.shape}.")
    return checked(batch)


def packed_tokens(batch: dict) -> list[int]:
    """Each segment must be a run of one document's tokens, and padding must be 0."""
    for row, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True):
        same_segment = (segments[1:] == segments[:-1]) & (segments[1:] > 0)
        is_right = (np.diff(row)[same_segment] == 1).all() and np.array_equal(row == 0, segments == 0)
        require(is_right and len(row) == PACKED_LENGTH, f"Wrong packing: {row}, {segments}")
    return batch["input_ids"][batch["input_ids"] > 0].tolist()


def own_order(epoch: int) -> list[int]:
    """Leaves some rows out, and repeats others."""
    return np.random.default_rng(epoch).integers(0, ROWS, ROWS).tolist()


def batching_jobs(folder: Path) -> list[Job]:
    numbers = np.arange(ROWS)
    table = pa.table({"x": numbers, "ids": list(map(tokens_of, range(ROWS))), "group": numbers % GROUPS})
    pq.write_table(table, folder / "documents.parquet", row_group_size=31)
    stored = stoker.read(folder / "documents.parquet")
    rows, mapped = stored.pad("ids"), stored.map(add_level, merge=True).pad("ids")
    sizes = list(BUCKETS.values())
    files = {"x": numbers, "image": [png(number, sizes[number % len(sizes)]) for number in range(ROWS)]}
    pictures = stoker.from_table(files).map_image(image.AspectBuckets(list(BUCKETS)))
    every_row = always(range(ROWS))
    by_length = {"bucket_by": "ids", "collate_fn": collate}
    by_group = {"group_by": "group", "collate_fn": collate}
    budget, ordered = by_length | {"max_tokens": MAX_TOKENS}, {"order": own_order, "shuffle": False}
    documents = stored.rename({"ids": "input_ids"})
    return [
        Job("bucket_by", rows, by_length, padded_rows, every_row),
        Job("max_tokens", rows, budget, within_budget, every_row),
        Job("group_by", rows, by_group, of_one_group(padded_rows), every_row),
        Job("group_by and max_tokens", rows, by_group | budget, of_one_group(within_budget), every_row),
        Job("aspect buckets", pictures, by_group | {"group_by": "bucket"}, bucketed_pictures, every_row),
        Job("order", mapped, ordered, padded_rows, lambda epoch: Counter(own_order(epoch))),
        Job("steps", mapped, {"steps": 17}, padded_rows, every_row),
        Job("steps and max_tokens", rows, budget | {"steps": 17}, within_budget, every_row),
        Job("unequal steps", rows, budget | {"equal_steps": False}, within_budget, every_row),
        *(
            Job(
                f"pack_tokens by {method}",
                documents.pack_tokens("input_ids", PACKED_LENGTH, method=method).map(dict),
                {},
                packed_tokens,
                every_token(),
                items_in_a_row=PACKED_LENGTH,
                batch_sizes=(3, 12),
            )
            for method in ("best_fit", "concat")
        ),
    ]


def copies(row: dict) -> Iterator[dict]:
    """Makes none, one or two rows of each."""
    for _ in range(row["x"] % 3):
        yield {"x": row["x"], "level": level(row["x"])}


def brightness(row: dict) -> dict:
    return {"x": row["x"], "level": int(row["image"].max())}


def word_tokenizer() -> Any:
    """Returns a tokenizer whose id for the word "w7" is 7."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(ROWS * LONGEST)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def write_texts(folder: Path) -> None:
    """Writes the documents as JSON Lines in files of unequal size, some of them compressed."""
    folder.mkdir()
    for index, numbers in enumerate(np.split(np.arange(ROWS), [10, 150, 160, 290])):
        rows = ({"x": x, "text": " ".join(f"w{token}" for token in tokens_of(x))} for x in numbers.tolist())
        data = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        if index % 2:
            (folder / f"{index}.jsonl.gz").write_bytes(gzip.compress(data))
        else:
            (folder / f"{index}.jsonl").write_bytes(data)


def stream_jobs(folder: Path, url: str) -> list[Job]:
    """Besides its own texts, it streams the files that `sources` has written."""
    write_texts(folder / "texts")
    texts, table, lines = (stoker.stream(folder / name) for name in ("texts", "a.parquet", "b.csv"))
    first, second, third, fourth = (range(part * ROWS, (part + 1) * ROWS) for part in range(4))
    crop, surviving = image.RandomResizedCrop(16), list(filter(survives, second))
    shards = stoker.stream(folder / "shards").map_image(crop).map(brightness)
    remote = stoker.from_table({"x": list(fourth)}).stream().load_files("image", url + "/{x}.png")
    packed = texts.map(dict).tokenize(word_tokenizer(), eos=False).pack_tokens("input_ids", PACKED_LENGTH)
    # Small windows, so that a resume finds some of them open and others done.
    one_pass = {"equal_steps": False, "shuffle_window": 60}
    copied = always(x for x in first for _ in range(x % 3))
    return [
        Job("stream with flat_map", texts.flat_map(copies), one_pass, checked, copied),
        Job("stream of packed tokens", packed, one_pass, packed_tokens, every_token(), batch_sizes=(3, 12)),
        Job(
            "concat of streams",
            stoker.concat([table, lines.map(judge), shards, remote.map_image(crop).map(brightness)]),
            one_pass,
            checked,
            always([*first, *surviving, *third, *fourth]),
            batch_sizes=(16, 64),
        ),
        Job(
            "endless mix of streams",
            stoker.mix([table, lines.map(judge), shards], [3, 2, 1]),
            {"steps": 25, "shuffle_window": 60},
            checked,
            always([*first, *surviving, *third]),
            parts=[Counter(first), Counter(surviving), Counter(third)],
            # Several ranks may be in different passes, which the rows alone would not tell apart.
            most_ranks=1,
            batch_sizes=(16, 64),
        ),
    ]
