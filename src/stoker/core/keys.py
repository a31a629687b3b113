"""Keyed randomness.

Every random choice is a pure function of a 64-bit key, so it does not matter where or when it is computed.
Checkpoints depend on these exact values: golden tests pin them, and they must never change.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
#: A name and the settings that decide a step's result, in a fixed order. `cache()` hashes them to find its
#: folder, so they are a stored format: spelling or ordering them otherwise would orphan users' caches.
KeyParts = tuple[str, dict[str, Any]]

_STEP = np.uint64(0x9E3779B97F4A7C15)


def derive(*parts: int | str) -> int:
    """Hashes several parts into one key. Their order matters: (1, 2) and (2, 1) give unrelated keys."""
    text = "\0".join(part if isinstance(part, str) else f"#{int(part)}" for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def digest(*parts: object) -> str:
    """Returns a short, stable hash. Bytes-like values count by their contents, and others by `repr`."""
    state = hashlib.blake2b(digest_size=16)
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.tobytes()
        data = part if isinstance(part, bytes | bytearray | memoryview) else repr(part).encode()
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def key_parts(name: str, owner: object, *attributes: str) -> KeyParts:
    return name, {attribute: getattr(owner, attribute) for attribute in attributes}


def _scramble(x: Keys) -> Keys:
    """Applies SplitMix64's output function to `x`, in place."""
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def keys_for(key: int, numbers: NDArray[Any]) -> Keys:
    """Returns an independent key for each of `numbers`."""
    x = numbers.astype(np.uint64)
    x *= _STEP
    x += np.uint64(key)
    return _scramble(x)


def uniform(keys: Keys, count: int, first: int = 0) -> NDArray[np.float64]:
    """Returns `count` draws from [0, 1) for each key, from draw `first` on, shaped (keys, count)."""
    steps = np.arange(first + 1, first + count + 1, dtype=np.uint64) * _STEP
    return (_scramble(keys[:, None] + steps) >> np.uint64(11)) * 2.0**-53
