"""Users' tensors as arrays, without importing torch."""

from __future__ import annotations

import sys
from typing import Any

from numpy.typing import NDArray

from stoker.table.columns import BFLOAT16


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor_subclass(value: object) -> bool:
    """Whether it is, or is a list of, tensors whose class means something, such as torchvision's boxes."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return is_tensor(first) and type(first) is not sys.modules["torch"].Tensor


def from_tensor(tensor: Any) -> NDArray[Any]:
    """A view, where the tensor is on the CPU."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True)
