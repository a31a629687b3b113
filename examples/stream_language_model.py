"""Trains distilgpt2 straight from compressed text, and then instruction-tunes it on packed chats.

python examples/stream_language_model.py                            # on texts and chats that it makes up
python examples/stream_language_model.py "text/*.jsonl.zst" chats.jsonl

Texts are {"text": ...} a line, and chats {"messages": [{"role": ..., "content": ...}, ...]}. Nothing is
scanned or tokenized beforehand. Needs `transformers`, and downloads the model on first use.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker

#: GPT-2 comes without a chat template.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def make_up(folder: Path) -> tuple[Path, Path]:
    rng, texts, chats = random.Random(0), [], []
    for _ in range(2000):
        animal, place = rng.choice(["fox", "heron", "otter"]), rng.choice(["river", "orchard", "old mill"])
        texts.append({"text": f"The {animal} slept by the {place}. " * rng.randint(1, 4)})
        turns = {"user": f"Where is the {animal}?", "assistant": f"The {animal} is at home."}
        chats.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    paths = folder / "texts.jsonl.zst", folder / "chats.jsonl.zst"
    for path, rows in zip(paths, (texts, chats), strict=True):
        path.write_bytes(pa.compress("\n".join(map(json.dumps, rows)).encode(), "zstd"))
    return paths


def packed_texts(path, tokenizer, length: int) -> stoker.Stream:
    return stoker.stream(path).tokenize(tokenizer).pack_tokens("input_ids", length, style="transformers")


def packed_chats(path, tokenizer, length: int) -> stoker.Stream:
    """Only the assistant's turns have labels."""
    tokenizer.chat_template = tokenizer.chat_template or TEMPLATE
    chats = stoker.stream(path).tokenize(tokenizer, "messages")
    return chats.pack_tokens(["input_ids", "labels"], length, overlong="truncate", style="transformers")


def train(name: str, model, rows: stoker.Stream, options: argparse.Namespace) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with stoker.Loader(
        rows, options.batch_size, shuffle=True, steps=options.steps, device=model.device
    ) as loader:
        for step, batch in enumerate(loader, 1):
            # Without a cache, the model keeps a row's documents apart by their position_ids.
            loss = model(**batch, use_cache=False).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if step in (1, options.steps) or step % 10 == 0:
                print(f"{name}, step {step}: loss {loss:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="?")
    parser.add_argument("chats", nargs="?")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model's name, or a folder")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        texts, chats = make_up(Path(scratch))
        train("Texts", model, packed_texts(options.texts or texts, tokenizer, options.length), options)
        train("Chats", model, packed_chats(options.chats or chats, tokenizer, options.length), options)


if __name__ == "__main__":
    main()
