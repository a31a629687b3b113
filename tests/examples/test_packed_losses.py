"""Under Transformers' own models, a packed row has the loss of its documents taken one by one."""

import json

import pytest
import torch

import stoker
from tests.pretrained import downloaded

transformers = pytest.importorskip("transformers")

#: GPT-2 comes without a chat template.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def test_a_document_is_not_influenced_by_its_neighbours_in_a_row():
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 64, "n_head": 4, "n_layer": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, use_cache=False)
    model, documents = transformers.GPT2LMHeadModel(config).eval(), [[1, 2, 3], [4, 5, 6]]
    rows = stoker.from_table({"ids": documents}).pack_tokens("ids", 8, style="transformers")
    (batch,) = stoker.Loader(rows, 1)
    apart = [model(ids := torch.tensor([one]), labels=ids).loss for one in documents]
    torch.testing.assert_close(model(**batch).loss, sum(apart) / 2)


def test_a_packed_row_of_chats_has_the_loss_of_its_chats_one_by_one(tmp_path):
    folder = downloaded("distilbert/distilgpt2", "model.safetensors")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    chats = [
        [
            {"role": "user", "content": f"Where is the {animal}?"},
            {"role": "assistant", "content": f"The {animal} is at home."},
        ]
        for animal in ("fox", "heron", "otter")
    ]
    (path := tmp_path / "three.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    rows = stoker.stream(path).tokenize(tokenizer, "messages")
    rows = rows.pack_tokens(["input_ids", "labels"], 80, style="transformers")
    [batch] = stoker.Loader(rows, 1, num_workers=0)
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
