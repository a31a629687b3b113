"""A bucket or a server, and the choice of client for each request to it.

Headers, tokens and an SSE-C key stay behind when a request is redirected to another server, except that AWS's
own endpoints are trusted with S3's tokens and `x-amz-*` headers. `gateway.py` checks the requests that only
obstore or Lance can make.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import TypeVar

from stoker.core.errors import ConfigError, DataError, Outage, printable
from stoker.storage.addresses import display, is_http, is_hub, plain_path, split_url
from stoker.storage.failures import at_location
from stoker.storage.options import StorageOptions
from stoker.storage.remote import azure, runtime
from stoker.storage.remote.aws import is_s3, region_url
from stoker.storage.remote.client import (
    Client,
    Expired,
    RangesIgnored,
    Response,
    Throttled,
    Transient,
    Unparsed,
    WrongRegion,
)
from stoker.storage.remote.connections import close_connections
from stoker.storage.remote.gateway import Gateway
from stoker.storage.remote.hub import HubClient, place_of
from stoker.storage.remote.in_flight import in_flight
from stoker.storage.remote.object_client import ObjectClient
from stoker.storage.remote.retries import Retries
from stoker.storage.remote.s3_listing import S3Listing
from stoker.storage.remote.settings import options_to_check_lance, settings_for
from stoker.storage.remote.url_client import UrlClient, plain_url
from stoker.storage.shortages import patiently

T = TypeVar("T")
Store = ObjectClient | HubClient

#: URLs that obstore would change: those with a query, an empty or dotted part, or an escaped delimiter.
_UNUSUAL = re.compile(r"\?|[^:]//|/\.\.?(/|$)|/$|%(2[146-9A-Fa-f]|3[ABDabd]|40|5[BDbd]|[01]|7[Ff])")
#: After a server has throttled a request, the client that reads `Retry-After` is used for so many seconds.
_ATTENTIVE_SECONDS = 60


class Host:
    """Requests go through obstore, which is faster, unless they need something that only `UrlClient` does."""

    def __init__(self, origin: str, options: StorageOptions, *, one_of_many: bool) -> None:
        self._origin, self._options, self._one_of_many = origin, options, one_of_many
        self._http = is_http(origin)
        self._region: str | None = None
        self._reconnecting = threading.Lock()
        self._avoid_objects_until = 0.0
        self._last_read = _last_read_by(options.opened)
        if len(self._last_read) < 2:
            self._last_read.setdefault(origin, "")
        self.ignores_ranges = False
        self._urls: UrlClient | None = None
        self._objects: Store | None = None
        #: Set where obstore could take a secret along to another server.
        self.gateway: Gateway | None = None
        self._connect()
        self._retries = Retries(printable(display(origin).rstrip("/")), self._settings.max_retries)

    def _connect(self) -> None:
        self._settings = settings = settings_for(self._origin, self._options.storage_options, self._region)
        if is_hub(self._origin):
            self._objects = HubClient(self._origin, settings, self._options.commits)
            return
        if runtime.is_lost() and not (self._http or (is_s3(self._origin) and settings.signs_offline)):
            raise runtime.refusal(self._origin)
        # Links from all over the web would each pay milliseconds for a store that serves one request.
        skipped = self._http and (self._one_of_many or runtime.is_lost())
        objects = None if skipped else ObjectClient(self._origin, settings)
        if self._http:
            self._urls = UrlClient(settings, plain_url)
        elif objects and is_s3(self._origin):
            self._urls = UrlClient(settings, objects.signed_url)
        elif azure.has_signature_for_gateway(settings.store):
            self._urls = UrlClient(settings, partial(azure.signed_url, settings.store))
        if objects and not self._http and settings.could_leak and (settings.endpoint or is_s3(self._origin)):
            self.gateway = Gateway(self._origin, settings, objects)
        self._objects = objects
        if runtime.is_lost() or (settings.could_leak and not settings.needs_obstore):
            self._avoid_objects_until = float("inf")

    def store(self) -> Store:
        """It is replaced when the credentials are renewed."""
        assert self._objects
        return self._objects

    def lister(self, folder: str) -> Store | S3Listing:
        """The client for one try at listing a folder."""
        if self.gateway and self.gateway.can_list:
            return S3Listing(self._listing_page)
        if self.gateway:
            self.gateway.check_listing(folder)
        return self.store()

    def _listing_page(self, query: Mapping[str, str]) -> bytes:
        def attempt() -> bytes:
            assert self.gateway
            return self.gateway.listing_page(query)

        return self.retrying(attempt)

    def stat(self, address: str, *, for_ranges: bool = True) -> tuple[int, str]:
        """The file's size and version. With `for_ranges`, it also finds out where a URL redirects to."""

        def attempt() -> Response:
            client = self._urls if self._http and for_ranges else self._client(address)
            assert client
            try:
                return client.head(address)
            except Unparsed:
                pass
            except (PermissionError, DataError):
                # Some servers answer nothing but GET.
                if not self._http or client is self._urls:
                    raise
            return self._fallback().head(address)

        reply = self.retrying(attempt, address)
        assert reply.size is not None
        return reply.size, reply.version

    def fetch(self, address: str, span: tuple[int, int] | None, consume: Callable[[Response], T]) -> T:
        """Returns `consume` of the reply. Where the body breaks off, it is called again with a new reply."""
        return self.retrying(partial(self._fetch_once, address, span, consume), address)

    def _fetch_once(self, address: str, span: tuple[int, int] | None, consume: Callable[[Response], T]) -> T:
        began = time.perf_counter()
        try:
            reply = self._client(address, span).get(address, span)
        except Unparsed:
            reply = self._fallback().get(address, span)
        in_flight.note_reply(time.perf_counter() - began)
        result = consume(reply)
        if self._origin in self._last_read:
            self._last_read[self._origin] = address
        return result

    def retrying(self, attempt: Callable[[], T], address: str | None = None) -> T:
        """Calls `attempt` until it succeeds or its failure is final. `address` is the file that it reads."""
        tries, is_out = 0, None
        while True:
            tries += 1
            self._retries.wait_if_told()
            objects = self._objects
            try:
                result = patiently(attempt)
            except Transient as caught:
                failure = caught
            else:
                self._retries.reached = True
                return result
            if error := self._retries.final_error(failure, tries):
                break
            self._adapt_to(failure, objects)
            self._retries.pause(failure, tries)
            if tries == self._settings.max_retries:
                # Asked after the last try, a host that had just come back would put the blame on the file.
                is_out = self._is_out(address)
        if isinstance(error, ConfigError) or not (self._is_out(address) if is_out is None else is_out):
            raise error
        if isinstance(error, DataError):
            raise Outage(str(error))
        raise error from Outage("the store accepts the credentials for no file")

    def _is_out(self, failing: str | None) -> bool:
        """Whether the host fails for all files, and not only for this one."""
        good = self._last_read.get(self._origin)
        # Among links from all over the web, a host that is gone is an ordinary bad row.
        if self._http and (not good or len(self._last_read) > 1):
            return False
        if not good or good == failing:
            return True
        try:
            for _ in self._client(good, (0, 1)).get(good, (0, 1)).chunks:
                pass
        except Transient:
            return True
        except (OSError, DataError, RangesIgnored, Unparsed):
            pass
        return False

    def _adapt_to(self, failure: Transient, objects: Store | None) -> None:
        if isinstance(failure, Throttled) and self._http:
            until = time.monotonic() + failure.wait + _ATTENTIVE_SECONDS
            self._avoid_objects_until = max(self._avoid_objects_until, until)
        elif isinstance(failure, Expired | WrongRegion):
            with self._reconnecting:
                # Of the requests that have failed together, the first reconnects for all.
                if self._objects is objects:
                    if isinstance(failure, WrongRegion):
                        self._region = self._true_region(failure)
                    self._connect()

    def _true_region(self, failure: WrongRegion) -> str:
        """S3 names a bucket's region in its reply to any HEAD request, even one that it refuses."""
        region = ""
        if self._urls and not self._http:
            region = self._urls.header(region_url(self._origin, self._settings.store), "x-amz-bucket-region")
        if not re.fullmatch(r"[a-z0-9-]{1,40}", region) or region == self._region:
            raise DataError(
                f"{failure}, so the bucket is in another region or behind another endpoint. Give "
                '"region" or "endpoint_url" in storage_options.'
            )
        return region

    def _client(self, address: str, span: tuple[int, int] | None = None) -> Client:
        urls = self._urls
        if urls and (
            self._objects is None
            or time.monotonic() < self._avoid_objects_until
            or (self._http and (_is_unusual(address) or (span and urls.may_redirect(address))))
        ):
            return urls
        if self.gateway:
            self.gateway.check_first_file(address)
        return self.store()

    def _fallback(self) -> UrlClient:
        if self._urls is None:
            raise DataError(
                "the store's reply has no length, or a header that is not valid. Read the file by its "
                "https:// URL, which allows both."
            ) from None
        self._avoid_objects_until = float("inf")
        return self._urls


