"""The loops of `stoker.tokens`. `stoker.tokens.plain` is the same in Python, and documents them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.core.keys import Ints

def best_fit(sizes: Ints, length: int) -> Ints: ...
def lay_out(
    tokens: NDArray[Any], starts: Ints, sizes: Ints, bounds: Ints, pad: NDArray[Any], out: NDArray[Any]
) -> None: ...
def label(
    sizes: Ints, bounds: Ints, segment_ids: NDArray[np.int32], positions: NDArray[np.int32]
) -> None: ...
def label_causal(sizes: Ints, bounds: Ints, targets: Ints, positions: Ints, labels: Ints) -> None: ...
def enclose(ids: NDArray[np.uint32], offsets: Ints, first: Ints, last: Ints, out: Ints) -> None: ...
