"""The options of `pack_tokens`, for a dataset and for a table in memory, against plain loops."""

import contextlib
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.protocols.transform import Context
from stoker.table.columns import take_rows
from stoker.tokens import packing, plain
from stoker.tokens.options import PackOptions
from stoker.tokens.segments import finishing_step
from stoker.tokens.table import pack_documents
from tests.tokens.test_pack_tokens import LENGTH, corpus, loader

CHOICES = list(itertools.product(["split", "truncate", "drop"], ["best_fit", "concat"]))


def documents_table(documents):
    labels = [[token if token % 3 else -100 for token in document] for document in documents]
    weights = [[token / 2 for token in document] for document in documents]
    ids = pa.array(documents, pa.list_(pa.uint16()))
    return pa.table({"ids": ids, "labels": pa.array(labels, pa.list_(pa.int32())), "weights": weights})


def in_memory(table, *arguments, finish=True, **options):
    types = {field.name: field.type for field in table.schema}
    options = PackOptions.of(None, types, *arguments, **options)
    return pack_documents({name: table[name] for name in types}, options, finish=finish), options


def all_rows(dataset, **options):
    batches = list(loader(dataset, **options))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def kept(documents, overlong):
    if overlong == "drop":
        return [document for document in documents if len(document) <= LENGTH]
    return [document[:LENGTH] if overlong == "truncate" else document for document in documents]


def check(rows, documents, method, most_padded):
    is_token = rows["segment_ids"] > 0
    ids = rows["ids"].astype(int)
    assert (ids[~is_token] == 0).all()
    assert (rows["labels"] == np.where(ids % 3, ids, -100)).all()
    assert (rows["weights"] == np.where(is_token, ids / 2, 0.25)).all()
    found = []
    for row, segments, positions in zip(ids, rows["segment_ids"], rows["positions"], strict=True):
        for number in range(1, segments.max() + 1):
            found.append(row[segments == number].tolist())
            assert positions[segments == number].tolist() == list(range(len(found[-1])))
    if method == "best_fit":
        assert sorted(found) == [d[at : at + LENGTH] for d in documents for at in range(0, len(d), LENGTH)]
        return
    assert ids[is_token].tolist() == [token for document in documents for token in document]
    starts = {document[0] for document in documents if document} | set(ids[:, 0].tolist())
    assert {piece[0] for piece in found} == starts
    assert (~is_token[:, -1]).sum() <= most_padded


