"""The parts of a `Loader` that the adapters for Lightning and the Trainer need, and that users do not.

Only this module reads a loader's private attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from stoker.core.errors import ConfigError, warn
from stoker.loading.options import Options
from stoker.plan.cut_plan import plan_for
from stoker.runtime.stats import Stats

if TYPE_CHECKING:
    from stoker.loader import Loader


@dataclass(frozen=True)
class LoaderView:
    """What a framework's adapter may ask of a loader, beyond its public methods."""

    loader: Loader

    @property
    def options(self) -> Options:
        return self.loader._options

    @property
    def rank(self) -> int:
        return self.loader._stream.order.rank if self.loader._stream else self.loader._planning()[1]

    @property
    def stats(self) -> Stats:
        """The counts of the current or last loop."""
        loop = (self.loader._stream or self.loader._progress).reported
        return loop.stats if loop else Stats()

    @property
    def restored_epoch(self) -> int | None:
        """The epoch of the state that was loaded, until the next loop begins."""
        if self.loader._stream:
            return self.loader._stream.restored_loop
        progress = self.loader._progress
        return progress.upcoming.epoch if progress.restored else None

    def next_loop(self) -> tuple[int, int]:
        """Returns the epoch that the next loop will be, and the number of its steps."""
        if self.loader._stream:
            start = self.loader._stream.next_loop()
            return start.loop, len(self.loader) - start.steps_done
        loop = self.loader._progress.next_loop(*self.loader._planning())
        return loop.number, loop.steps_left

    def steps_left_after_resize(self) -> int | None:
        """Returns the steps left of a restored epoch, if it was saved under another batching."""
        if self.loader._stream:
            return None
        (recipe, rank, batching), saved = self.loader._planning(), self.loader._progress.upcoming
        if recipe.steps or not saved.legs or saved.legs[-1].batching == batching:
            return None
        if saved.ends_its_pass(recipe, rank):
            return 0
        return plan_for(recipe, saved.epoch, saved.continued(batching), rank).steps

    def state_for_later(self) -> Callable[[], dict[str, Any]]:
        """Returns what gives the state of this moment. Only calling that takes the other ranks."""
        if stream := self.loader._stream:
            return partial(stream.state_dict, stream.progress())
        return partial(dict, self.loader.state_dict())

    def check_for(self, framework: str, *, trains: bool) -> None:
        """Refuses options that would lose rows or hang under a framework that counts the steps itself."""
        stream, options = self.loader._stream, self.options
        world_size = stream.order.world_size if stream else self.loader._planning()[2].world_size
        if not stream and self.loader._recipe.steps_vary and not options.steps:
            option = "max_tokens" if options.max_tokens else "group_by"
            raise ConfigError(
                f"With `{option}`, this loader's epochs differ in their number of batches, but {framework} "
                "counts them only once, and would leave some out. Pass the loader `steps`, which fixes that "
                f"number and loses no row: steps={len(self.loader)} is about one pass."
            )
        if trains and stream and not options.steps:
            warn(
                f"{framework} fetches a batch ahead from a loader that has no length, so a checkpoint from "
                "the middle of an epoch would leave that batch out. Pass the loader `steps`."
            )
        if trains and not options.equal_steps and world_size > 1:
            raise ConfigError(
                f"With equal_steps=False, {framework} cannot train on several ranks: one that has a step "
                "more would wait for the others for ever. Leave it out for training."
            )
