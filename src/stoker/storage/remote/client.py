"""What the two clients share: their protocol, and failures described without credentials.

A library's own exceptions quote signed URLs and servers' replies, which echo keys. So they are never shown or
chained.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.core.errors import DataError

#: Bodies arrive in chunks of about this size, so that a request holds little memory.
CHUNK = 1 << 20
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired", "InvalidAuthenticationInfo")
_REGION_CODES = (
    "PermanentRedirect",
    "AuthorizationHeaderMalformed",
    "AuthorizationQueryParametersError",
    "IllegalLocationConstraintException",
)


@dataclass(slots=True)
class Response:
    #: The size of the whole file, or None where the server does not tell it.
    size: int | None
    version: str
    #: The body, in bytes-like pieces. It must be read to its end or dropped.
    chunks: Iterator[Any]


class Client(Protocol):
    def head(self, address: str) -> Response: ...

    def get(self, address: str, span: tuple[int, int] | None) -> Response:
        """Requests the whole file, or its bytes from `span[0]` up to `span[1]`."""


class Transient(Exception):
    """A failure that may not happen again on another try."""


class Throttled(Transient):
    """The server asks for fewer requests."""

    #: The seconds for which it asks to be left alone, if it says.
    wait = 0.0


class Unreachable(Transient):
    """No connection could be made."""


class Expired(Transient):
    """The store no longer accepts the credentials. New ones may be available."""


class NoCredentials(Transient):
    """The service that hands out the machine's credentials did not answer."""


class WrongRegion(Transient):
    """The bucket is not in the region that was asked."""


class RangesIgnored(Exception):
    """The server answers a request for a range with the whole file."""


class Unparsed(Exception):
    """obstore refuses a header of the reply, or misses one, where other clients do not mind."""


def version_of(etag: str | None, modified: float) -> str:
    """A file's version. Quotes are removed, since a listing and a reply may quote one ETag differently."""
    return (etag or "").removeprefix("W/").strip('"') or (f"@{int(modified)}" if modified > 0 else "")


def failure_for(status: int, code: str = "") -> Exception:
    """The exception for an HTTP status, and for the error code that an object store sent with it."""
    answer = f"the server answered {status}{f' ({code})' if code else ''}"
    if code in _EXPIRED_CODES:
        return Expired(answer)
    if code in _REGION_CODES:
        return WrongRegion(answer)
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"No such file: {answer}")
    if status in (401, 403):
        return denied(answer)
    if status in (429, 503):
        return Throttled(answer)
    if status == 408 or code == "RequestTimeout" or (status >= 500 and status != 501):
        return Transient(answer)
    return DataError(f"{answer}. Check the URL and storage_options.")


def denied(answer: str) -> PermissionError:
    return PermissionError(
        errno.EACCES,
        f"Access is denied: {answer}. Check the credentials in storage_options, the environment or the URL",
    )


def network_failure(text: str) -> Exception:
    """The exception for a failure below HTTP, which libraries describe only in words."""
    text = re.sub(r"\w+://\S+", "", text).lower()
    if "too many open files" in text:
        return OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if "certificate" in text:
        return DataError(
            "the server's certificate is not trusted. Give its authority's in storage_options, as "
            "root_certificate."
        )
    if "refused" in text:
        return Unreachable("the connection was refused")
    if re.search("unreachable|no route", text):
        return Unreachable("there is no route to the host")
    if re.search("dns error|failed to resolve", text):
        return Unreachable("the host was not found")
    return Transient("the reply stalled" if re.search("timed ?out|timeout", text) else "the connection broke")
