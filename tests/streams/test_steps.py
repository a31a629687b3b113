"""A stream's steps, and the streams that come from datasets and iterables."""

import io
import itertools
import os
from itertools import islice

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from PIL import Image

import stoker
from stoker import image
from tests.streams.corpora import corpus, jsonl, loader, ranks, saved, tokens_of, values


def _copies(row):
    filled = {}
    for turn in range(row["id"] % 3):
        filled.update(id=row["id"], turn=turn)
        yield filled


def test_steps_give_what_a_plain_loop_gives_in_full_batches(tmp_path):
    stream = stoker.stream(corpus(tmp_path, [70, 50])).filter(pc.field("id") >= 10).flat_map(_copies)
    stream = stream.map(lambda row: {"id": row["id"] * 10 + row["turn"]} if row["id"] % 5 else None)
    stream = stream.flat_map(lambda row: [row, row]).filter(lambda row: row["id"] % 7)
    expected = [n * 10 + turn for n in range(10, 120) for turn in range(n % 3) for _ in range(2) if n % 5]
    expected = [n for n in expected if n % 7]
    for workers in (0, 2):
        batches = list(loader(stream, 8, num_workers=workers, shuffle_window=25))
        assert values(batches) == expected
        assert {len(batch["id"]) for batch in batches[:-1]} == {8}
    assert values(loader(stream.take(11), 4)) == expected[:11]


def test_last_steps_get_whole_batches_also_after_a_mix(tmp_path):
    parts = [
        stoker.stream(corpus(tmp_path / "a", [30])),
        stoker.stream(corpus(tmp_path / "b", [30], first=30)),
    ]
    stream = (
        stoker.mix(parts, [1, 1])
        .pad("tokens")
        .map_batches(lambda b: {"n": [len(b["id"])] * len(b["id"])}, merge=True)
    )
    for batch in stoker.Loader(stream, 6, shuffle=True):
        rows = [tokens_of(n) for n in batch["id"].tolist()]
        assert batch["tokens"].tolist() == [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]
        assert batch["n"].tolist() == [6] * 6
    early = parts[0].map_batches(lambda b: {"id": b["id"] * 2}).filter(pc.field("id") > 9)
    assert values(loader(early, 4)) == list(range(10, 60, 2))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_images_are_those_of_the_dataset_and_a_bad_one_leaves_no_gap(device):
    files = []
    for shade in range(20):
        Image.new("RGB", (12, 10), (shade, 0, 0)).save(data := io.BytesIO(), "PNG")
        files.append(b"broken" if shade == 3 else data.getvalue())
    data = stoker.from_table({"image": files}).map_image(image.CenterCrop(8), image.Normalize())
    streamed = stoker.Loader(data.stream(), 4, on_error="skip", device=device)
    batches = [batch["image"] for batch in streamed]
    assert list(map(len, batches)) == [4, 4, 4, 4, 3]
    assert torch.equal(
        torch.cat(batches), torch.cat([b["image"] for b in stoker.Loader(data, 4, on_error="skip")])
    )
    assert "row 3" in streamed.report().errors[0].place


def test_a_failure_after_flat_map_names_the_stored_row(tmp_path):
    stream = (
        stoker.stream(corpus(tmp_path, [40])).flat_map(_copies).map(lambda row: {"x": 1 / (row["id"] - 23)})
    )
    with pytest.raises(stoker.DataError, match=r"part-0000.jsonl, line 24: map\(.*ZeroDivisionError"):
        list(loader(stream, 4, shuffle=True))
    with pytest.raises(stoker.ConfigError, match="any number of rows"):
        list(stoker.stream(tmp_path).flat_map(lambda row: row))


def test_a_row_that_kills_its_worker_is_skipped(tmp_path):
    stream = stoker.stream(corpus(tmp_path, [20])).flat_map(
        lambda row: os._exit(1) if row["id"] == 7 else [{"id": row["id"]}]
    )
    assert values(loader(stream, 4, num_workers=1, on_error="skip")) == [*range(7), *range(8, 20)]


