import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

def log_mel(samples: _Floats, window: _Floats, hop: int, weights: _Floats, out: _Floats) -> bool: ...
