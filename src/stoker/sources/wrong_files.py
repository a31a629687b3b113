"""Files that are not what their names say, for a reason that their first bytes show."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stoker.core.errors import DataError
from stoker.sources.contents import codec_of
from stoker.storage import File
from stoker.storage.downloads import is_lfs_pointer, is_web_page


def refuse_wrong_file(file: File, head: bytes) -> None:
    if is_lfs_pointer(head):
        raise DataError(f"{file.location} is a Git LFS pointer, not the data itself. Run `git lfs pull`.")
    if is_web_page(head):
        raise DataError(
            f"{file.location} is an HTML page, not data: perhaps a download failed, or its link was to a "
            "page about the file. Fetch the file itself."
        )


@contextlib.contextmanager
def explaining_wrong_file(file: File, must_be_plain: bool = False) -> Iterator[None]:
    """Where a local file fails to open, looks for a better reason than damage."""
    try:
        yield
    except DataError:
        head = b""
        # Asking a failing server again would double the wait.
        with contextlib.suppress(DataError, OSError):
            head = b"" if file.remote else file.read(0, 200)
        refuse_wrong_file(file, head)
        if must_be_plain and (codec := codec_of(head)):
            raise DataError(f"{file.location} is compressed as a whole with {codec}. Unpack it.") from None
        raise
