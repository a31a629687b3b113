"""The loops of `pack_tokens`. `stoker.tokens.plain` is the same in Python, and documents them."""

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
