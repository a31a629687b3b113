"""What frameworks find as `loader.sampler` and `loader.batch_sampler`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Sampler:
    """Lightning, and scripts written for DistributedSampler, announce an epoch here. It samples nothing."""

    set_epoch: Callable[[int], None]
    #: Lightning's DeepSpeed strategy asks for it.
    batch_size: int
