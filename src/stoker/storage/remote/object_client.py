"""Requests through obstore, which does its work outside the GIL."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

from stoker.core.errors import ConfigError, DataError, printable, quoted
from stoker.storage.addresses import AZURE_SCHEMES, display, is_http, plain_path, scheme_of
from stoker.storage.remote import aws, runtime
from stoker.storage.remote.aws_headers import signed_with_headers
from stoker.storage.remote.client import (
    CHUNK,
    Expired,
    NoCredentials,
    RangesIgnored,
    Response,
    Unparsed,
    WrongRegion,
    failure_for,
    network_failure,
    version_of,
)
from stoker.storage.remote.settings import StoreSettings
from stoker.storage.secrets import error_code, without_secrets

T = TypeVar("T")
#: A key, its size and its version.
Entry = tuple[str, int, str]

PAGE = 1000
BAD_KEY = 'a key has an empty part, "." or ".." as a part, or a control character. Rename it.'
#: Up to this size, which takes in a block of a shard, a body is fetched at once. Streaming it costs more.
_WHOLE_BODY = 5 << 20
_PAGE_RETRIES = 4
_SIGNED_FOR = timedelta(minutes=15)
_CREDENTIAL_SERVICES = re.compile("/latest/(api/token|meta-data/iam)|/computeMetadata/|/oauth2/token")
_HEADER_FAULTS = re.compile(
    r"MissingContentLength|InvalidLastModified|BadHeader|Invalid\w+ \{\s+source: ToStrError"
)
_STORES = {
    **dict.fromkeys(("s3", "s3a"), "S3Store"),
    **dict.fromkeys(("gs", "gcs"), "GCSStore"),
    **dict.fromkeys(AZURE_SCHEMES, "AzureStore"),
    **dict.fromkeys(("http", "https"), "HTTPStore"),
}


class BadUrl(ConfigError):
    """A URL that cannot be parsed. It is a bad row, and no wrong argument, if it comes from a column."""


class ObjectClient:
    """One bucket or server. It tries each request once."""

    def __init__(self, origin: str, settings: StoreSettings) -> None:
        self._origin, self._root, self._settings = origin, f"{origin}/", settings
        self._store = self._new_store(retries=0)

    def _new_store(self, retries: int) -> Any:
        shown, settings = display(self._origin).rstrip("/"), self._settings
        scheme = scheme_of(shown)
        if scheme not in _STORES:
            raise BadUrl(f"{printable(shown)}: a URL starts with file, s3, gs, az, hf, http or https.")
        try:
            import obstore.store
        except ImportError:
            raise ConfigError(
                f'{printable(shown)}: remote data needs the cloud extra: pip install "stoker[cloud]"'
            ) from None
        if is_http(shown) and settings.store:
            raise ConfigError(f"storage_options: {quoted(settings.store)} cannot be used with HTTP.")
        # An Azure URL's account is in the settings by now.
        url = re.sub("^gcs:", "gs:", shown).partition("@")[0]
        make = getattr(obstore.store, _STORES[scheme]).from_url
        if "aws_endpoint_url_s3" in settings.store:
            # `from_url` rejects this option.
            make, url = obstore.store.S3Store, url.partition("://")[2]
        try:
            return make(
                url, client_options=settings.client, retry_config={"max_retries": retries}, **settings.store
            )
        except Exception as error:
            cause = without_secrets(str(error).partition("\n")[0], {**settings.store, **settings.client})
            # obstore parses the URL first, and has classes of its own for all that follows.
            failure = BadUrl if type(error) is ValueError and not settings.store else ConfigError
        # With no descriptor free, obstore cannot read the certificates, and says only "builder error".
        os.close(os.open(os.devnull, os.O_RDONLY))
        raise failure(
            f"{printable(shown)}: {printable(cause.rstrip('.'))}. Check the URL and storage_options."
        )

    def head(self, address: str) -> Response:
        # The reply to a HEAD has no body that could explain a failure, and some gateways give a length of 0.
        with contextlib.suppress(DataError):
            _, size, version = _entry(self._request(self._store.head, self._key(address)))
            if size:
                return Response(size, version, iter(()))
        return self.get(address, None)

    def presigned(self, key: str) -> str:
        """The URL of a key of S3, with a signature that covers no header but the host."""
        import obstore

        return _guarded(obstore.sign, self._store, "GET", key, _SIGNED_FOR)

    def signed_url(self, address: str) -> str:
        """A URL by which another client can fetch an object of S3."""
        url, settings = self.presigned(self._key(address)), self._settings
        if settings.anonymous:
            return url.partition("?")[0]
        if settings.s3_headers and (secret_of := aws.secret_lookup(settings.store)):
            return signed_with_headers(url, settings.s3_headers, secret_of)
        return url

    def get(self, address: str, span: tuple[int, int] | None) -> Response:
        result = self._request(self._store.get, self._key(address), options={"range": span} if span else None)
        _, size, version = _entry(result.meta)
        return Response(size, version, _chunks(result, span[1] - span[0] if span else size))

    def pages(self, folder: str, after: str | None) -> Iterator[list[Entry]]:
        """Everything under a folder, however deep, from the key that follows `after`."""
        stream = self._request(self._store.list, folder or None, offset=after, chunk_size=PAGE)
        while page := _guarded(next, stream, None):
            yield [_entry(meta) for meta in page]

    def children(self, folder: str) -> tuple[list[str], list[Entry]]:
        """The folders and the files directly in a folder."""
        found = self._request(self._retrying_store.list_with_delimiter, folder or None)
        return list(found["common_prefixes"]), [_entry(meta) for meta in found["objects"]]

    @cached_property
    def _retrying_store(self) -> Any:
        """obstore gets all pages of a folder's children in one call, so only it can retry one of them."""
        return self._new_store(retries=min(self._settings.max_retries, _PAGE_RETRIES))

    def _request(self, call: Callable[..., T], *arguments: Any, **named: Any) -> T:
        if not runtime.claim():
            raise runtime.refusal(self._origin)
        return _guarded(call, *arguments, **named)

    def _key(self, address: str) -> str:
        # Parsing a URL takes a tenth of a request's CPU time, and most need none.
        if address.startswith(self._root) and not ("%" in address or "#" in address or "?" in address):
            return address[len(self._root) :]
        return plain_path(address)[1:]


