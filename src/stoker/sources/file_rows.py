"""Which file each of a source's rows comes from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.core.keys import Ints
from stoker.protocols.source import Source
from stoker.storage import File


@dataclass(frozen=True, eq=False)
class FileRows:
    files: Sequence[File]
    #: The first row of each file, and then the number of all rows.
    starts: Ints

    def numbers(self, rows: Ints) -> Ints:
        """Returns the number of the file that holds each row."""
        return np.searchsorted(self.starts, rows, "right") - 1


def file_rows_of(source: Source) -> FileRows | None:
    """Returns None for a source whose rows are not those of several files, one file after another."""
    return getattr(source, "file_rows", None)