def test_a_window_that_cannot_fit_names_shuffle_window():
    data = stoker.from_table({"id": np.arange(100)})
    endless = data.flat_map(lambda row: ({"x": np.zeros(10_000)} for _ in itertools.count()))
    large = data.flat_map(lambda row: [{"x": np.zeros(20_000)}])
    for stream in (endless, large):
        with pytest.raises(stoker.ConfigError, match="shuffle_window="):
            list(loader(stream, 4, memory="8MiB"))
    assert len(list(loader(large, 4, memory="8MiB", shuffle_window=8))) == 25


def test_a_dataset_keeps_its_own_steps_and_subsets():
    doubled = stoker.from_table({"id": np.arange(40)}).map(lambda row: {"id": row["id"] * 2})
    data = stoker.concat([doubled.take(10), doubled.filter(lambda row: row["id"] > 60)])
    assert values(loader(data.stream(), 4, num_workers=2)) == [*range(0, 20, 2), *range(62, 80, 2)]
    items = stoker.from_dataset(torch.utils.data.TensorDataset(torch.arange(5), torch.arange(5) + 1)).stream()
    assert [pair.tolist() for pair in next(iter(stoker.Loader(items, 2)))] == [[0, 1], [1, 2]]


def test_tokenized_and_packed_rows_hold_the_tokenizers_ids(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = [f"w{n}" for n in range(50)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n + 2 for n, w in enumerate(words)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    texts = [" ".join(words[n : n + 1 + n % 12]) for n in range(40)]
    stream = stoker.stream(jsonl(tmp_path / "a.jsonl.zst", ({"text": text} for text in texts))).tokenize(
        tokenizer, eos=1
    )
    packed = loader(
        stream.pack_tokens("input_ids", 12, overlong="drop", style="transformers"), 4, shuffle=True
    )
    documents = []
    for batch in packed:
        assert list(batch) == ["input_ids", "position_ids", "labels"]
        assert np.array_equal(batch["labels"], np.where(batch["position_ids"] == 0, -100, batch["input_ids"]))
        ids = batch["input_ids"].ravel()
        documents += [
            one.tolist()
            for one in np.split(ids, np.flatnonzero(batch["position_ids"].ravel() == 0))
            if one.any()
        ]
    expected = [[*tokenizer.encode(text).ids, 1] for text in texts]
    assert sorted(documents) == sorted(one for one in expected if len(one) <= 12)
    report = packed.report()
    assert "left out 3 documents" in report.warnings[0]
    assert {'tokenize("text")', 'pack_tokens("input_ids", 12)', "parsing"} <= set(report.stages)


def test_the_report_blames_a_slow_function(tmp_path, capsys):
    def slow(row):
        sum(range(100_000))
        return [{"id": row["id"]}]

    reported = loader(
        stoker.stream(corpus(tmp_path, [200])).flat_map(slow),
        10,
        num_workers=2,
        shuffle_window=10,
        progress=True,
    )
    list(reported)
    report = reported.report()
    assert (report.rows, report.bottleneck) == (200, "transform")
    assert "flat_map(slow)" in report.advice
    assert ".cache()" not in str(report)
    assert report.peak_bytes > 0
    assert "20/" in capsys.readouterr().err


class Counting(torch.utils.data.IterableDataset):
    def __init__(self):
        self.next = self.made = 0

    def __iter__(self):
        while self.next < 500:
            self.next, self.made = self.next + 1, self.made + 1
            yield {"id": self.next - 1}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def test_an_iterable_resumes_by_its_own_state_or_by_replay():
    def resumed(make):
        first, second = (
            loader(stoker.from_iterable(each), 10, shuffle=True, shuffle_window=50) for each in make
        )
        seen = values(islice(first, 33))
        second.load_state_dict(saved(first))
        return sorted(seen + values(second))

    assert resumed(objects := [Counting(), Counting()]) == list(range(500))
    assert objects[1].made == 200
    with pytest.warns(RuntimeWarning, match="made again"):
        assert resumed([lambda: ({"id": n} for n in range(500))] * 2) == list(range(500))
    with pytest.raises(stoker.ConfigError, match="cannot resume on 1 rank"):
        loader(stoker.from_iterable(Counting()), 10).load_state_dict(
            list(map(saved, ranks(stoker.from_iterable(Counting()), 10, 2)))
        )
    with pytest.raises(stoker.ConfigError, match="a function that returns an iterator"):
        stoker.from_iterable(iter([]))


def test_an_iterable_of_hugging_face_is_divided_among_ranks_and_resumes():
    datasets = pytest.importorskip("datasets")
    stream, seen = (
        stoker.from_iterable(datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(4)),
        [],
    )
    for first, second in zip(*(ranks(stream, 10, 2, shuffle_window=20) for _ in range(2)), strict=True):
        seen += values(islice(first, 7))
        second.load_state_dict(saved(first))
        seen += values(second)
        assert len(values(second)) == 100
    assert sorted(seen) == list(range(200))


def test_rows_keep_their_values_when_a_generator_reuses_its_objects(tmp_path):
    def refilled(_=None):
        row = {"ids": []}
        for number in range(4):
            row["ids"][:] = [number, number]
            yield row

    for stream in stoker.from_iterable(refilled), stoker.stream(corpus(tmp_path, [1])).flat_map(refilled):
        assert values(loader(stream, 4), "ids") == [[number, number] for number in range(4)]


def test_take_gives_each_rank_the_first_rows_of_its_own_iterable(tmp_path):
    for rank in range(2):
        own = stoker.from_iterable(lambda rank=rank: ({"id": n} for n in range(rank, 100, 2)))
        assert values(ranks(own.take(10), 4, 2)[rank]) == list(range(rank, 20, 2))
    both = stoker.concat([own, stoker.stream(corpus(tmp_path, [5])).select("id")])
    with pytest.raises(stoker.ConfigError, match=r"take\(\) on each part"):
        values(ranks(both.take(10), 4, 2)[0])


@pytest.mark.parametrize("is_buffered", [False, True])
def test_a_hugging_face_dataset_resumes_exactly_or_warns(is_buffered, recwarn):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"id": range(3000)}).to_iterable_dataset(4)
    stream = stoker.from_iterable(rows.shuffle(seed=1, buffer_size=200) if is_buffered else rows)
    first, second = loader(stream, 100, shuffle=True), loader(stream, 100, shuffle=True)
    seen = values(islice(first, 15))
    second.load_state_dict(saved(first))
    is_exact = sorted(seen + values(second)) == list(range(3000))
    assert is_exact or is_buffered
    assert is_exact != any("may be lost or repeated" in str(one.message) for one in recwarn)


def _two_parts(folder):
    return [
        stoker.stream(corpus(folder / "a", [100])),
        stoker.stream(corpus(folder / "b", [103], first=1000)),
    ]


def test_a_part_without_rows_does_not_end_a_mix_in_silence(tmp_path):
    stream = stoker.mix(_two_parts(tmp_path), [1, 1]).filter(lambda row: row["id"] < 1000).select("id")
    with pytest.raises(stoker.DataError, match="part of the mix has given no row"):
        values(loader(stream, 10))
    with pytest.warns(RuntimeWarning, match="has given no row.*rank 1"):
        values(ranks(stream, 10, 2)[1])


def test_later_loops_over_a_mix_warn_that_they_may_be_short(tmp_path, recwarn):
    mixed = loader(stoker.mix(_two_parts(tmp_path), [1, 1]).select("id"), 10)
    assert len(values(mixed)) == 200
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="may be very short"):
        assert values(mixed) == [0, 1100, 1, 1101, 2, 1102, 3]
