import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.caching.catalog import clear_caches
from stoker.sources.tables.parquet import ParquetSource
from stoker.tokens import documents as reading
from stoker.tokens import packing, plain

LENGTH = 16


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """So that a few hundred documents make many runs and blocks."""
    monkeypatch.setattr(packing, "_RUN_ROWS", 8)


def corpus(count, seed=0, first=1):
    """Every token is different, so each tells where it came from."""
    lengths = np.random.default_rng(seed).lognormal(1.8, 1, count).astype(int)
    return [part.tolist() for part in np.split(np.arange(lengths.sum()) + first, np.cumsum(lengths)[:-1])]


def parquet(path, documents, group=25, kind=None):
    table = pa.table({"ids": pa.array(documents, pa.list_(kind or pa.int32())), "n": range(len(documents))})
    pq.write_table(table, path, row_group_size=group)
    return stoker.read(path)


def loader(dataset, batch_size=4, **options):
    return stoker.Loader(dataset, batch_size, **{"num_workers": 0, "output": "numpy", **options})


def rows_of(batches):
    return [tuple(row) for batch in batches for row in batch["ids"].tolist()]


def pieces_in(batches, pad=0):
    """Checks the labels of every row on the way."""
    pieces = []
    for batch in batches:
        assert list(batch) == ["ids", "segment_ids", "positions"]
        for ids, segments, positions in zip(*(column.tolist() for column in batch.values()), strict=True):
            own = [
                [t for t, s in zip(ids, segments, strict=True) if s == n + 1] for n in range(max(segments))
            ]
            rest = LENGTH - sum(map(len, own))
            assert ids == [token for piece in own for token in piece] + [pad] * rest
            assert positions == [at for piece in own for at in range(len(piece))] + [0] * rest
            pieces += own
    return sorted(pieces)


def cut(documents):
    return sorted(doc[at : at + LENGTH] for doc in documents if doc for at in range(0, len(doc), LENGTH))


@pytest.mark.parametrize("kernel", [packing.kernel, plain])
@pytest.mark.parametrize("group", [3, 25, 1000])
def test_no_token_is_lost_and_only_long_documents_are_cut(tmp_path, monkeypatch, kernel, group):
    monkeypatch.setattr(packing, "kernel", kernel)
    documents = [*corpus(300), None, []]
    packed = parquet(tmp_path / "a.parquet", documents, group).pack_tokens("ids", LENGTH, pad_value=-1)
    for options in ({}, {"shuffle": True, "shuffle_window": 30, "num_workers": 2}):
        batches = list(loader(packed, **options))
        assert pieces_in(batches, -1) == cut(documents)
        assert len(rows_of(batches)) == len(packed)
    assert {name: column.dtype for name, column in batches[0].items()} == dict.fromkeys(
        packed.columns, np.int32
    )
    assert tuple(packed[5]["ids"]) == rows_of(loader(packed))[5]


def test_it_packs_tables_subsets_and_concatenations(tmp_path):
    documents = corpus(200)
    stored = parquet(tmp_path / "a.parquet", documents)
    order = np.random.default_rng(0).permutation(200)[:150]
    matrix = np.arange(1, 61, dtype=np.uint16).reshape(12, 5)
    for dataset, expected in [
        (stoker.from_table({"ids": documents}), documents),
        (stoker.from_table({"ids": matrix}), matrix.tolist()),
        (stored.take(order), [documents[n] for n in order]),
        (stored.filter(lambda row: row["n"] % 3), [doc for n, doc in enumerate(documents) if n % 3]),
        (stoker.concat([stored.take(9), stored]), documents[:9] + documents),
    ]:
        assert pieces_in(loader(dataset.pack_tokens("ids", LENGTH), shuffle=True)) == cut(expected)
    packed = stored.pack_tokens("ids", LENGTH)
    assert pieces_in(batch for part in packed.split(0.7, 0.3) for batch in loader(part)) == cut(documents)
    for _ in range(2):
        assert pieces_in(loader(packed.cache())) == cut(documents)
    assert pieces_in(loader(packed.map(lambda row: row), num_workers=1, executor="processes")) == cut(
        documents
    )
    assert [list(next(iter(loader(packed.select(name))))) for name in packed.columns] == [
        [n] for n in packed.columns
    ]