def _entry(meta: Any) -> Entry:
    return meta["path"], meta["size"], version_of(meta["e_tag"], meta["last_modified"].timestamp())


def _chunks(result: Any, length: int) -> Iterator[Any]:
    if length <= _WHOLE_BODY:
        yield _guarded(result.bytes)
        return
    stream = result.stream(CHUNK)
    while chunk := _guarded(next, stream, None):
        yield chunk


def _guarded(call: Callable[..., T], *arguments: Any, **named: Any) -> T:
    try:
        return call(*arguments, **named)
    except Exception as error:
        failure = _translated(error)
    except BaseException as error:  # A panic in obstore is no Exception.
        if "InvalidHeaderValue" not in str(error):
            raise
        failure = ConfigError(
            "A credential or a region holds a line break or another character that HTTP forbids. Check "
            "storage_options and the environment."
        )
    raise failure


def _translated(error: Exception) -> Exception:
    """obstore has few classes of error, so most are told apart by their text."""
    text = str(error)
    status = re.search(r"non-2xx status code: (\d{3})", text)
    if "credential provider" in text:
        kind = re.search(r"credential provider: (\w+)", text)
        return NoCredentials(f"no credentials could be fetched{f' ({kind[1]})' if kind else ''}")
    if _CREDENTIAL_SERVICES.search(text) and not re.search("ConnectionReset|IncompleteMessage|code: 5", text):
        return NoCredentials("no credentials could be fetched for this machine")
    if status:
        if status[1] == "401" and "GCS" in text:
            return Expired("the server answered 401")
        return failure_for(int(status[1]), error_code(text))
    if isinstance(error, FileNotFoundError):
        return failure_for(404)
    if "RangeNotSupported" in text or "NotPartial" in text:
        return RangesIgnored()
    if _HEADER_FAULTS.search(text):
        return Unparsed()
    if "BareRedirect" in text:
        return WrongRegion("the server answered with a redirect that leads nowhere")
    if "HttpError" in text:
        return network_failure(text.partition("HttpError")[2])
    if "Could not parse path" in text or "InvalidPath" in text:
        return DataError(BAD_KEY)
    causes = re.findall(r"source: (\w+)", text)
    return DataError(f"the server's reply cannot be used ({causes[-1] if causes else type(error).__name__}).")
