"""TFRecord's checksums and examples: natively, or in Python where that was not built."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import warn
from stoker.core.keys import Ints
from stoker.core.native import native_module
from stoker.sources.shards import plain_records


@dataclass(frozen=True)
class Feature:
    """The values that one feature has of one kind, in some records."""

    name: bytes
    kind: int
    rows: Ints
    counts: Ints
    #: Numbers, or for bytes a start and a size for each value.
    values: NDArray[Any]


@functools.cache
def _native() -> Any:
    if (module := native_module("records")) is None:
        warn(
            "TFRecord files are read in Python, slowly. Reinstall Stoker with a C++ compiler for full speed."
        )
    return module


def masked_checksums(data: NDArray[np.uint8], starts: Ints, sizes: Ints) -> NDArray[np.uint32]:
    sums = (_native() or plain_records).crc32c(data, starts, sizes)
    return ((sums >> 15) | (sums << 17)) + np.uint32(0xA282EAD8)


def parse_examples(
    data: NDArray[np.uint8], starts: Ints, sizes: Ints, wanted: Sequence[bytes] = ()
) -> tuple[list[Feature], list[int]]:
    """The wanted features (by default all), and the records that are other messages, with void values."""
    parse = (_native() or plain_records).parse_examples
    features, malformed = parse(data, starts, sizes, list(wanted))
    return [Feature(*feature) for feature in features], malformed
