"""Finds an S3 bucket's endpoint, region and credentials as AWS's own clients do.

obstore reads the environment and a machine's role, but not the files that `aws configure` writes. It also
fills every option that is missing from the environment, which can mix two accounts' credentials.
"""

from __future__ import annotations

import configparser
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from stoker.core.errors import ConfigError
from stoker.storage.addresses import display, scheme_of
from stoker.storage.secrets import refuse_control_characters

_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "region_name": "region",
    "profile_name": "profile",
    "requester_pays": "request_payer",
}
_ROLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_TOKENS = ("AWS_SESSION_TOKEN", "AWS_TOKEN")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
#: boto3 hands out credentials with as little as 10 minutes left, and obstore asks again 5 minutes before the
#: end that it was told. With this lifetime it asks every minute.
_BOTO3_LIFETIME = timedelta(minutes=6)


class _Provider:
    """A credential provider that remembers the secrets it has handed to obstore, which never tells them."""

    def __init__(self, provide: Callable[[], Any], *, may_give_token: bool) -> None:
        self._provide, self.may_give_token = provide, may_give_token
        #: obstore takes options, such as the region, from this attribute.
        self.config = getattr(provide, "config", {})
        self.secrets: dict[str, str] = {}

    def __call__(self) -> Any:
        credentials = self._provide()
        if isinstance(credentials, Mapping):
            refuse_control_characters(credentials, "the credential provider's result")
            self.secrets[credentials["access_key_id"]] = credentials["secret_access_key"]
        return credentials


def is_s3(address: str) -> bool:
    return scheme_of(address) in ("s3", "s3a")


def option_name(key: str) -> str:
    key = key.removeprefix("aws_")
    return _ALIASES.get(key, key)


