"""Turns `storage_options` into the settings that obstore's stores take."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stoker.core.errors import ConfigError, printable
from stoker.storage.addresses import AZURE_SCHEMES, is_http, scheme_of, split_url
from stoker.storage.remote import aws, azure, google
from stoker.storage.remote.aws_headers import encryption_headers
from stoker.storage.secrets import refuse_control_characters

#: Headers that hold no secret, and so may follow a redirect to another server.
PUBLIC_HEADERS = ("user-agent", "accept", "accept-language", "x-goog-user-project")
#: obstore itself keeps these headers from another server, and no others.
_GUARDED_HEADERS = ("authorization", "cookie")
_CLIENT_KEYS = re.compile(
    r"allow_(http|invalid_certificates)|(\w+_)?timeout|default_headers|http[12]_\w+|pool_\w+|proxy_\w+"
    r"|root_certificate|randomize_addresses|user_agent"
)
#: Lance has many options that obstore refuses. These say where requests go and what they carry.
_SHARED_WITH_LANCE = re.compile(
    r"(?:(?:azure|google)_(?:storage_)?)?(endpoint|base_url|region|virtual_hosted_style_request|request_payer"
    r"|(?:secret_)?access_key(?:_id)?|account_(?:name|key)|(?:master|sas)_key|(?:sas_|session_|bearer_)?token"
    r"|client_(?:id|secret)|tenant_id|service_account\w*|application_credentials|metadata_endpoint|proxy_\w+"
    r"|skip_signature|server_side_encryption|sse_customer_key_base64|allow_invalid_certificates)"
)
#: Other spellings, most of them fsspec's, which people know from pandas and `datasets`.
_ALIASES = {"anon": "skip_signature", "anonymous": "skip_signature", "headers": "default_headers"}
# A stalled reply is given up, but a large file may take as long as it likes. Idle connections close by
# themselves, so that a dropped loader leaves none open.
_CLIENT_DEFAULTS = {"allow_http": True, "read_timeout": "10s", "timeout": "1d", "pool_idle_timeout": "1s"}


@dataclass(frozen=True, repr=False)
class StoreSettings:
    store: dict[str, Any]
    client: dict[str, Any]
    max_retries: int
    #: For S3, the headers that a request's signature must cover. None for any other store.
    s3_headers: dict[str, str] | None

    @property
    def headers(self) -> dict[str, str]:
        return self.client.get("default_headers", {})

    @property
    def endpoint(self) -> str:
        """The server that the user has named in place of the cloud's own, or "" if there is none."""
        return (self.store.get("endpoint") or self.store.get("base_url") or "").rstrip("/")

    @property
    def could_leak(self) -> bool:
        """Whether obstore would take a secret along if it followed a redirect to another server."""
        if self.headers.keys() - {*PUBLIC_HEADERS, *_GUARDED_HEADERS, *(self.s3_headers or ())}:
            return True
        if self.s3_headers is None:
            return azure.has_signature_for_gateway(self.store)
        return aws.is_gateway(self.store) and (bool(self.s3_headers) or aws.may_send_token(self.store))

    @property
    def needs_obstore(self) -> bool:
        """Whether there are headers to sign with a role's secret, which only obstore knows."""
        return bool(self.s3_headers) and aws.secret_lookup(self.store) is None

    @property
    def anonymous(self) -> bool:
        return aws.is_anonymous(self.store)

    @property
    def signs_offline(self) -> bool:
        """Whether obstore can sign a URL of S3 without first making a request for credentials."""
        return bool({"access_key_id", "credential_provider"} & set(self.store)) or aws.has_ambient_keys()


