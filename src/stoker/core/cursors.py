"""The decoders that sources keep open between reads, limited by the bytes that they hold together."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import pyarrow as pa

#: The share of a run's `memory` that open cursors may hold.
_SHARE = 0.2
#: With less, even two or three blocks that are read side by side would keep closing each other's cursors.
_LEAST_BYTES = 32 << 20


class _Entry(NamedTuple):
    owner: object
    key: Hashable
    first_row: int
    cursor: Any
    nbytes: int


class OpenCursors:
    """The idle cursors of all the sources of one run. Past `most_bytes`, the least recently used are closed.

    Closing a cursor is always safe, since the next read of its block decodes from the block's start again.
    A read takes its cursor out and puts it back afterwards, so no two threads ever share one. Every change
    is one atomic operation on a dict: a loader's finalizer may call `clear` in the middle of any code, where
    a lock could deadlock.
    """

    def __init__(self, memory: int) -> None:
        self.most_bytes = max(int(_SHARE * memory), _LEAST_BYTES)
        self._entries: dict[object, _Entry] = {}

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that the idle cursors hold."""
        return sum(entry.nbytes for entry in self._entries.copy().values())

    def take(self, owner: object, key: Hashable, row: int) -> Any:
        """Removes and returns the cursor in this block that is nearest before `row`, or None."""
        # Two epochs, or two parts of a mix, may be at different places in one block.
        own = {t: e.first_row for t, e in self._entries.copy().items() if e.owner is owner and e.key == key}
        behind = (ticket for ticket in own if own[ticket] <= row)
        entry = self._entries.pop(max(behind, key=own.__getitem__, default=None), None)
        return entry.cursor if entry else None

    def keep(self, owner: object, key: Hashable, first_row: int, cursor: Any, nbytes: int) -> None:
        """Keeps a cursor that can still deliver the rows from `first_row` on.

        The newest stays even if it alone is over the limit, or each piece of its block would start again.
        """
        if not self.most_bytes:
            return
        older = list(self._entries)
        self._entries[object()] = _Entry(owner, key, first_row, cursor, nbytes)
        while older and self.nbytes > self.most_bytes:
            self._entries.pop(older.pop(0), None)

    def clear(self, owner: object = None) -> None:
        """Closes the cursors of one owner, or else all, and gives their memory back to the system."""
        tickets = [t for t, entry in self._entries.copy().items() if owner is None or entry.owner is owner]
        for ticket in tickets:
            self._entries.pop(ticket, None)
        if tickets:
            pa.default_memory_pool().release_unused()

    def close(self) -> None:
        """Closes all cursors, and keeps none that reads under way put back."""
        self.most_bytes = 0
        self.clear()