def is_anonymous(store: dict[str, Any]) -> bool:
    return _is_true(store.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE")))


def has_ambient_keys() -> bool:
    return "AWS_ACCESS_KEY_ID" in os.environ


def ambient_endpoint() -> str | None:
    return next(filter(None, map(os.environ.get, _ENDPOINTS)), None)


def is_gateway(store: dict[str, Any]) -> bool:
    """Whether the server is not AWS's, and so may redirect anywhere."""
    return not re.search(r"\.amazonaws\.com(\.cn)?/?$", store.get("endpoint", ".amazonaws.com"))


def may_send_token(store: dict[str, Any]) -> bool:
    if is_anonymous(store):
        return False
    if "credential_provider" in store:
        return store["credential_provider"].may_give_token
    # Without keys, the credentials are a role's, and those always have a token.
    has_keys = "access_key_id" in store or has_ambient_keys()
    return "session_token" in store or _has_ambient_token() or not has_keys


def secret_lookup(store: dict[str, Any]) -> Callable[[str], str] | None:
    """Returns a function from a key's ID to its secret, or None for a role that obstore itself assumes."""
    if "credential_provider" in store:
        return store["credential_provider"].secrets.__getitem__
    secret = store.get("secret_access_key") or os.environ.get("AWS_SECRET_ACCESS_KEY")
    return (lambda _: secret) if secret else None


def region_url(origin: str, store: dict[str, Any]) -> str:
    """The URL of the bucket itself."""
    bucket = display(origin).partition("://")[2].rstrip("/")
    endpoint = store.get("endpoint", "https://s3.amazonaws.com").rstrip("/")
    in_host = "endpoint" in store and _is_true(store.get("virtual_hosted_style_request"))
    return f"{endpoint}/" if in_host else f"{endpoint}/{bucket}"


def complete(store: dict[str, Any], region: str | None) -> None:
    """Adds to obstore's options what the environment and the profile say."""
    _apply_profile(store, region)
    if "credential_provider" in store:
        if not callable(store["credential_provider"]):
            raise ConfigError("credential_provider in storage_options takes a function.")
        store["credential_provider"] = _Provider(store["credential_provider"], may_give_token=True)
    elif "access_key_id" not in store:
        _check_ambient_keys()
    elif "session_token" not in store and _has_ambient_token():
        # Only a provider keeps obstore from sending the environment's token along with other keys.
        keys = {key: store.get(key) for key in ("access_key_id", "secret_access_key")}
        credentials = {**keys, "token": None, "expires_at": None}
        store["credential_provider"] = _Provider(credentials.copy, may_give_token=False)


def _apply_profile(store: dict[str, Any], region: str | None) -> None:
    named = store.pop("profile", None)
    name = named or os.environ.get("AWS_PROFILE", "default")
    profile = _read_profile(name)
    if region:
        store["region"] = region
    elif "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & set(os.environ):
        store.setdefault("region", profile["region"])
    _set_endpoint(store, profile)
    if store.get("session_token") == "anon":
        store["skip_signature"] = True
    _set_credentials(store, profile, name, named=bool(named))


def complete_for_lance(options: dict[str, Any]) -> None:
    """Lance ignores `profile`, adds the environment's token to explicit keys, and prefers its endpoint."""
    if "profile" in options:
        _apply_profile(options, None)
    if "credential_provider" in options:
        raise ConfigError(
            "Lance takes only fixed keys from storage_options, so it cannot use a credential_provider, or a "
            "profile that signs in by SSO, a role or a program. Pass key, secret and token, or name the "
            "profile in AWS_PROFILE and unset AWS_ACCESS_KEY_ID."
        )
    if "access_key_id" not in options and not is_anonymous(options):
        _check_ambient_keys()
    if "access_key_id" in options and _has_ambient_token():
        options.setdefault("session_token", "")
    if "endpoint" in options and "AWS_ENDPOINT_URL_S3" in os.environ:
        options["aws_endpoint_url_s3"] = options["endpoint"]
    if str(options.get("endpoint")).startswith("http://"):
        options.setdefault("allow_http", True)


def _set_endpoint(store: dict[str, Any], profile: dict[str, str]) -> None:
    scheme = "https" if _is_true(store.pop("use_ssl", True)) else "http"
    endpoint = store.get("endpoint") or ambient_endpoint() or profile.get("endpoint_url")
    if not endpoint and scheme == "http":
        regions = (store.get("region"), os.environ.get("AWS_REGION"), os.environ.get("AWS_DEFAULT_REGION"))
        endpoint = f"s3.{next(filter(None, regions), 'us-east-1')}.amazonaws.com"
    if endpoint:
        store["endpoint"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
        if "AWS_ENDPOINT_URL_S3" in os.environ:
            store["aws_endpoint_url_s3"] = store["endpoint"]


def _set_credentials(store: dict[str, Any], profile: dict[str, str], name: str, *, named: bool) -> None:
    if is_anonymous(store):
        # obstore spells an object's URL only when it signs it. These keys allow that, and are never sent.
        store.update(access_key_id="none", secret_access_key="none")
        return
    in_environment = has_ambient_keys() or any(variable in os.environ for variable in _ROLES)
    if {"access_key_id", "credential_provider", "metadata_endpoint"} & set(store):
        return
    if in_environment and not named:
        return
    if {"role_arn", "sso_session", "sso_start_url", "credential_process"} & set(profile):
        store["credential_provider"] = _boto3_provider(name)
    elif "aws_access_key_id" in profile:
        for key in ("access_key_id", "secret_access_key", "session_token"):
            if f"aws_{key}" in profile:
                store[key] = profile[f"aws_{key}"]
    elif named or _is_true(os.environ.get("AWS_EC2_METADATA_DISABLED")):
        raise ConfigError(
            "No AWS credentials were found in storage_options, the environment or the AWS profile. "
            'For a public bucket, pass storage_options={"anon": True}.'
        )


def _read_profile(name: str) -> dict[str, str]:
    """The profile's settings from both files. Its `endpoint_url` is the one for S3, if it has several."""
    config = _read_sections(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    credentials = _read_sections(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    own = config.get(f"profile {name}") or config.get(name, {})
    profile = {**own, **credentials.get(name, {})}
    service = config.get(f"services {profile.get('services')}", {}).get("s3", "")
    if endpoint := re.search(r"^endpoint_url\s*=\s*(\S+)", service, re.MULTILINE):
        profile["endpoint_url"] = endpoint[1]
    return profile


def _read_sections(path: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path))
    except (configparser.Error, UnicodeError):
        return {}
    return {name: dict(parser[name]) for name in parser.sections()}


def _boto3_provider(profile: str) -> Any:
    try:
        import boto3  # type: ignore[import-untyped,import-not-found,unused-ignore]
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise ConfigError(
            "This AWS profile signs in by SSO, a role or a program: pip install boto3"
        ) from None
    provider = Boto3CredentialProvider(boto3.Session(profile_name=profile), ttl=_BOTO3_LIFETIME)
    # The region has been settled, and may be another than the profile's.
    provider.config = {}
    return provider


def _check_ambient_keys() -> None:
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", *_TOKENS)
    refuse_control_characters({name: os.environ.get(name) for name in names}, "the environment")


def _has_ambient_token() -> bool:
    return any(name in os.environ for name in _TOKENS)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1")
