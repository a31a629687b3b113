"""Requests through obstore, which does its work outside the GIL."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from stoker.core.errors import ConfigError, DataError, printable, quoted
from stoker.storage.addresses import display, is_http, plain_path, scheme_of
from stoker.storage.remote.client import (
    CHUNK,
    RangesIgnored,
    Response,
    Unsized,
    failure_for,
    network_failure,
    version_of,
)
from stoker.storage.remote.settings import StoreSettings

T = TypeVar("T")
#: A key, its size and its version.
Entry = tuple[str, int, str]

PAGE = 1000
#: Up to this size, which takes in a block of a shard, a body is fetched at once. Streaming it costs more.
_WHOLE_BODY = 5 << 20
_STORES = {
    **dict.fromkeys(("s3", "s3a"), "S3Store"),
    **dict.fromkeys(("gs", "gcs"), "GCSStore"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss", "adl"), "AzureStore"),
    **dict.fromkeys(("http", "https"), "HTTPStore"),
}


class BadUrl(ConfigError):
    """A wrong argument where the user wrote it, and a bad row where a column holds it."""


class ObjectClient:
    """One bucket or server. It tries each request once."""

    def __init__(self, origin: str, settings: StoreSettings) -> None:
        shown = display(origin).rstrip("/")
        if scheme_of(origin) not in _STORES:
            raise BadUrl(f"{printable(shown)}: a URL starts with file, s3, gs, az, http or https.")
        try:
            import obstore.store
        except ImportError:
            raise ConfigError(
                f'{printable(shown)}: remote data needs the cloud extra: pip install "stoker[cloud]"'
            ) from None
        if is_http(origin) and settings.store:
            raise ConfigError(f"storage_options: {quoted(settings.store)} cannot be used with HTTP.")
        kind = getattr(obstore.store, _STORES[scheme_of(origin)])
        url = re.sub("^gcs:", "gs:", shown)
        try:
            self._store = kind.from_url(
                url, client_options=settings.client, retry_config={"max_retries": 0}, **settings.store
            )
            return
        except Exception as error:
            cause = _without_values(str(error).partition("\n")[0], settings)
            # obstore parses the URL first, and has classes of its own for all that follows.
            failure = BadUrl if type(error) is ValueError and not settings.store else ConfigError
        raise failure(f"{printable(shown)}: {cause}. Check the URL and storage_options.")

    def head(self, address: str) -> Response:
        _, size, version = _entry(_guarded(self._store.head, _key(address)))
        return Response(size, version, iter(()))

    def getter(self, address: str, span: tuple[int, int] | None) -> Callable[[], Response]:
        return partial(self._get, _key(address), span)

    def _get(self, key: str, span: tuple[int, int] | None) -> Response:
        result = _guarded(self._store.get, key, options={"range": span} if span else None)
        _, size, version = _entry(result.meta)
        return Response(size, version, _chunks(result, span[1] - span[0] if span else size))

    def pages(self, folder: str) -> Iterator[list[Entry]]:
        """Everything under a folder, however deep."""
        stream = _guarded(self._store.list, folder or None, chunk_size=PAGE)
        while page := _guarded(next, stream, None):
            yield [_entry(meta) for meta in page]

    def children(self, folder: str) -> tuple[list[str], list[Entry]]:
        """The folders and the files directly in a folder."""
        found = _guarded(self._store.list_with_delimiter, folder or None)
        return list(found["common_prefixes"]), [_entry(meta) for meta in found["objects"]]


def _key(address: str) -> str:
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
    raise failure


def _translated(error: Exception) -> Exception:
    """obstore has few classes of error, so most are told by their text."""
    text = str(error)
    if status := re.search(r"non-2xx status code: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
        if code and code[1] == "RequestTimeout":
            return failure_for(408)
        return failure_for(int(status[1]), f" ({code[1]})" if code else "")
    if isinstance(error, FileNotFoundError):
        return failure_for(404)
    if "RangeNotSupported" in text or "NotPartial" in text:
        return RangesIgnored()
    if "MissingContentLength" in text:
        return Unsized()
    if "BareRedirect" in text:
        return DataError('the bucket is in another region. Name it: storage_options={"region": "eu-west-1"}.')
    if "latest/api/token" in text or "computeMetadata" in text or "oauth2/token" in text:
        return ConfigError(
            "No credentials were found in storage_options or the environment, and none could be fetched. "
            'For a public bucket, pass storage_options={"anon": True}.'
        )
    if "HttpError" in text:
        return network_failure(text.partition("HttpError")[2])
    if "Could not parse path" in text or "InvalidPath" in text:
        return DataError('a key has an empty part, "." or ".." as a part, or a control character. Rename it.')
    causes = re.findall(r"source: (\w+)", text)
    return DataError(f"the server's reply cannot be used ({causes[-1] if causes else type(error).__name__}).")


def _without_values(text: str, settings: StoreSettings) -> str:
    headers = settings.client.get("default_headers")
    values = [
        *settings.store.values(),
        *settings.client.values(),
        *(headers.values() if isinstance(headers, dict) else ()),
    ]
    for value in values:
        if isinstance(value, str) and len(value) > 3:
            text = text.replace(value, "...")
    return printable(text.rstrip("."))
