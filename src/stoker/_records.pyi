from typing import Any

import numpy as np
from numpy.typing import NDArray

_Ints = NDArray[np.int64]

def crc32c(
    data: NDArray[np.uint8], starts: _Ints, sizes: _Ints, portable: bool = False
) -> NDArray[np.uint32]: ...
def parse_examples(
    data: NDArray[np.uint8], starts: _Ints, sizes: _Ints, wanted: list[bytes]
) -> tuple[list[tuple[bytes, int, _Ints, _Ints, NDArray[Any]]], list[int]]: ...