def test_a_tokenizer_runs_once_and_bad_lines_reach_the_loader(tmp_path):
    documents, log = corpus(120), tmp_path / "log"
    lines = [json.dumps({"text": " ".join(map(str, doc))}) for doc in documents]
    lines[7], lines[50], lines[60] = '{"text": "one"}', '{"text": ', '{"text": "drop"}'
    (tmp_path / "a.jsonl").write_text("\n".join(lines))

    def tokenize(row):
        with open(log, "a") as file:
            file.write(".")
        return None if row["text"] == "drop" else {"ids": [int(word) for word in row["text"].split()]}

    packed = stoker.read(tmp_path / "a.jsonl").map(tokenize).cache().pack_tokens("ids", LENGTH)
    assert "not counted yet" in repr(packed)
    assert not log.exists()
    expected = cut(doc for n, doc in enumerate(documents) if n not in (7, 50, 60))
    with loader(packed, on_error="skip") as skipping:
        assert pieces_in(skipping) == expected
        assert skipping.report().skipped == 2
    assert len(log.read_text()) == 119
    with pytest.raises(stoker.DataError, match=r"a\.jsonl, line 8.*ValueError"):
        list(loader(packed))
    clear_caches()
    assert pieces_in(loader(packed, on_error="skip")) == expected


def test_a_null_token_fails_only_its_own_document(tmp_path):
    packed = parquet(tmp_path / "a.parquet", [[1, 2], [3, None], [4]]).pack_tokens("ids", LENGTH)
    assert pieces_in(loader(packed, on_error="skip", max_error_rate=1)) == [[1, 2], [4]]
    with pytest.raises(stoker.DataError, match=r"document 1 has a null"):
        list(loader(packed))


def test_a_document_whose_length_has_changed_is_an_error(tmp_path):
    (size := tmp_path / "size").write_text("3")
    made = stoker.from_table({"n": [1, 2]}).map(lambda row: {"ids": [1] * int(size.read_text())})
    packed = made.cache().pack_tokens("ids", LENGTH)
    assert len(packed) == 1
    size.write_text("2")
    clear_caches()
    with pytest.raises(stoker.DataError, match=r"had 3 tokens.*now has 2"):
        list(loader(packed))


@pytest.fixture
def reads(monkeypatch):
    """The block and the rows of each read of a Parquet file."""
    seen, read = [], ParquetSource.read
    monkeypatch.setattr(
        ParquetSource, "read", lambda *call: seen.append((call[1], call[2].tolist())) or read(*call)
    )
    return seen


