import re
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

from examples import language_model  # noqa: E402


def test_a_document_is_not_influenced_by_its_neighbours_in_a_row():
    model = language_model.Model(20, 8)

    def loss(*columns):
        return model(*(torch.tensor([column]) for column in columns))

    packed = loss([1, 2, 3, 4, 5, 6, 0], [1, 1, 1, 2, 2, 2, 0], [0, 1, 2, 0, 1, 2, 0])
    apart = loss([1, 2, 3], [1, 1, 1], [0, 1, 2]) + loss([4, 5, 6], [1, 1, 1], [0, 1, 2])
    torch.testing.assert_close(packed, apart / 2)


def test_it_learns_with_gpt2s_tokenizer(monkeypatch, capsys):
    from huggingface_hub import try_to_load_from_cache

    downloaded = try_to_load_from_cache("openai-community/gpt2", "tokenizer.json")
    if not isinstance(downloaded, str):
        pytest.skip("GPT-2's tokenizer has not been downloaded. Run the example once.")
    folder = downloaded.removesuffix("tokenizer.json")
    monkeypatch.setattr(sys, "argv", ["example", "--tokenizer", folder, "--steps", "8", "--length", "32"])
    language_model.main()
    first, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first - 1
