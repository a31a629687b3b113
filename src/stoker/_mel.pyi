import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

def mel_power(samples: _Floats, window: _Floats, hop: int, weights: _Floats, out: _Floats) -> bool: ...
