"""`stoker.rng()`, and the scope that tells it which row a user's function is working on."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import numpy as np

from stoker.core.errors import ConfigError
from stoker.core.fork_gate import fork_gate
from stoker.core.keys import derive

if TYPE_CHECKING:
    from stoker.protocols.transform import Context

_current = threading.local()


class RowScope:
    """Tells `rng()` which row a user's function is working on. A step calls `move_to` before each row."""

    def __init__(self, context: Context, salt: int = 0) -> None:
        self.context = context
        self.index = 0
        self._salt = salt
        self._generator: tuple[int, np.random.Generator] | None = None

    def __enter__(self) -> RowScope:
        fork_gate.enter()
        self._outer = getattr(_current, "scope", None)
        _current.scope = self
        return self

    def __exit__(self, *exception: object) -> None:
        _current.scope = self._outer
        fork_gate.leave()

    def move_to(self, index: int) -> None:
        self.index = index
        if self.context.on_row:
            self.context.on_row(self.context, index)

    def rewind(self) -> None:
        """Makes the row's draws start again."""
        self._generator = None

    def generator(self) -> np.random.Generator:
        if self.context.frozen_by:
            raise ConfigError(
                f"stoker.rng() was called at or before {self.context.frozen_by}, which would keep one "
                f"epoch's draws for good. Move the random step after {self.context.frozen_by}."
            )
        if self._generator is None or self._generator[0] != self.index:
            key = derive(self.context.key, int(self.context.ids[self.index]), self._salt)
            self._generator = (self.index, np.random.Generator(np.random.PCG64(key)))
        return self._generator[1]


def rng() -> np.random.Generator:
    """The random generator of the row that a `map` or `map_image` function is working on.

    It is fixed by the seed, the epoch, the row and the function's place in the pipeline, so the draws do
    not depend on workers or timing, and repeat after a resume. In `map_batches` it is the batch's.
    """
    scope: RowScope | None = getattr(_current, "scope", None)
    if scope is None:
        raise ConfigError("stoker.rng() works only inside a function that a dataset's step is running.")
    return scope.generator()
