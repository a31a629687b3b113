"""Finished columns as torch tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.core.errors import DataError, describe
from stoker.table.columns import BFLOAT16
from stoker.table.finish import Ragged, Uncollated

from_numpy = torch.from_numpy


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Shares the memory of a writable array."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_tensors(value: Any) -> Any:
    """A finished column, or a row, with its arrays as tensors."""
    if isinstance(value, np.ndarray):
        return to_tensor(value) if value.dtype.kind in "biufcV" else value
    if isinstance(value, dict):
        return {name: to_tensors(member) for name, member in value.items()}
    if type(value) is tuple:
        return tuple(map(to_tensors, value))
    if isinstance(value, Ragged):
        return Ragged(*map(to_tensor, value))
    return collate(value) if isinstance(value, Uncollated) else value


def collate(rows: list[Any]) -> Any:
    try:
        return torch.utils.data.default_collate(rows)
    except (TypeError, RuntimeError, KeyError) as error:
        raise DataError(f"A batch cannot be collated ({describe(error)}). Pass a `collate_fn`.") from error


def collate_to_numpy(rows: list[Any]) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, collate(rows))
