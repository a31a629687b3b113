"""A bucket or a server: the choice of client, and retries."""

from __future__ import annotations

import os
import random
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stoker.core.errors import DataError
from stoker.storage.addresses import is_http, plain_path, split_url
from stoker.storage.options import StorageOptions
from stoker.storage.remote.client import Client, Passing, Response, Throttled, Unreachable, Unsized
from stoker.storage.remote.in_flight import in_flight
from stoker.storage.remote.object_client import ObjectClient
from stoker.storage.remote.settings import settings_for
from stoker.storage.remote.url_client import UrlClient

T = TypeVar("T")

#: URLs that obstore would change: with a query, an empty or dotted part, or an escape that hides one.
_UNUSUAL = re.compile(r"\?|[^:]//|/\.\.?(/|$)|/$|%(2[EeFf]|[01]|7[Ff])")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 8.0
# The user's own generator is neither drawn from nor, being seeded alike on every rank, any good for jitter.
_jitter = random.SystemRandom()


class Host:
    def __init__(self, origin: str, options: StorageOptions, one_of_many: bool) -> None:
        settings = settings_for(origin, options.storage_options)
        self._urls = UrlClient(origin, settings) if is_http(origin) else None
        # Links from all over the web would each pay milliseconds for a store that serves one request.
        self.objects = None if one_of_many and self._urls else ObjectClient(origin, settings)
        self._retries = settings.max_retries
        self._reached = self._unsized = False
        self.ignores_ranges = False

    def stat(self, address: str) -> tuple[int, str]:
        """The file's size and version."""

        def attempt() -> Response:
            client = self._client(address)
            try:
                return client.head(address)
            except (PermissionError, DataError, Unsized):
                # Some servers answer nothing but GET.
                if self._urls is None or client is self._urls:
                    raise
            return self._urls.head(address)

        reply = self.retrying(attempt)
        assert reply.size is not None
        return reply.size, reply.version

    def fetch(self, address: str, span: tuple[int, int] | None, consume: Callable[[Response], T]) -> T:
        """`consume` of the reply. Where the body breaks off, it is called again with a new one."""
        return self.prepare(address, span, consume)()

    def prepare(
        self, address: str, span: tuple[int, int] | None, consume: Callable[[Response], T]
    ) -> Callable[[], T]:
        """`fetch`, to be called later. URLs are parsed far quicker together than each on its own thread."""
        get = self._client(address).getter(address, span)

        def attempt() -> T:
            began = time.perf_counter()
            try:
                reply = get()
            except Unsized:
                if self._urls is None:
                    raise DataError("the store sent a reply without a length.") from None
                self._unsized = True
                reply = self._urls.get(address, span)
            in_flight.note_reply(time.perf_counter() - began)
            return consume(reply)

        return partial(self.retrying, attempt)

    def retrying(self, attempt: Callable[[], T]) -> T:
        tries = 0
        while True:
            try:
                result = attempt()
                self._reached = True
                return result
            except Passing as failure:
                tries += 1
                # A host that has never answered is more likely misspelled than down.
                hopeless = isinstance(failure, Unreachable) and not self._reached and tries > 3
                if hopeless or tries > self._retries:
                    raise DataError(
                        f"{failure}, on the last of {tries} tries. Check the URL, the server and "
                        "the network; "
                        "max_retries and read_timeout in storage_options allow for more."
                    ) from None
                if isinstance(failure, Throttled):
                    in_flight.note_throttling()
            time.sleep(min(_FIRST_PAUSE * 2 ** min(tries - 1, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1))

    def _client(self, address: str) -> Client:
        unusual = _UNUSUAL.search(address) or ("%" in address and not plain_path(address).isprintable())
        client = (self._urls if unusual or self._unsized else None) or self.objects or self._urls
        assert client
        return client


_MANY_HOSTS = 16
_MOST_HOSTS = 256
_hosts: dict[tuple[str, int], Host] = {}
_lock = threading.Lock()


def host_of(address: str, options: StorageOptions) -> Host:
    """Each opened dataset has its own, so it sees the credentials of its time."""
    key = (split_url(address)[0], options.opened)
    host = _hosts.get(key)
    if host is None:
        with _lock:
            known = list(_hosts)
            if len(known) >= _MOST_HOSTS:
                # The first hosts of a dataset keep their stores; the latest are the cheap ones.
                _hosts.pop(known[-1] if known[0][1] == options.opened else known[0], None)
            many = sum(opened == options.opened for _, opened in known) >= _MANY_HOSTS
            host = _hosts.get(key) or _hosts.setdefault(key, Host(key[0], options, many))
    return host


def release(options: StorageOptions) -> None:
    """Closes one dataset's connections, and ends the threads if no other is reading."""
    in_flight.release()
    # Not under the lock: a loader's finalizer may call this in the middle of any code.
    for key in list(_hosts):
        if key[1] == options.opened:
            _hosts.pop(key, None)


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _hosts.clear()


os.register_at_fork(after_in_child=_forget_parent)
