"""Keeps secrets at a store's endpoint, where obstore or Lance would take them along after a redirect.

Neither can be told to leave a redirect alone. So S3 is listed through `UrlClient` wherever its requests can
be signed here. Any other request is first made through `UrlClient`, to see that it stays at the endpoint.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote, urlencode

from stoker.storage.addresses import display, split_url
from stoker.storage.remote import aws, azure
from stoker.storage.remote.aws_headers import signed_with_headers
from stoker.storage.remote.object_client import ObjectClient
from stoker.storage.remote.settings import StoreSettings
from stoker.storage.remote.url_client import UrlClient, plain_url


class Gateway:
    """One bucket at its endpoint. A redirect to another server is a ConfigError, and is not followed."""

    def __init__(self, origin: str, settings: StoreSettings, objects: ObjectClient) -> None:
        self._origin, self._settings, self._objects = origin, settings, objects
        # None of these requests needs a customer's key.
        self._urls = UrlClient(replace(settings, s3_headers=None), plain_url, stays=True)
        self._is_s3 = aws.is_s3(origin)
        self._secret_of = aws.secret_lookup(settings.store) if self._is_s3 else None
        self.can_list = self._secret_of is not None
        self._files_stay = False

    def listing_page(self, query: Mapping[str, str]) -> bytes:
        """Returns the body of S3's reply to a request for the bucket with this query."""
        return self._urls.body(self._url("", query))

    def check_listing(self, folder: str) -> None:
        """Asks for a folder's first key."""
        if self._is_s3 or "base_url" in self._settings.store:
            query = {"list-type": "2", "max-keys": "1"}
        else:
            query = {"restype": "container", "comp": "list", "maxresults": "1"}
        self._urls.try_out(self._url("", query | ({"prefix": f"{folder}/"} if folder else {})))

    def check_file(self, key: str) -> bool:
        """Asks for a file's first byte, and returns False if there is no such file."""
        return self._urls.try_out(self._url(key, {}), (0, 1))

    def check_first_file(self, address: str) -> None:
        """Checks files until one is found, because checking each would double the requests."""
        self._files_stay = self._files_stay or self.check_file(split_url(address)[1])

    def _url(self, key: str, query: Mapping[str, str]) -> str:
        settings, extra = self._settings, urlencode(query, quote_via=quote)
        if not self._is_s3:
            bucket = display(self._origin).partition("://")[2].partition("@")[0].rstrip("/")
            url = f"{settings.endpoint}/{bucket}/{quote(key)}".removesuffix("/")
            return f"{url}?{'&'.join(filter(None, (extra, azure.signature(settings.store))))}"
        url = self._objects.presigned(key)
        if settings.anonymous:
            return f"{url.partition('?')[0]}?{extra}"
        if self._secret_of is None:
            # No query can be added to a role's signature. Without one, the bucket's URL lists all its keys.
            return url
        headers = {name: value for name, value in settings.headers.items() if name.startswith("x-amz-")}
        return signed_with_headers(f"{url}&{extra}", headers, self._secret_of)