@pytest.mark.parametrize(
    ("group", "options"), [(10, {"shuffle": True, "shuffle_window": 40}), (1000, {"memory": 30_000})]
)
def test_an_epoch_reads_each_document_once_and_each_block_forwards(tmp_path, reads, group, options):
    packed = parquet(tmp_path / "a.parquet", corpus(400), group).pack_tokens("ids", LENGTH)
    count = len(packed)
    reads.clear()
    assert len(rows_of(loader(packed, **options))) == count
    by_block = {}
    # A read may run on into the small row groups that follow its block.
    for block, rows in reads:
        for row in rows:
            by_block.setdefault(block + row // group, []).append(row % group)
    assert list(by_block.values()) == [list(range(min(group, 400)))] * -(-400 // group)


def test_stored_lengths_are_measured_once_until_the_file_changes(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(reading, "_WORTH_AN_INDEX", 0)
    for documents in (corpus(100), corpus(100, seed=1)):
        count = len(parquet(tmp_path / "a.parquet", documents).pack_tokens("ids", LENGTH))
        reads.clear()
        packed = stoker.read(tmp_path / "a.parquet").pack_tokens("ids", LENGTH)
        assert (len(packed), reads) == (count, [])
        assert pieces_in(loader(packed)) == cut(documents)


@pytest.fixture(params=["alone", "mixed"])
def build(request, tmp_path):
    parquet(tmp_path / "a.parquet", corpus(70), 10)
    parquet(tmp_path / "b.parquet", corpus(40, 1, first=10_000), 10, pa.int64())

    def fresh(length=LENGTH):
        parts = [stoker.read(tmp_path / f"{name}.parquet").pack_tokens("ids", length) for name in "ab"]
        return parts[0] if request.param == "alone" else stoker.mix(parts, [2, 1])

    return fresh


ORDER = {"shuffle": True, "shuffle_window": 20, "seed": 3}


def test_a_checkpoint_at_any_step_gives_the_batches_of_an_unbroken_run(build):
    unbroken, states, batches = loader(build(), 6, **ORDER), [], []
    for _ in range(2):
        for batch in unbroken:
            batches.append(batch)
            states.append(json.dumps(unbroken.state_dict()))
    dataset = build()
    for step, state in enumerate(states[:-1], 1):
        with loader(dataset, 6, **ORDER) as resumed:
            resumed.load_state_dict(json.loads(state))
            end = len(unbroken) * (1 if step < len(unbroken) else 2)
            assert rows_of(resumed) == rows_of(batches[step:end])
    with pytest.raises(stoker.ConfigError):
        loader(build(LENGTH + 1), 6, **ORDER).load_state_dict(json.loads(states[0]))


@pytest.mark.parametrize(("before", "after", "steps"), [(1, 3, 4), (3, 2, 2), (4, 1, 1)])
def test_a_resume_on_other_ranks_gives_each_remaining_row_once(build, before, after, steps):
    dataset, seen = build(), []
    for rank in range(before):
        with loader(dataset, 3, rank=rank, world_size=before, **ORDER) as first:
            batches = iter(first)
            seen += rows_of(next(batches) for _ in range(steps))
            state = first.state_dict()
    counts = set()
    for rank in range(after):
        with loader(build(), 2, rank=rank, world_size=after, **ORDER) as second:
            second.load_state_dict(state)
            batches = list(second)
        seen += rows_of(batches)
        counts.add(len(batches))
    assert sorted(seen) == sorted(rows_of(loader(dataset, **ORDER)))
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda d: d.pack_tokens("id", 8), 'Did you mean "ids"'),
        (lambda d: d.pack_tokens("ids", 0), "whole number"),
        (lambda d: d.pack_tokens("ids", 2**40), "whole number"),
        (lambda d: d.pack_tokens("ids", 8, pad_value=-100), "uint16, which cannot hold -100"),
        (lambda d: d.pack_tokens("n", 8), "int64.*tokenizer"),
        (lambda d: d.rename({"ids": "positions"}).pack_tokens("positions", 8), "rename"),
        (lambda d: d.pad("ids").pack_tokens("ids", 8), "own padding"),
        (lambda d: d.map(dict).pack_tokens("ids", 8), r"\.cache\(\)\.pack_tokens"),
        (lambda d: d.cache().map(dict).pack_tokens("ids", 8), r"\.cache\(\)\.pack_tokens"),
        (lambda d: stoker.mix([d, d], [1, 1]).pack_tokens("ids", 8), "on the parts"),
        (lambda d: len(d.map(lambda r: {"ids": [0.5]}).cache().pack_tokens("ids", 8)), "float32"),
        (lambda d: len(d.map(lambda r: {"ids": [[1, 2]]}).cache().pack_tokens("ids", 8)), "nested"),
        (lambda d: len(d.map(lambda r: {"ids": "a"}).cache().pack_tokens("ids", 8)), "lists or arrays"),
        (lambda d: len(loader(d.take([1]).pack_tokens("ids", 8))), "no rows"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, pack, message):
    with pytest.raises(stoker.ConfigError, match=message):
        pack(parquet(tmp_path / "a.parquet", [[1, 2], []], kind=pa.uint16()))
