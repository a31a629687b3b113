"""What the two clients share: their protocol, and failures in words that hold no credentials.

A library's own exceptions quote signed URLs and servers' replies, which echo keys. So they are never shown or
chained.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.core.errors import DataError

#: Bodies arrive in chunks of about this size, so that a request holds little memory.
CHUNK = 1 << 20


@dataclass(frozen=True)
class Response:
    #: Of the whole file. None where the server does not tell.
    size: int | None
    version: str
    #: The body, in bytes-like pieces. It must be read to its end or dropped.
    chunks: Iterator[Any]


class Client(Protocol):
    def head(self, address: str) -> Response: ...

    def getter(self, address: str, span: tuple[int, int] | None) -> Callable[[], Response]:
        """What requests the whole file, or its bytes from `span[0]` up to `span[1]`."""


class Passing(Exception):
    """A failure that another try may not meet."""


class Throttled(Passing):
    """The server asks for fewer requests."""


class Unreachable(Passing):
    """No connection could be made."""


class RangesIgnored(Exception):
    """The server answers a request for a range with the whole file."""


class Unsized(Exception):
    """The server sends no Content-Length, which obstore insists on."""


def version_of(etag: str | None, modified: float) -> str:
    """A listing and a reply may quote the same ETag differently."""
    return (etag or "").removeprefix("W/").strip('"') or (f"@{int(modified)}" if modified > 0 else "")


def failure_for(status: int, detail: str = "") -> Exception:
    answer = f"the server answered {status}{detail}"
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"No such file: {answer}")
    if status in (401, 403):
        return PermissionError(
            errno.EACCES,
            f"Access is denied: {answer}. Check the credentials in storage_options, the environment "
            "or the URL",
        )
    if status in (429, 503):
        return Throttled(answer)
    if status == 408 or (status >= 500 and status != 501):
        return Passing(answer)
    return DataError(f"{answer}. Check the URL and storage_options.")


def network_failure(text: str) -> Exception:
    """Sorts the text of a failure below HTTP."""
    text = re.sub(r"\w+://\S+", "", text).lower()
    if "certificate" in text:
        return DataError(
            "the server's certificate is not trusted. Give its authority's in storage_options, as "
            "root_certificate."
        )
    if "refused" in text:
        return Unreachable("the connection was refused")
    if re.search("dns error|gaierror|unreachable", text):
        return Unreachable("the host was not found")
    return Passing("the reply stalled" if re.search("timed ?out|timeout", text) else "the connection broke")
