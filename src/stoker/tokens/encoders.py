"""Users' tokenizers behind one interface, which turns many texts into one array of ids."""

from __future__ import annotations

import array
import base64
import json
import tempfile
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, describe
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of

NAME = "tokenize()"
#: The ids of several texts end to end, and the offset at which each text's start.
Encoded = tuple[NDArray[np.uint32], Ints]
#: `tokenizers` hands a call with several texts to threads of its own, which takes a fifth more time. So a
#: long text is a call by itself. Short ones share a call, since each call has to wait for the GIL again.
_LONG_TEXT, _CALL_CHARACTERS = 2 << 10, 32 << 10
#: gigatoken's names for the patterns by which tiktoken's own encodings split text.
_SPLITS = {"gpt2": "gpt2", "r50k_base": "gpt2", "cl100k_base": "gpt4", "o200k_base": "o200k"}


class Encoder:
    """A user's tokenizer. It adds no special token, and neither cuts nor pads."""

    #: Stands for all that decides the ids, in the keys of caches.
    key: object
    #: The texts that it takes as one token wherever they stand, with their ids.
    added: dict[str, int]
    #: Whether it is written in Python, and so belongs in a worker process.
    is_python = False

    def encode(self, texts: list[str]) -> Encoded:
        raise NotImplementedError

    def in_gigatoken(self, gigatoken: Any) -> Any:
        """Returns a new `gigatoken.Tokenizer` that should give the same ids, or None. It may raise."""
        return None


def encoder_of(tokenizer: Any) -> Encoder:
    """Libraries are told by their classes' names, so that none of them is imported."""
    bases = {(base.__module__.partition(".")[0], base.__name__): base for base in type(tokenizer).__mro__}
    if ("tiktoken", "Encoding") in bases:
        return _Tiktoken(tokenizer)
    if ("tokenizers", "Tokenizer") in bases or ("tokenizers", "BaseTokenizer") in bases:
        return RustEncoder(tokenizer, getattr(tokenizer, "encode_special_tokens", False))
    if ("transformers", "PreTrainedTokenizerBase") not in bases:
        raise ConfigError(
            f"{NAME} needs a tokenizer of Transformers, tokenizers or tiktoken, such as "
            f'AutoTokenizer.from_pretrained("gpt2"), not {type(tokenizer).__name__}. Or use .map().'
        )
    base = bases.get(("transformers", "TokenizersBackend")) or bases.get(
        ("transformers", "PreTrainedTokenizerFast")
    )
    # A subclass may change the text before its backend gets it.
    methods = ("__call__", "_encode_plus", "_batch_encode_plus")
    if base and all(getattr(type(tokenizer), name, None) is getattr(base, name, None) for name in methods):
        return RustEncoder(tokenizer.backend_tokenizer, tokenizer.split_special_tokens)
    return _PythonEncoder(tokenizer)


def joined(rows: list[Any]) -> Encoded:
    """Each row is a buffer of uint32."""
    return np.frombuffer(b"".join(rows), np.uint32), bounds_of(np.fromiter(map(len, rows), np.int64))


class RustEncoder(Encoder):
    """A tokenizer of `tokenizers`. Transformers changes the user's own with every call, so this is a copy."""

    def __init__(self, tokenizer: Any, splits_special: bool) -> None:
        try:
            settings = json.loads(tokenizer.to_str())
        except Exception as error:
            raise ConfigError(
                f"{NAME} cannot copy this tokenizer ({describe(error)}). Call it in .map() instead."
            ) from error
        if settings["model"].get("dropout") or getattr(getattr(tokenizer, "model", None), "alpha", None):
            raise ConfigError(
                f"{NAME}: this tokenizer's ids are random, by dropout or alpha. Call it in .map()."
            )
        self._json = json.dumps(settings | dict.fromkeys(("truncation", "padding", "post_processor")))
        self._splits_special = bool(splits_special)
        self.added = {token["content"]: token["id"] for token in settings["added_tokens"]}
        self.key = digest(self._json.encode(), self._splits_special)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @property
    def tokenizer(self) -> Any:
        # `cached_property` takes a lock before Python 3.12, which a fork might copy while it is held.
        if "_tokenizer" not in vars(self):
            from tokenizers import Tokenizer, models

            tokenizer = Tokenizer.from_str(self._json)
            if isinstance(tokenizer.model, models.Unigram):
                # The library reads scores back a last digit off, and then breaks ties in another way.
                model = json.loads(self._json)["model"]
                scores = list(map(tuple, model["vocab"]))
                tokenizer.model = models.Unigram(scores, model["unk_id"], model["byte_fallback"])
            tokenizer.encode_special_tokens = self._splits_special
            self._tokenizer = tokenizer
        return self._tokenizer

    def encode(self, texts: list[str]) -> Encoded:
        sizes = np.fromiter(map(len, texts), np.int64)
        short = np.flatnonzero(sizes < _LONG_TEXT)
        calls = np.split(short, np.flatnonzero(np.diff(np.cumsum(sizes[short]) // _CALL_CHARACTERS)) + 1)
        rows: list[Any] = [None] * len(texts)
        for call in [*(call.tolist() for call in calls), *np.argwhere(sizes >= _LONG_TEXT).tolist()]:
            encodings = self.tokenizer.encode_batch_fast([texts[at] for at in call], add_special_tokens=False)
            for at, encoding in zip(call, encodings, strict=True):
                # A list is the only form in which the library gives its ids.
                rows[at] = array.array("I", encoding.ids)
        return joined(rows)

    def in_gigatoken(self, gigatoken: Any) -> Any:
        return None if self._splits_special else gigatoken.Tokenizer.from_json(self._json)


class _Tiktoken(Encoder):
    """The text of a special token is ordinary text, as in `encode_ordinary`."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.added = {text: encoding.encode_single_token(text) for text in encoding.special_tokens_set}

    @cached_property
    def key(self) -> object:  # type: ignore[override]
        return digest(self._encoding._pat_str, self._ranks())

    def _ranks(self) -> bytes:
        ranks = sorted(self._encoding._mergeable_ranks.items(), key=lambda pair: pair[1])
        return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)

    def encode(self, texts: list[str]) -> Encoded:
        return joined([self._encoding.encode_to_numpy(text, disallowed_special=()) for text in texts])

    def in_gigatoken(self, gigatoken: Any) -> Any:
        if self._encoding.name not in _SPLITS:
            return None
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._ranks())
            file.flush()
            return gigatoken.Tokenizer.from_tiktoken(file.name, _SPLITS[self._encoding.name], {})


class _PythonEncoder(Encoder):
    is_python = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.key, self.added = tokenizer, tokenizer, tokenizer.get_added_vocab()

    def encode(self, texts: list[str]) -> Encoded:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return joined([array.array("I", self._tokenizer(text, **options)["input_ids"]) for text in texts])