@pytest.mark.parametrize(("overlong", "method"), CHOICES)
def test_columns_are_packed_alike_by_every_method(tmp_path, monkeypatch, overlong, method):
    monkeypatch.setattr(packing, "_RUN_ROWS", 8)
    documents = corpus(300)
    table, expected = documents_table(documents), kept(documents, overlong)
    dropped = len(documents) - len(expected)
    arguments = (table.column_names, LENGTH, {"labels": -100, "weights": 0.25}, overlong, method)
    packed, _ = in_memory(table, *arguments)
    assert (packed.dropped, packed.errors) == (dropped, {})
    check(packed.columns, expected, method, 1)

    pq.write_table(table, tmp_path / "a.parquet", row_group_size=25)
    dataset = stoker.read(tmp_path / "a.parquet").pack_tokens(*arguments)
    with pytest.warns(match=f"drops {dropped} of 300") if dropped else contextlib.nullcontext():
        rows = all_rows(dataset)
    check(rows, expected, method, len(dataset) // 8)
    assert [rows[name].dtype for name in table.column_names] == [np.uint16, np.int32, np.float64]
    shuffled = all_rows(dataset.select("ids"), shuffle=True, shuffle_window=20, num_workers=2)
    assert sorted(shuffled["ids"].tolist()) == sorted(rows["ids"].tolist())


@pytest.mark.parametrize("kernel", [packing.kernel, plain])
@pytest.mark.parametrize("columns", ["ids", ["labels", "ids"], ["ids", "weights"]])
def test_the_transformers_style_trains_on_no_padding_and_no_first_token(monkeypatch, kernel, columns):
    monkeypatch.setattr(packing, "kernel", kernel)
    table = documents_table(corpus(60)).select([columns] if isinstance(columns, str) else columns)
    bare = all_rows(stoker.from_table(table).pack_tokens(columns, LENGTH, 7))
    dataset = stoker.from_table(table).pack_tokens(columns, LENGTH, 7, style="transformers")
    expected = {
        "input_ids": bare["ids"],
        "position_ids": bare["positions"],
        "labels": np.where(bare["positions"] > 0, bare.get("labels", bare["ids"]).astype(int), -100),
    } | ({"weights": bare["weights"]} if "weights" in bare else {})
    assert dataset.columns == list(expected)
    for rows in (all_rows(dataset), in_memory(table, columns, LENGTH, 7, style="transformers")[0].columns):
        np.testing.assert_equal(rows, expected)
        assert [column.dtype for column in rows.values()][:3] == [np.int64] * 3
    for name in expected:
        np.testing.assert_equal(all_rows(dataset.select(name)), {name: expected[name]})


@pytest.mark.parametrize("style", [None, "transformers"])
def test_rows_may_be_finished_later_in_any_order(style):
    table, order = documents_table(corpus(60)), np.array([5, 0, 3])
    packed, options = in_memory(table, ["ids", "labels"], LENGTH, style=style, finish=False)
    later = finishing_step(options)(take_rows(packed.columns, order), Context(order))
    at_once = in_memory(table, ["ids", "labels"], LENGTH, style=style)[0].columns
    np.testing.assert_equal(later, take_rows(at_once, order))


@pytest.mark.parametrize("documents", [[], [[]], [[1] * 99]])
@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_no_tokens_make_no_rows(documents, method):
    packed, _ = in_memory(documents_table(documents), "ids", LENGTH, 0, "drop", method, "transformers")
    assert [column.shape for column in packed.columns.values()] == [(0, LENGTH)] * 3


def test_a_document_whose_columns_differ_in_length_is_bad():
    table = pa.table({"ids": [[1, 2], [3, 4], [5]], "labels": [[1, 2], [3], [5]]})
    message = 'document 1 has 2 entries in column "ids" but 1 in "labels"'
    packed, _ = in_memory(table, ["ids", "labels"], 3)
    assert packed.columns["labels"].tolist() == [[1, 2, 5]]
    assert message in str(packed.errors[1])
    with pytest.raises(stoker.DataError, match=message):
        all_rows(stoker.from_table(table).pack_tokens(["ids", "labels"], 3))


def test_a_checkpoint_of_another_method_is_refused_but_not_one_of_another_style():
    data = stoker.from_table(pa.table({"ids": [[1, 2, 3]] * 3}))
    state = loader(data.pack_tokens("ids", 4)).state_dict()
    loader(data.pack_tokens(["ids"], 4, style="transformers")).load_state_dict(state)
    with pytest.raises(stoker.ConfigError):
        loader(data.pack_tokens("ids", 4, method="concat")).load_state_dict(state)


def test_options_that_make_no_sense_are_refused_at_once():
    data = stoker.from_table(documents_table([[1]]))
    for column, options, message in [
        ("ids", {"overlong": "cut"}, 'must be "split" or "truncate" or "drop"'),
        ("ids", {"method": None}, 'must be "best_fit" or "concat"'),
        ("ids", {"style": "hf"}, 'must be None or "transformers"'),
        ("ids", {"pad_value": {"labels": -100}}, 'pad_value names "labels", but it packs "ids"'),
        (["ids", "labels"], {"pad_value": -100}, '"ids" is uint16, which cannot hold -100'),
        (["weights", "ids"], {}, "list of integers"),
        ("labels", {"style": "transformers"}, "needs tokens too"),
        ([], {}, "was given none"),
    ]:
        with pytest.raises(stoker.ConfigError, match=message):
            data.pack_tokens(column, 4, **options)
    with pytest.warns(RuntimeWarning, match='pack \\["ids", "labels"\\]'):
        data.pack_tokens("ids", 4, style="transformers")
