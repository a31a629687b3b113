"""Requests through urllib3, for what obstore cannot do.

obstore sends custom headers after any redirect, hides a reply's headers, rewrites paths, refuses some valid
replies, needs a new store for each URL with a query, and does not survive a fork.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, urljoin

from stoker.core.errors import ConfigError, DataError, printable
from stoker.storage.addresses import display, is_http, split_url
from stoker.storage.remote.client import (
    CHUNK,
    RangesIgnored,
    Response,
    Throttled,
    Transient,
    failure_for,
    network_failure,
    version_of,
)
from stoker.storage.remote.connections import pool_for
from stoker.storage.remote.settings import PUBLIC_HEADERS, StoreSettings, seconds_of
from stoker.storage.secrets import error_code

T = TypeVar("T")

_URL_MARKS = "%/?:@!$&'()*+,;=[]"
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_TARGETS = 8192
#: A reply up to this size is read even if it is not wanted, because that keeps its connection open.
_SMALL_BODY = 1 << 14


def plain_url(address: str) -> str:
    """An HTTP address as it is sent: without its login, and with spaces and the like escaped."""
    origin, path, query = split_url(address)
    return display(origin) + quote(f"{path}?{query}" if query else path, _URL_MARKS, errors="surrogateescape")


class UrlClient:
    """One server, or one bucket whose keys `url_of` turns into signed URLs. It tries each request once."""

    def __init__(self, settings: StoreSettings, url_of: Callable[[str], str], *, stays: bool = False) -> None:
        """With `stays`, a redirect to another server is refused. Otherwise it is followed without secrets."""
        self._url_of, self._options, self._stays = url_of, settings.client, stays
        self._headers = {"user-agent": settings.client.get("user_agent", "stoker"), **settings.headers}
        self._headers.update(settings.s3_headers or {})
        self._timeout = seconds_of(settings.client["read_timeout"])
        #: For the files that are read in ranges: where each redirects to, or "" if it does not.
        self._targets: dict[str, str] = {}
        self._head_helps = True

    def may_redirect(self, address: str) -> bool:
        return self._targets.get(address) != ""

    def head(self, address: str) -> Response:
        url = self._url_of(address)
        self._targets.pop(address, None)
        # A URL with a query may be signed, and a signature is valid for GET alone.
        if self._head_helps and "?" not in url:
            reply = self._send("HEAD", url, self._headers)
            _finish(reply)
            if reply.status in (404, 429, 503):
                raise _failure(reply, "")
            if reply.status == 200 and (size := _size(reply)):
                self._remember(address, "")
                return Response(size, _version(reply), iter(()))
            self._head_helps = False
        reply = self._open(address, (0, 1))
        _finish(reply)
        # Only an empty file lacks a first byte.
        size = 0 if reply.status == 416 else _size(reply)
        if size is None:
            size = sum(map(len, self.get(address, None).chunks))
        return Response(size, _version(reply), iter(()))

    def header(self, url: str, name: str) -> str:
        """A header of the reply to a HEAD request, whatever its status, or "" if there is none."""
        with contextlib.suppress(Transient):
            reply = self._send("HEAD", url, self._headers)
            _finish(reply)
            return reply.headers.get(name, "")
        return ""

    def body(self, url: str) -> bytes:
        return b"".join(_chunks(self._follow(url, url, None)[0]))

    def try_out(self, url: str, span: tuple[int, int] | None = None) -> bool:
        """Makes a request only to see where it leads. Returns False if nothing is there."""
        try:
            _finish(self._follow(url, url, span)[0])
        except FileNotFoundError:
            return False
        except (PermissionError, DataError):
            # The real request, which follows, reports this.
            pass
        return True

    def get(self, address: str, span: tuple[int, int] | None) -> Response:
        reply = self._open(address, span)
        if reply.status == 416:
            raise _failure(reply, _finish(reply))
        if span and not reply.headers.get("Content-Range", "").startswith(f"bytes {span[0]}-"):
            reply.close()
            raise RangesIgnored
        return Response(_size(reply), _version(reply), _chunks(reply))

    def _open(self, address: str, span: tuple[int, int] | None) -> Any:
        url = self._url_of(address)
        if target := self._targets.get(address):
            # A target that has expired, or fails in any other way, is looked up again.
            with contextlib.suppress(OSError, DataError, Transient):
                return self._follow(target, url, span)[0]
        reply, target = self._follow(url, url, span)
        if span:
            self._remember(address, "" if target == url else target)
        return reply

    def _remember(self, address: str, target: str) -> None:
        if len(self._targets) >= _MOST_TARGETS:
            self._targets = {}
        self._targets[address] = target

    def _follow(self, url: str, named: str, span: tuple[int, int] | None) -> tuple[Any, str]:
        """The reply at the end of the redirects, and its URL. `named` is the URL that the user gave."""
        for _ in range(_MOST_REDIRECTS):
            trusted = url is named or _is_same_server(named, url)
            if self._stays and not trusted:
                raise _redirect_refusal(named, url)
            headers = {name: v for name, v in self._headers.items() if trusted or name in PUBLIC_HEADERS}
            if span:
                headers["range"] = f"bytes={span[0]}-{span[1] - 1}"
            reply = self._send("GET", url, headers)
            if reply.status < 300 or reply.status == 416:
                return reply, url
            body = _finish(reply)
            if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                raise _failure(reply, body)
            url = _redirected(url, reply.headers["Location"])
        raise DataError(f"the server redirects more than {_MOST_REDIRECTS} times. Check the URL.")

    def _send(self, method: str, url: str, headers: Mapping[str, str]) -> Any:
        origin = split_url(url)[0]
        pool, absolute = _guarded(pool_for, origin, self._options)
        return _guarded(
            pool.urlopen,
            method,
            url if absolute else url[len(origin) :],
            headers=headers,
            timeout=self._timeout,
            retries=False,
            redirect=False,
            assert_same_host=False,
            preload_content=False,
            decode_content=False,
        )


def _redirected(url: str, location: str) -> str:
    with contextlib.suppress(ValueError):
        # http.client decodes headers as Latin-1, which keeps their bytes.
        target = urljoin(url, quote(location, _URL_MARKS + "#", "latin-1"))
        if is_http(target):
            return plain_url(target)
    raise DataError("the server redirects to something that is not an HTTP URL. Check the URL.")


def _redirect_refusal(named: str, url: str) -> ConfigError:
    first, second = (printable(display(split_url(one)[0]).rstrip("/")) for one in (named, url))
    return ConfigError(
        f"{first} redirects to {second}, which would get your session token, signature, customer's key or "
        "headers. If you trust that server, name it as the endpoint in storage_options. Otherwise use "
        "plain keys without headers, which never follow a redirect."
    )


def _is_same_server(named: str, url: str) -> bool:
    """Whether `url` has the origin of `named`, or only moves from HTTP to HTTPS on the usual ports."""
    first, second = (
        re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", split_url(one)[0].lower())
        for one in (named, url)
    )
    return second == first or (second == first.replace("http:", "https:") and not re.search(r":\d+$", first))


def _guarded(call: Callable[..., T], *arguments: Any, **named: Any) -> T:
    """Replaces urllib3's errors, which quote the URL, so that they are not even the new error's context."""
    try:
        return call(*arguments, **named)
    except ConfigError:
        raise
    except ValueError:
        failure: Exception = DataError("the URL, a header or an option holds something that HTTP forbids.")
    except Exception as error:
        failure = network_failure(repr(error))
    raise failure


def _finish(reply: Any) -> str:
    """Reads a reply whose body is of little interest, and returns the start of that."""
    body = b""
    with contextlib.suppress(Transient):
        body = _guarded(reply.read, _SMALL_BODY, decode_content=False)
    reply.close()
    return body.decode("latin-1")


def _failure(reply: Any, body: str) -> Exception:
    failure = failure_for(reply.status, error_code(body))
    if isinstance(failure, Throttled):
        failure.wait = told_wait(reply.headers)
    return failure


def told_wait(headers: Mapping[str, str]) -> float:
    """The seconds in `Retry-After`, which may be a date, or else in one of the drafts of `RateLimit`."""
    after = headers.get("Retry-After", "").strip()
    if moment := _timestamp(after):
        return max(moment - (_timestamp(headers.get("Date")) or time.time()), 0)
    resets = re.findall(r"\b(?:t|reset)=(\d+)", headers.get("RateLimit", ""))
    told = (after, *resets[:1], headers.get("RateLimit-Reset", ""))
    seconds = next((float(one) for one in told if re.fullmatch(r"\d+(\.\d+)?", one)), 0.0)
    # Some servers give the time of the reset in place of the seconds until then.
    return max(seconds - time.time(), 0) if seconds > 1e9 else seconds


def _timestamp(date: str | None) -> float:
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return parsedate_to_datetime(date or "").timestamp()
    return 0.0


def _size(reply: Any) -> int | None:
    if reply.status == 206:
        size = reply.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        size = reply.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _version(reply: Any) -> str:
    return version_of(reply.headers.get("ETag"), _timestamp(reply.headers.get("Last-Modified")))


def _chunks(reply: Any) -> Iterator[bytes]:
    with reply:
        while chunk := _guarded(reply.read, CHUNK, decode_content=False):
            yield chunk
