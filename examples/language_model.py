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
from torch import nn
from transformers import AutoTokenizer

import stoker

WIDTH, HEADS, LAYERS = 64, 4, 2


def write_stories(path: Path, count: int) -> None:
    rng = random.Random(0)
    animals, places = ["fox", "heron", "badger", "otter"], ["river", "orchard", "old mill", "forest"]
    deeds = ["slept by", "ran to", "looked for food near", "hid from the rain in"]
    with open(path, "w") as file:
        for _ in range(count):
            animal, sentences = rng.choice(animals), range(int(rng.lognormvariate(1, 1)) + 1)
            text = " ".join(f"The {animal} {rng.choice(deeds)} the {rng.choice(places)}." for _ in sentences)
            print(json.dumps({"text": text}), file=file)


class Model(nn.Module):
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(length, WIDTH)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False)

    def forward(self, tokens, segment_ids, positions):
        """The loss of predicting each token from those before it in its own document."""
        seen = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        states = self.tokens(tokens) + self.positions(positions)
        states = self.layers(states, mask=~seen.repeat_interleave(HEADS, dim=0))
        # The first token of a document is at position 0, and so is padding.
        follows = positions[:, 1:] > 0
        logits = states[:, :-1][follows] @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits, tokens[:, 1:][follows])


def train(path: str | Path, cache: str | None, options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    # The function takes only the tokenizer's core along, so that workers need not import Transformers.
    encoder, end, column = tokenizer.backend_tokenizer, tokenizer.eos_token_id, options.column

    def tokenize(row: dict) -> dict | None:
        return {"tokens": [*encoder.encode(row[column]).ids, end]} if row[column] else None

    documents = stoker.read_jsonl(path).select(column).map(tokenize).cache(cache)
    rows = documents.pack_tokens("tokens", options.length, pad_value=end)
    print(f"{len(documents):,} documents make {len(rows):,} rows of {options.length:,} tokens.")

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Model(len(tokenizer), options.length).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    with stoker.Loader(rows, options.batch_size, shuffle=True, device=device) as loader:
        epochs = chain.from_iterable(repeat(loader))
        for step, batch in enumerate(islice(epochs, options.steps), 1):
            loss = model(**batch)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if step in (1, options.steps) or step % 10 == 0:
                padding = (batch["segment_ids"] == 0).float().mean()
                print(f"Step {step}: loss {loss:.2f}, padding {padding:.1%}")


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
