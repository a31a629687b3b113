"""Google Cloud Storage's settings: gcsfs's spellings, and the credentials that obstore cannot read."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from datetime import timezone
from pathlib import Path
from typing import Any

from stoker.core.errors import ConfigError

#: The kinds of credentials file that obstore reads. Others, such as `external_account`, need google-auth.
_KNOWN_KINDS = ("service_account", "authorized_user")
#: gcsfs's names for the places that obstore searches anyway.
_DEFAULT_TOKENS = ("google_default", "cloud", "default")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def complete(store: dict[str, Any]) -> dict[str, str]:
    """Turns the options into obstore's. Returns the headers that each request needs."""
    if "endpoint_url" in store:
        store["base_url"] = store.pop("endpoint_url")
    project, payer = store.pop("project", None), store.pop("requester_pays", None)
    payer = payer if isinstance(payer, str) else payer and project
    token = store.pop("token", "default")
    if token == "anon":
        store["skip_signature"] = True
    elif isinstance(token, Mapping):
        store["credential_provider"] = _google_auth_provider(token)
    elif token not in _DEFAULT_TOKENS:
        if os.path.isfile(token):
            store["application_credentials"] = os.fspath(token)
        else:
            store["credential_provider"] = _fixed_token(token)

    if str(store.get("skip_signature")).lower() == "true":
        # With a provider, obstore does not read a credentials file that it may not understand.
        store["credential_provider"] = _fixed_token("")
    elif not any("service_account" in key or key.endswith(("provider", "token")) for key in store):
        described = _credentials_file(store)
        if described.get("type", _KNOWN_KINDS[0]) not in _KNOWN_KINDS:
            store["credential_provider"] = _google_auth_provider(described)
    return {"x-goog-user-project": payer} if payer else {}


def _credentials_file(store: dict[str, Any]) -> dict[str, Any]:
    places = (
        store.get("application_credentials") or store.get("google_application_credentials"),
        os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"),
        "~/.config/gcloud/application_default_credentials.json",
    )
    try:
        return dict(json.loads(Path(next(filter(None, places))).expanduser().read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _fixed_token(token: str) -> Callable[[], dict[str, Any]]:
    return lambda: {"token": token, "expires_at": None}


def _google_auth_provider(described: Mapping[str, Any]) -> Callable[[], dict[str, Any]]:
    try:
        import google.auth
        from google.auth.transport.requests import Request
    except ImportError:
        raise ConfigError(
            'These Google credentials need Google\'s library: pip install "google-auth[requests]"'
        ) from None

    def provide() -> dict[str, Any]:
        # With scopes at this point, the library would also ask another service for the project's name.
        credentials = google.auth.load_credentials_from_dict(dict(described))[0]
        credentials = google.auth.credentials.with_scopes_if_required(credentials, _SCOPES)
        credentials.refresh(Request())
        expiry = credentials.expiry
        return {"token": credentials.token, "expires_at": expiry and expiry.replace(tzinfo=timezone.utc)}

    return provide
