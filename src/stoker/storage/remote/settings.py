"""`storage_options`, sorted into what obstore's stores take."""

from __future__ import annotations

import base64
import configparser
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from stoker.core.errors import ConfigError
from stoker.storage.addresses import is_http, scheme_of

_CLIENT_KEYS = re.compile(
    r"allow_(http|invalid_certificates)|(\w+_)?timeout|default_headers|http[12]_\w+|pool_\w+|proxy_\w+"
    r"|root_certificate|randomize_addresses|user_agent"
)
#: Other spellings, most of them fsspec's, which people know from pandas and `datasets`.
_ALIASES = {"anon": "skip_signature", "anonymous": "skip_signature", "headers": "default_headers"}
_S3_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
}
_S3_ROLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


@dataclass(frozen=True, repr=False)
class StoreSettings:
    store: dict[str, Any]
    client: dict[str, Any]
    max_retries: int


def settings_for(origin: str, storage_options: Mapping[str, Any] | None) -> StoreSettings:
    """`origin` is `scheme://user:password@host`."""
    s3 = scheme_of(origin) in ("s3", "s3a")
    given = dict(storage_options or {})
    given.update(given.pop("client_kwargs", None) or {}, **(given.pop("client_options", None) or {}))
    store: dict[str, Any] = {}
    # A stalled reply is given up, but a large file may take as long as it likes. Idle connections close by
    # themselves, so that a dropped loader leaves none open.
    client: dict[str, Any] = {
        "allow_http": True,
        "read_timeout": "10s",
        "timeout": "1d",
        "pool_idle_timeout": "1s",
    }
    for key, value in given.items():
        key = str(key).lower()
        if s3:
            key = _S3_ALIASES.get(key.removeprefix("aws_"), key.removeprefix("aws_"))
        key = _ALIASES.get(key, key)
        if key.endswith("timeout") and isinstance(value, int | float):
            value = timedelta(seconds=value)
        if value is not None:
            (client if _CLIENT_KEYS.fullmatch(key) else store)[key] = value
    retries = str(store.pop("max_retries", 9))
    if not retries.isdecimal():
        raise ConfigError("max_retries in storage_options is a whole number, 0 or more.")

    login = unquote(origin.partition("://")[2].rpartition("@")[0])
    user, _, password = login.partition(":")
    if login and is_http(origin):
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        client["default_headers"] = {"Authorization": f"Basic {token}", **client.get("default_headers", {})}
    if s3:
        if login:
            store.update(access_key_id=user, secret_access_key=password)
        _add_aws_profile(store)
    return StoreSettings(store, client, int(retries))


def seconds_of(duration: str | timedelta) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    match = re.fullmatch(r"(\d+) ?(ms|s|m)\w*", duration)
    return int(match[1]) * {"ms": 0.001, "s": 1, "m": 60}[match[2]] if match else 10.0


def _add_aws_profile(store: dict[str, Any]) -> None:
    """obstore reads the environment and a machine's role, but not the files that `aws configure` writes."""
    named = store.pop("profile", None)
    name = named or os.environ.get("AWS_PROFILE", "default")
    profile: dict[str, str] = {}
    for variable, default, section in (
        ("AWS_CONFIG_FILE", "~/.aws/config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name),
    ):
        path = os.path.expanduser(os.environ.get(variable, default))
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path)
        except (configparser.Error, UnicodeError):
            parser.clear()
        profile.update(parser[section] if parser.has_section(section) else {})
    if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & set(os.environ):
        store.setdefault("region", profile["region"])
    if "endpoint_url" in profile and not {"AWS_ENDPOINT", "AWS_ENDPOINT_URL"} & set(os.environ):
        store.setdefault("endpoint", profile["endpoint_url"])

    unsigned = str(store.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE"))).lower() in ("true", "1")
    in_environment = any(variable in os.environ for variable in ("AWS_ACCESS_KEY_ID", *_S3_ROLES))
    if unsigned or {"access_key_id", "credential_provider"} & set(store) or (in_environment and not named):
        return
    if {"role_arn", "sso_session", "sso_start_url", "credential_process"} & set(profile):
        store["credential_provider"] = _boto3_provider(name)
    elif "aws_access_key_id" in profile:
        for key in ("access_key_id", "secret_access_key", "session_token"):
            if f"aws_{key}" in profile:
                store[key] = profile[f"aws_{key}"]
    elif named or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise ConfigError(
            "No AWS credentials were found in storage_options, the environment or the AWS profile. "
            'For a public bucket, pass storage_options={"anon": True}.'
        )


def _boto3_provider(profile: str) -> Any:
    try:
        import boto3  # type: ignore[import-untyped,import-not-found,unused-ignore]
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise ConfigError(
            "This AWS profile signs in by SSO, a role or a program: pip install boto3"
        ) from None
    return Boto3CredentialProvider(boto3.Session(profile_name=profile))
