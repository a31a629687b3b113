"""Keyed permutations. Checkpoints depend on their exact values, which golden tests pin."""

from __future__ import annotations

import numpy as np

from stoker.core.keys import Ints, Keys, keys_for, uniform


def shuffled(count: int, key: int) -> Ints:
    """All of a random order of `range(count)`."""
    # With the index in its low bits every key is distinct, so any sorting algorithm gives the same order.
    numbers = np.arange(count, dtype=np.uint64)
    low = np.uint64((1 << max(count - 1, 1).bit_length()) - 1)
    keys = keys_for(key, numbers)
    keys &= ~low
    keys |= numbers
    keys.sort()
    keys &= low
    return keys.view(np.int64)


def fractions(count: int, key: int) -> np.ndarray:
    """`count` draws from [0, 1)."""
    return uniform(np.array([key], np.uint64), count)[0]


def permute(positions: Ints, count: int, key: int | Keys) -> Ints:
    """Some entries of a random order of `range(count)`, without a table. `key` may differ by position.

    A Feistel network permutes the next power of two; values that land past `count` go through it again.
    """
    bits = max((count - 1).bit_length(), 4)
    keys = np.asarray(key, np.uint64).reshape(-1)
    values = _feistel(positions.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= count)
    while len(outside):
        values[outside] = _feistel(values[outside], bits, keys if len(keys) == 1 else keys[outside])
        outside = outside[values[outside] >= count]
    return values.view(np.int64)


def _feistel(values: Keys, bits: int, keys: Keys) -> Keys:
    high_bits, low_bits = bits - bits // 2, bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
    # Narrow halves mix slowly, so small orders take more rounds.
    for turn in range(6 if bits >= 14 else 12):
        mixed = low + keys_for(turn, keys)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0x94D049BB133111EB)
        mixed >>= np.uint64(64 - high_bits)
        mixed ^= high
        high, low, high_bits, low_bits = low, mixed, low_bits, high_bits
    return (high << np.uint64(low_bits)) | low
