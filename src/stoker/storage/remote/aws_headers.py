"""S3's own request headers, for requests that are made by a signed URL.

S3 refuses an `x-amz-*` header that the signature does not cover, and obstore signs a URL's host alone.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from stoker.core.errors import ConfigError

_CUSTOMER = "x-amz-server-side-encryption-customer"


def encryption_headers(store: Mapping[str, Any]) -> dict[str, str]:
    """The headers that hold the customer's key (SSE-C), which obstore adds to its own requests."""
    kind, key = (
        store.get(name) or os.environ.get(f"AWS_{name.upper()}")
        for name in ("server_side_encryption", "sse_customer_key_base64")
    )
    if kind != "sse-c" or not key:
        return {}
    try:
        checksum = hashlib.md5(base64.b64decode(key, validate=True), usedforsecurity=False).digest()
    except ValueError:
        raise ConfigError("sse_customer_key_base64 takes the key in Base64, with no line break.") from None
    return {
        f"{_CUSTOMER}-algorithm": "AES256",
        f"{_CUSTOMER}-key": key,
        f"{_CUSTOMER}-key-md5": base64.b64encode(checksum).decode(),
    }


def signed_with_headers(url: str, headers: Mapping[str, str], secret_of: Callable[[str], str]) -> str:
    """Signs a signed URL again, by Signature Version 4, for a GET request that has these headers."""
    parts = urlsplit(url)
    signed = dict(sorted({**headers, "host": parts.netloc}.items()))
    query = {**dict(parse_qsl(parts.query)), "X-Amz-SignedHeaders": ";".join(signed)}
    del query["X-Amz-Signature"]
    encoded = urlencode(sorted(query.items()), quote_via=quote)
    lines = "".join(f"{name}:{' '.join(value.split())}\n" for name, value in signed.items())
    request = "\n".join(("GET", parts.path, encoded, lines, ";".join(signed), "UNSIGNED-PAYLOAD"))

    key_id, *scope = query["X-Amz-Credential"].rsplit("/", 4)
    hashed = hashlib.sha256(request.encode()).hexdigest()
    statement = "\n".join((query["X-Amz-Algorithm"], query["X-Amz-Date"], "/".join(scope), hashed))
    signature = f"AWS4{secret_of(key_id)}".encode()
    for message in (*scope, statement):
        signature = hmac.digest(signature, message.encode(), "sha256")
    return parts._replace(query=f"{encoded}&X-Amz-Signature={signature.hex()}").geturl()
