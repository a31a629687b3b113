import json
import re
import sys

import pytest
import torch

import stoker
from tests.pretrained import downloaded

transformers = pytest.importorskip("transformers")

from examples import stream_language_model as example  # noqa: E402


@pytest.fixture
def folder():
    return downloaded("distilbert/distilgpt2", "model.safetensors")


def test_distilgpt2_learns_from_texts_and_then_from_chats(folder, monkeypatch, capsys):
    options = ["--model", folder, "--steps", "3", "--length", "40", "--batch-size", "1"]
    monkeypatch.setattr(sys, "argv", ["example", *options])
    example.main()
    losses = list(map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out)))
    assert losses[1] < losses[0]
    assert losses[3] < losses[2]


def test_a_packed_row_of_chats_has_the_loss_of_its_chats_one_by_one(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    path = tmp_path / "three.jsonl"
    chats = [row["messages"] for row in stoker.stream(example.make_up(tmp_path)[1]).take(3)]
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    [batch] = stoker.Loader(example.packed_chats(path, tokenizer, 80), 1, num_workers=0)
    losses = []
    with torch.no_grad():
        for chat in chats:
            prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
            ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"])
            logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
        torch.testing.assert_close(
            model(**batch, use_cache=False).loss, torch.cat(losses).mean(), rtol=1e-4, atol=0
        )
