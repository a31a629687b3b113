"""The errors of failed reads, which are worded alike for every kind of storage."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from stoker.core.errors import DataError, printable
from stoker.storage.addresses import display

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


@contextlib.contextmanager
def at_location(address: str) -> Iterator[None]:
    """Adds the file's location to any storage error that is raised inside the block."""
    try:
        yield
    except DataError as error:
        error.args = (f"{printable(display(address))}: {error}",)
        raise
    except OSError as error:
        error.filename = display(address)
        raise
