"""Trains a small language model on JSON Lines, tokenized once and packed. Needs `transformers`.

python examples/language_model.py                 # on stories that it makes up
python examples/language_model.py corpus.jsonl    # one {"text": ...} a line; a folder or a URL will do too

GPT-2's tokenizer is downloaded from Hugging Face on first use.
"""

import argparse
import json
import random
import tempfile
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import stoker


def write_stories(path: Path, count: int) -> None:
    rng = random.Random(0)
    animals, places = ["fox", "heron", "badger", "otter"], ["river", "orchard", "old mill", "forest"]
    deeds = ["slept by", "ran to", "looked for food near", "hid from the rain in"]
    with open(path, "w") as file:
        for _ in range(count):
            animal, sentences = rng.choice(animals), range(int(rng.lognormvariate(1, 1)) + 1)
            text = " ".join(f"The {animal} {rng.choice(deeds)} the {rng.choice(places)}." for _ in sentences)
            print(json.dumps({"text": text}), file=file)


def small_model(vocabulary: int, length: int) -> GPT2LMHeadModel:
    """Without a cache, it keeps the documents of a row apart by their `position_ids`."""
    sizes = {"vocab_size": vocabulary, "n_positions": length, "n_embd": 64, "n_head": 4, "n_layer": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, use_cache=False))


def train(path: str | Path, cache: str | None, options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    documents = (
        stoker.read_jsonl(path).select(options.column).tokenize(tokenizer, options.column).cache(cache)
    )
    rows = documents.pack_tokens("input_ids", options.length, style="transformers")
    print(f"{len(documents):,} documents make {len(rows):,} rows of {options.length:,} tokens.")

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = small_model(len(tokenizer), options.length).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    with stoker.Loader(rows, options.batch_size, shuffle=True, device=device) as loader:
        epochs = chain.from_iterable(repeat(loader))
        for step, batch in enumerate(islice(epochs, options.steps), 1):
            loss = model(**batch).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if step in (1, options.steps) or step % 10 == 0:
                trained = (batch["labels"] >= 0).float().mean()
                print(f"Step {step}: loss {loss:.2f}, on {trained:.1%} of the batch's tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jsonl", nargs="?")
    parser.add_argument("--column", default="text")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a model's name, or a folder")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    if options.jsonl:
        train(options.jsonl, None, options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_stories(Path(scratch, "stories.jsonl"), 2000)
        train(Path(scratch, "stories.jsonl"), scratch, options)


if __name__ == "__main__":
    main()
