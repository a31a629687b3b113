"""Tokenizes through gigatoken, for as long as it gives the ids of the user's own tokenizer.

It must first agree on a set of awkward texts and on every added token. Libraries know different versions of
Unicode, so each rare character is compared when it is first seen, and a row with one that differs goes to the
user's tokenizer. Excerpts of the rows are compared too, and at any difference that tokenizer takes over.
"""

from __future__ import annotations

import importlib
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import is_shortage, printable, warn
from stoker.core.keys import Ints, derive
from stoker.table.flat import Flat, flatten
from stoker.tokens.encoders import Encoded, Encoder, joined

#: Real rows are compared in excerpts: some of the first that a copy gets, and then one now and again. The
#: user's tokenizer is up to 100 times slower, so this takes about 2% of the time.
_EXCERPT_BYTES, _FIRST_EXCERPTS, _BYTES_PER_EXCERPT = 1 << 10, 16, 4 << 20
#: gigatoken remembers every word and never forgets one, so a copy is replaced after this much text or work.
#: New words are what takes time, so the second limit holds for text that has little else.
_BYTES_PER_COPY, _SECONDS_PER_COPY = 256 << 20, 2.0
#: Libraries know different versions of Unicode, and so disagree on whether a new character is a letter. The
#: first time that one of three or four bytes is seen, it is compared in this text.
_CHARACTER_PROBE = "a{0}'s {0}12{0}Ab{0}.\n\n{0}"
_UNSEEN, _SAME, _DIFFERENT = range(3)
#: Text on which tokenizers' rules for spaces, digits, case and Unicode differ.
_PROBES = (
    "Hello, world! I'm sure THEY'LL say it's O'Neil's camelCaseHTTPServer_v2 at a/b\\c.",
    " 1 22 333 4444 55555 1234567890 3.14159 1,000,000 -7e10 \u0663\u0664\u0665\u0666 \u00b2\u00bd",
    "  two\t\ttabs\r\n\r\n\n    def f(x):\n        return {x: [x]};\n/\n \n\u00a0\u2003\u3000\x85 end  ",
    "caf\u00e9 cafe\u0301 \u212b \ufb01 \uff21\uff11 \u0130 \u00df \u01c5 \u2581",
    "\u200b\ufeff\ufffd\x00\x1b\x7f",
    "\u4f60\u597d\u3002\u30ab\u305f\ud55c\uae00 \u041c\u0438\u0440",
    " \u0633\u0644\u0627\u0645 \u0928\u092e\u0938\u094d",
    "\U0001f469\u200d\U0001f4bb \U0001f1f3\U0001f1f4 \u0e2a\u0e27\u0e31\u0e2a "
    + "a" * 70
    + "=" * 70
    + " " * 70,
    "\n",
    " ",
    "",
)


@dataclass
class _Copy:
    """One of gigatoken's tokenizers, which one thread uses at a time, and how much text it has had."""

    tokenizer: Any
    bytes_seen: int = 0
    seconds: float = 0.0

    def encode(self, texts: Flat) -> Encoded:
        import awkward as ak

        letters = ak.contents.NumpyArray(texts.values, parameters={"__array__": "char"})
        rows = ak.contents.ListOffsetArray(
            ak.index.Index64(texts.offsets), letters, parameters={"__array__": "string"}
        )
        began = time.thread_time()
        ids = self.tokenizer.encode_batch(ak.Array(rows), parallel=False).layout
        self.seconds += time.thread_time() - began
        self.bytes_seen += texts.values.size
        return ids.content.data, ids.offsets.data