@lru_cache(maxsize=256)
def _last_read_by(opened: int) -> dict[str, str]:
    """The last file that a dataset has read from each of its first two hosts. It outlives `release`."""
    return {}


def _is_unusual(address: str) -> bool:
    return bool(_UNUSUAL.search(address)) or ("%" in address and not plain_path(address).isprintable())


_MANY_HOSTS = 16
_MOST_HOSTS = 256
_hosts: dict[tuple[str, int], Host] = {}
_lock = threading.Lock()


def host_of(address: str, options: StorageOptions) -> Host:
    """Each opened dataset has hosts of its own, which use the credentials that were current then."""
    key = (split_url(address)[0], options.opened)
    host = _hosts.get(key)
    if host is None:
        with _lock:
            known = list(_hosts)
            if len(known) >= _MOST_HOSTS:
                # The first hosts of a dataset keep their stores; the latest are the cheap ones.
                _hosts.pop(known[-1] if known[0][1] == options.opened else known[0], None)
            many = sum(opened == options.opened for _, opened in known) >= _MANY_HOSTS
            host = _hosts.get(key) or _hosts.setdefault(key, Host(key[0], options, one_of_many=many))
    return host


def pinned_hub(address: str, options: StorageOptions) -> HubClient:
    """Returns the client for an address on the Hub, once the commit of that address has been settled."""
    host = host_of(address, options)
    hub = host.store()
    assert isinstance(hub, HubClient)
    with at_location(address):
        host.retrying(partial(hub.commit, place_of(split_url(address)[1])))
    return hub


