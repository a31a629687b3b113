"""Models and tokenizers that `.ci/run` has downloaded. Tests never fetch one themselves."""

from pathlib import Path

import pytest


def downloaded(model, file="tokenizer.json"):
    """Returns the model's folder, or skips the test."""
    found = pytest.importorskip("huggingface_hub").try_to_load_from_cache(model, file)
    if not isinstance(found, str):
        pytest.skip(f"{model} has not been downloaded. .ci/run shows how.")
    return str(Path(found).parent)