class Accelerator:
    """It takes no lock, so that a fork finds it usable: a copy in use is simply not in the list."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._idle, self._is_off = encoder, list[_Copy](), False
        self._characters = np.full(0x110000, _UNSEEN, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerator, (self._encoder,)

    def encode(self, texts: pa.Array) -> Encoded | None:
        """Returns the ids of valid texts, or None if the user's tokenizer has to make them."""
        if (copy := self._take()) is None:
            return None
        flat = flatten(texts)
        assert flat is not None
        odd = self._rows_with_odd_characters(copy, flat)
        if (text := self._first_difference(copy, _excerpts(flat, copy.bytes_seen, odd))) is not None:
            self._is_off = True
            self._idle.clear()
            warn(
                f"gigatoken and your tokenizer give different ids for {printable(repr(text[:80]))}, so yours "
                "is used from here on. Earlier rows were compared only in samples. To use yours for all "
                "rows, uninstall gigatoken."
            )
            return None
        ids, offsets = copy.encode(flat)
        if copy.bytes_seen < _BYTES_PER_COPY and copy.seconds < _SECONDS_PER_COPY and not self._is_off:
            self._idle.append(copy)
        if not odd:
            return ids, offsets
        rows = np.split(ids, offsets[1:-1])
        for row in odd:
            rows[row] = self._encoder.encode([texts[row].as_py()])[0]
        return joined(rows)

    def _rows_with_odd_characters(self, copy: _Copy, texts: Flat) -> set[int]:
        """Returns the rows that hold a character which the two tokenizers treat differently."""
        assert texts.offsets is not None
        places, codes = _long_characters(texts.values)
        for code in np.unique(codes[self._characters[codes] == _UNSEEN]).tolist():
            differs = self._first_difference(copy, [_CHARACTER_PROBE.format(chr(code))])
            self._characters[code] = _DIFFERENT if differs else _SAME
        odd = places[self._characters[codes] == _DIFFERENT]
        return set((texts.offsets.searchsorted(odd, "right") - 1).tolist())

    def _take(self) -> _Copy | None:
        if self._is_off:
            return None
        try:
            return self._idle.pop()
        except IndexError:
            pass
        try:
            copy = _Copy(self._encoder.in_gigatoken(importlib.import_module("gigatoken")))
            added = [f"{one}a{one}b {one} c\n{one}\n {one}{one}" for one in self._encoder.added]
            if copy.tokenizer is not None and self._first_difference(copy, [*_PROBES, *added]) is None:
                return copy
        except Exception as error:
            # It is not installed, or does not support this kind of tokenizer.
            if is_shortage(error):
                raise
        self._is_off = True
        return None

    def _first_difference(self, copy: _Copy, texts: list[str]) -> str | None:
        if not texts:
            return None
        ids, offsets = self._encoder.encode(texts)
        for text, own in zip(texts, np.split(ids, offsets[1:-1]), strict=True):
            if not np.array_equal(copy.tokenizer.encode(text), own):
                return text
        return None


def _long_characters(data: NDArray[np.uint8]) -> tuple[Ints, NDArray[np.int32]]:
    """Returns the places and the code points of the characters that take three or four bytes of UTF-8."""
    places = np.flatnonzero(data >= 0xE0)
    first, second, third = (data[places + at].astype(np.int32) for at in range(3))
    codes = (first & 0x0F) << 12 | (second & 0x3F) << 6 | third & 0x3F
    longer = np.flatnonzero(first >= 0xF0)
    codes[longer] = codes[longer] << 6 | data[places[longer] + 3] & 0x3F
    return places, codes


def _excerpts(texts: Flat, seen: int, odd: set[int]) -> list[str]:
    """Returns the excerpts that are due after `seen` bytes. Each lies within a row that is not `odd`."""
    size, offsets = texts.values.size, texts.offsets
    assert offsets is not None
    count = (
        (seen + size) // _BYTES_PER_EXCERPT - seen // _BYTES_PER_EXCERPT + (0 if seen else _FIRST_EXCERPTS)
    )
    excerpts = []
    for number in range(count if size else 0):
        middle = derive(seen, number) % size
        row = int(offsets.searchsorted(middle, "right")) - 1
        start = max(int(offsets[row]), middle - _EXCERPT_BYTES // 2)
        stop = min(int(offsets[row + 1]), start + _EXCERPT_BYTES)
        if row not in odd:
            excerpts.append(texts.values[start:stop].tobytes().decode(errors="ignore"))
    return excerpts
