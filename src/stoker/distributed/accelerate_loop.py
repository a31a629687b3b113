"""What Accelerate expects of the loader that a training loop goes through.

On a single rank, a last batch that lost every row is omitted, and the gathered gradients then go into the
next epoch's first step.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from stoker.core.errors import ConfigError


class AccumulationLoop:
    """Tells `accelerator.accumulate` of an epoch's last batch, where it steps however few it has gathered.

    It is registered as Accelerate's own loaders are, but only where gradients are accumulated.
    """

    #: Read by Accelerate's gradient state. -1 tells `gather_for_metrics` to cut nothing off the last batch.
    end_of_dataloader, remainder = False, -1

    def __init__(self) -> None:
        state: Any = sys.modules.get("accelerate.state")
        accumulates = state and state.is_initialized() and state.GradientState().num_steps > 1
        self._state = state.GradientState if accumulates else None
        if self._state:
            self._state()._add_dataloader(self)

    def close(self) -> None:
        if self._state:
            self._state()._remove_dataloader(self)


def refuse_skipping(caller: FrameType) -> None:
    """`skip_first_batches` would build torch's loader around the sampler, which samples nothing."""
    if caller.f_code.co_name == "skip_first_batches":
        raise ConfigError(
            "skip_first_batches cannot be used with a stoker.Loader, which resumes by itself. Call "
            "accelerator.register_for_checkpointing(loader) before save_state and load_state, and loop "
            "over the loader as it is."
        )
