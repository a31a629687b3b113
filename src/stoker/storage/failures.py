"""What can go wrong with a read, in the same words for every kind of storage."""

from __future__ import annotations

import errno

from stoker.core.errors import DataError

#: The largest file that may be one row.
LARGEST_ROW = 2 << 30


class Changed(DataError):
    """A file is no longer the version that was opened."""

    def __init__(
        self, message: str = "the file changed after the dataset was opened. Open the dataset again."
    ):
        super().__init__(message)


def too_large() -> DataError:
    return DataError(
        f"the file is over {LARGEST_ROW >> 30} GiB, the limit for one row. Split it, or leave it out."
    )


def missing(location: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder", location)