def check_lance_endpoint(address: str, for_lance: Mapping[str, str]) -> None:
    """Refuses an endpoint that redirects a Lance dataset's listing, manifests or data, if a secret would go.

    A gateway may redirect only large files, so the largest of each folder's first page is tried.
    """
    origin, root, _ = split_url(address)
    options = options_to_check_lance(address, for_lance)
    if options is None or not settings_for(origin, options).could_leak:
        return
    host = Host(origin, StorageOptions(options), one_of_many=False)

    def check(folder: str) -> None:
        if page := next(host.lister(folder).pages(folder, None), None):
            assert host.gateway
            host.gateway.check_file(max(page, key=lambda entry: entry[1])[0])

    for name in ("_versions", "data"):
        # Lance itself reports what is missing or denied.
        with contextlib.suppress(FileNotFoundError, PermissionError), at_location(address):
            host.retrying(partial(check, f"{root.strip('/')}/{name}".lstrip("/")))


def release(options: StorageOptions) -> None:
    """Closes one dataset's connections, and ends the threads if no other dataset is being read."""
    in_flight.release()
    close_connections()
    # Not under the lock: a loader's finalizer may call this in the middle of any code.
    for key in list(_hosts):
        if key[1] == options.opened:
            _hosts.pop(key, None)


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    runtime.abandon(list(_hosts.values()))
    _hosts.clear()


os.register_at_fork(after_in_child=_forget_parent)
