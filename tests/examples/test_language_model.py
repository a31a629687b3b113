import re
import sys

import pytest
import torch

import stoker
from tests.pretrained import downloaded

transformers = pytest.importorskip("transformers")

from examples import language_model  # noqa: E402


def test_a_document_is_not_influenced_by_its_neighbours_in_a_row():
    model, documents = language_model.small_model(20, 8).eval(), [[1, 2, 3], [4, 5, 6]]
    rows = stoker.from_table({"ids": documents}).pack_tokens("ids", 8, style="transformers")
    (batch,) = stoker.Loader(rows, 1)
    apart = [model(ids := torch.tensor([one]), labels=ids).loss for one in documents]
    torch.testing.assert_close(model(**batch).loss, sum(apart) / 2)


def test_it_learns_with_gpt2s_tokenizer(monkeypatch, capsys):
    folder = downloaded("openai-community/gpt2")
    monkeypatch.setattr(sys, "argv", ["example", "--tokenizer", folder, "--steps", "8", "--length", "32"])
    language_model.main()
    first, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first - 1
