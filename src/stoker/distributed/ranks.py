"""Which rank this process is, and of how many."""

from __future__ import annotations

import os
import sys
from typing import Any

from stoker.core.errors import ConfigError


def process_group() -> Any:
    """`torch.distributed` if its group has started, else None."""
    distributed: Any = sys.modules.get("torch.distributed")
    # Another thread may be in the middle of importing it.
    return distributed if hasattr(distributed, "is_initialized") and distributed.is_initialized() else None


def find_rank() -> tuple[int, int]:
    """From torch.distributed, else from torchrun's variables, else the only rank. Imports nothing."""
    if distributed := process_group():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not world_size:
        return 0, 1
    if not (rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size)):
        raise ConfigError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}, which name no rank. "
            "Correct them, or pass rank= and world_size= to the loader."
        )
    return int(rank), int(world_size)