def settings_for(
    origin: str, storage_options: Mapping[str, Any] | None, region: str | None = None
) -> StoreSettings:
    """`origin` is `scheme://user:password@host`. `region` is the bucket's, where the store has named it."""
    given = _respelled(origin, storage_options)
    client = {**_CLIENT_DEFAULTS, **{key: v for key, v in given.items() if _CLIENT_KEYS.fullmatch(key)}}
    store = {key: value for key, value in given.items() if key not in client}
    retries = str(store.pop("max_retries", 9))
    if not retries.isdecimal():
        raise ConfigError("max_retries in storage_options is a whole number, 0 or more.")
    for key, value in client.items():
        if key.endswith("timeout") and isinstance(value, int | float):
            client[key] = timedelta(seconds=value)
    _apply_verify(store.pop("verify", True), client)

    headers = {}
    user, _, password = _login(origin).partition(":")
    if is_http(origin) and (user or password):
        headers["authorization"] = f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
    elif aws.is_s3(origin):
        aws.complete(store, region)
    elif scheme_of(origin) in ("gs", "gcs"):
        headers = google.complete(store)
    elif scheme_of(origin) in AZURE_SCHEMES:
        azure.complete(store, origin)
    headers.update(_headers(client.pop("default_headers", {})))
    if headers:
        client["default_headers"] = headers
    s3_headers = None
    if aws.is_s3(origin):
        s3_headers = {name: v for name, v in headers.items() if name.startswith("x-amz-")}
        s3_headers.update(encryption_headers(store))
    return StoreSettings(store, client, int(retries), s3_headers)


def lance_options(address: str, storage_options: Mapping[str, Any] | None) -> dict[str, str]:
    """The options for Lance's own store, which takes only text and adds the environment to it."""
    options = dict(storage_options or {})
    if aws.is_s3(address):
        options = _respelled(split_url(address)[0], options)
        aws.complete_for_lance(options)
    refuse_control_characters(options, "storage_options")
    return {key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in options.items()}


def options_to_check_lance(address: str, for_lance: Mapping[str, str]) -> dict[str, Any] | None:
    """Turns Lance's options into those that reach its endpoint. None if that is the cloud's own."""
    options: dict[str, Any] = {"headers": {}}
    for key, value in for_lance.items():
        if key.startswith("headers."):
            options["headers"][key.removeprefix("headers.")] = value
        elif value and (match := _SHARED_WITH_LANCE.fullmatch(key.lower())):
            options[match[1]] = value
    if aws.is_s3(address):
        endpoint = options.get("endpoint") or aws.ambient_endpoint()
        return options if endpoint and aws.is_gateway({"endpoint": endpoint}) else None
    named = "endpoint" if scheme_of(address) in AZURE_SCHEMES else "base_url"
    return options if named in options else None


def seconds_of(duration: str | timedelta) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    match = re.fullmatch(r"(\d+) ?(ms|s|m)\w*", duration)
    return int(match[1]) * {"ms": 0.001, "s": 1, "m": 60}[match[2]] if match else 10.0


def _respelled(origin: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options in one flat dict, under obstore's names."""
    given = dict(storage_options or {})
    given.update(given.pop("client_kwargs", None) or {}, **(given.pop("client_options", None) or {}))
    options = {}
    for key, value in given.items():
        key = aws.option_name(str(key).lower()) if aws.is_s3(origin) else str(key).lower()
        if value is not None:
            options[_ALIASES.get(key, key)] = value
    if aws.is_s3(origin) and (login := _login(origin)):
        options["access_key_id"], _, options["secret_access_key"] = login.partition(":")
    refuse_control_characters(options, "storage_options")
    return options


def _login(origin: str) -> str:
    return unquote(origin.partition("://")[2].rpartition("@")[0])


def _headers(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(v, str | bytes) for v in given.values()):
        raise ConfigError('"headers" in storage_options takes a dict of names and their text.')
    return {str(name).lower(): os.fsdecode(value) for name, value in given.items()}


def _apply_verify(verify: Any, client: dict[str, Any]) -> None:
    """As in boto3 and requests, `verify` is False or the path of a file of certificates."""
    if str(verify).lower() == "false":
        client["allow_invalid_certificates"] = True
    elif str(verify).lower() != "true":
        try:
            client["root_certificate"] = Path(verify).read_bytes()
        except OSError as error:
            raise ConfigError(
                f'"verify" in storage_options names {printable(verify)}: {error.strerror}.'
            ) from None
