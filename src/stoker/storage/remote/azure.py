"""Azure's settings: the account in a URL, adlfs's spellings, and which credentials come first."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import quote, urlencode

from stoker.storage.addresses import display, split_url

_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_token",
    "blobendpoint": "endpoint",
}
#: obstore's options for a credential, and what a credential provider calls each.
_CREDENTIALS = {
    **dict.fromkeys(("account_key", "access_key", "master_key"), "access_key"),
    **dict.fromkeys(("sas_key", "sas_token"), "sas_token"),
}


def complete(store: dict[str, Any], origin: str) -> None:
    """Turns the options into obstore's. `origin` is `az://container` or `az://container@account.domain`."""
    for key in list(store):
        store[key.removeprefix("azure_storage_")] = store.pop(key)
    for part in store.pop("connection_string", "").split(";"):
        name, _, value = part.partition("=")
        if name.lower() in _CONNECTION_STRING:
            store.setdefault(_CONNECTION_STRING[name.lower()], value)

    if host := display(origin).rstrip("/").partition("@")[2]:
        store["account_name"], _, domain = host.partition(".")
        if domain and not domain.endswith("core.windows.net"):
            store.setdefault("endpoint", f"https://{host.replace('.dfs.', '.blob.')}")

    # obstore would prefer a token or a key from the environment to these.
    if any(name.startswith("AZURE_") for name in os.environ):
        for key in _CREDENTIALS.keys() & store.keys():
            credential = {_CREDENTIALS[key]: store[key], "expires_at": None}
            store.setdefault("credential_provider", credential.copy)


def has_signature_for_gateway(store: dict[str, Any]) -> bool:
    """Whether a shared access signature goes to an endpoint of the user's, which may redirect anywhere."""
    return bool(store.get("endpoint") and signature(store))


def signed_url(store: dict[str, Any], address: str) -> str:
    origin, key, _ = split_url(address)
    container = origin.partition("://")[2].partition("@")[0]
    return f"{store['endpoint'].rstrip('/')}/{container}/{quote(key)}?{signature(store)}"


def signature(store: dict[str, Any]) -> str:
    """The shared access signature as a query. obstore also takes it as a list of pairs."""
    given = store.get("sas_key") or store.get("sas_token") or ""
    return given.lstrip("?") if isinstance(given, str) else urlencode(given)
