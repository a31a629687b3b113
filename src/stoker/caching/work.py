"""What a task does about a cache, wherever it runs: decode the rows that were kept, and keep the others."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker.caching import forms
from stoker.caching.forms import Encoded
from stoker.caching.journal import Writer
from stoker.core.errors import ConfigError, warn
from stoker.core.keys import Ints
from stoker.graph.work import Rows, TaskState, Timing, Work, timed
from stoker.protocols.transform import Wanted

NAME = "cache()"


@dataclass(frozen=True)
class Keeping(Work):
    """Makes `rows`, which stand at `slots`, and writes down what became of each unless it failed."""

    node: int
    writer: Writer
    rows: Ints
    slots: Ints
    parts: tuple[Work]

    def run(self, state: TaskState) -> Rows:
        earlier = len(state.failures)
        made = self.parts[0].run(state)
        failed = [failure.slot for failure in state.failures[earlier:]]
        with timed(state.timings, NAME, "storage", len(self.slots), self.node):
            if len(made.slots) + len(set(failed)) < len(self.slots):
                dropped = self.rows[~np.isin(self.slots, [*made.slots, *failed])]
                self.writer.add(dropped, None, np.zeros(0, np.uint8), np.zeros(len(dropped) + 1, np.int64))
            if len(made.slots):
                self._keep(made)
        return made

    def _keep(self, made: Rows) -> None:
        try:
            encoded = forms.encode(made)
        except ConfigError:
            raise
        except Exception as error:
            # An image that was opened lazily may turn out to be broken. The step that uses it fails its row.
            if len(made.slots) == 1:
                warn(f"{NAME} cannot keep a row ({type(error).__name__}), and computes it in every epoch.")
                return
            for row in range(len(made.slots)):
                self._keep(made.take(np.array([row])))
            return
        self.writer.add(self.rows[np.searchsorted(self.slots, made.slots)], *encoded)


@dataclass(frozen=True)
class Kept(Work):
    """The rows that a cache held, with those that `parts`, if any, makes."""

    records: tuple[Encoded, ...]
    wanted: Wanted
    #: Whether a user's function gets the rows next, and so must see the very objects that were kept.
    exact: bool
    read: Timing
    parts: tuple[Work, ...] = ()

    def run(self, state: TaskState) -> Rows:
        made = [part.run(state) for part in self.parts]
        made = [rows for rows in made if len(rows.slots)]
        state.timings.append(self.read)
        if not self.records:
            return made[0] if made else Rows({}, np.zeros(0, np.int64))
        with timed(state.timings, NAME, "storage", 0, self.read.node):
            if made or self.exact:
                return forms.together([*(part.exactly(None) for part in self.records), *made])
            return forms.as_columns(self.records, self.wanted)

    def size(self) -> int:
        return super().size() + (len(self.records[0].data) if self.records else 0)
