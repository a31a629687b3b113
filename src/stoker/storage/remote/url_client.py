"""Requests through the standard library, for the HTTP that obstore does not speak.

obstore needs a new store, which takes milliseconds, for each URL with a query. It also normalises paths, and
refuses a reply without a length.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

from stoker.core.errors import DataError
from stoker.storage.addresses import display, split_url
from stoker.storage.remote.client import (
    CHUNK,
    Passing,
    RangesIgnored,
    Response,
    failure_for,
    network_failure,
    version_of,
)
from stoker.storage.remote.settings import StoreSettings, seconds_of

_URL_MARKS = "%/?:@!$&'()*+,;=[]"
_OPENER_OPTIONS = ("root_certificate", "allow_invalid_certificates", "proxy_url")


class UrlClient:
    """One server. It tries each request once, on a connection of its own."""

    def __init__(self, origin: str, settings: StoreSettings) -> None:
        self._origin = display(origin)
        self._options = settings.client
        self._timeout = seconds_of(settings.client["read_timeout"])

    def head(self, address: str) -> Response:
        """Asks for one byte, since a signed URL is signed for GET alone."""
        with self._open(address, (0, 1), fine=416) as response:
            # Only an empty file lacks a first byte.
            if response.status == 416:
                return Response(0, _version(response), iter(()))
            size = _size(response)
            if size is None:
                size = sum(map(len, self.get(address, None).chunks))
            return Response(size, _version(response), iter(()))

    def getter(self, address: str, span: tuple[int, int] | None) -> Callable[[], Response]:
        return functools.partial(self.get, address, span)

    def get(self, address: str, span: tuple[int, int] | None) -> Response:
        response = self._open(address, span)
        if span and not response.headers.get("Content-Range", "").startswith(f"bytes {span[0]}-"):
            response.close()
            raise RangesIgnored
        return Response(_size(response), _version(response), _chunks(response))

    def _open(self, address: str, span: tuple[int, int] | None, fine: int = 0) -> Any:
        _, path, query = split_url(address)
        target = quote(f"{path}?{query}" if query else path, _URL_MARKS, errors="surrogateescape")
        request = urllib.request.Request(self._origin + target)
        if span:
            request.add_header("Range", f"bytes={span[0]}-{span[1] - 1}")
        for name, value in self._options.get("default_headers", {}).items():
            # A redirect may lead to a server that must not see them.
            request.add_unredirected_header(name, value)
        try:
            opener = _opener(*map(self._options.get, _OPENER_OPTIONS))
            return opener.open(request, timeout=self._timeout)
        except urllib.error.HTTPError as error:
            if error.code == fine:
                return error
            error.close()
            failure = failure_for(error.code)
        except (ValueError, http.client.InvalidURL):
            failure = DataError("the URL or a header holds a character that HTTP does not allow.")
        except (OSError, http.client.HTTPException) as error:
            failure = network_failure(repr(error))
        raise failure


@functools.lru_cache(maxsize=8)
def _opener(
    authority: str | bytes | None, unchecked: object, proxy: str | None
) -> urllib.request.OpenerDirector:
    context = ssl.create_default_context()
    if authority:
        context.load_verify_locations(cadata=authority if isinstance(authority, str) else authority.decode())
    if str(unchecked).lower() == "true":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = urllib.request.ProxyHandler(dict.fromkeys(("http", "https"), proxy) if proxy else None)
    return urllib.request.build_opener(proxies, urllib.request.HTTPSHandler(context=context))


def _size(response: Any) -> int | None:
    if response.status == 206:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        size = response.headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else None


def _version(response: Any) -> str:
    modified = 0.0
    with contextlib.suppress(ValueError, TypeError):
        modified = parsedate_to_datetime(response.headers.get("Last-Modified")).timestamp()
    return version_of(response.headers.get("ETag"), modified)


def _chunks(response: Any) -> Iterator[bytes]:
    with response:
        try:
            while chunk := response.read(CHUNK):
                yield chunk
            if not response.length:
                return
            failure: Exception = Passing("the reply was cut short")
        except (OSError, http.client.HTTPException) as error:
            failure = network_failure(repr(error))
    raise failure
