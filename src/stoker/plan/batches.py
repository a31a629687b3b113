"""How a share is cut into batches, so that every rank makes the same number of steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker.core.keys import Ints


@dataclass(frozen=True)
class Batching:
    world_size: int
    batch_size: int
    drop_last: bool
    equal_steps: bool = True
    #: With it, or with groups, `plan/cutting.py` takes the place of the methods below.
    max_tokens: float | None = None

    def steps(self, total: int, share: int | None = None) -> int:
        """Returns the steps of the rank with this `share` of `total` rows, or else the most of any rank."""
        if self.equal_steps:
            rows, per_step = total, self.world_size * self.batch_size
        else:
            rows, per_step = -(-total // self.world_size) if share is None else share, self.batch_size
        return rows // per_step if self.drop_last else -(-rows // per_step)

    def bounds(self, total: int, share: int, steps: Ints) -> Ints:
        """The position at which each of `steps` starts, in a share of `share` out of `total` rows.

        A share may end one step early. Its last batch is then halved; where that cannot be, the last
        bound lies one past the share, and that position repeats a row.
        """
        last = self.steps(total, share)
        bounds = np.minimum(np.minimum(steps, last) * self.batch_size, share)
        if last and not self.drop_last and share == (last - 1) * self.batch_size:
            if share >= last:
                bounds[steps == last - 1] -= self.batch_size // 2
            else:
                bounds[steps == last] += 1
        return bounds
