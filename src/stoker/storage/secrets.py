"""Keeps credentials out of errors, both Stoker's own and those of other libraries."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from stoker.core.errors import ConfigError, printable

#: The names of options and variables whose values help to explain an error, and are not secret.
_PUBLIC = re.compile(
    r"(\w+_)?(endpoint\w*|region|bucket|account_name|allow_http|skip_signature|timeout|\w+_request|disabled|profile)"
)
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "IDENTITY_", "HF_TOKEN")
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^\s/@:]*:[^\s@]*@|\?[^\s\"')]+")
#: Servers echo a request's credentials in their replies, also those of a machine's role, which no option has.
_REPLY = re.compile(r"(status code: \d{3}).*", re.DOTALL)
#: The options and variables that go into a request's headers or its signature as they are.
_SENT = re.compile(r"(\w+_)?(access_key_id|secret_access_key|(?<!sas_)token|region|account_name|user_agent)")


def refuse_control_characters(options: Mapping[str, Any], place: str) -> None:
    """A key that was read from a file often ends in a line break, on which the stores' Rust code panics."""
    for name, value in options.items():
        if isinstance(value, str) and _SENT.fullmatch(name.lower()) and not value.isprintable():
            raise ConfigError(
                f"{printable(name)} in {place} holds a line break or another control character. Remove it, "
                "as .strip() does."
            )


def without_secrets(text: str, options: Mapping[str, Any]) -> str:
    """`text` without the values of options and cloud variables, URLs' logins and queries, and replies."""
    code = error_code(text)
    text = _REPLY.sub(rf"\1 ({code})" if code else r"\1", text)
    variables = {name: value for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLES)}
    for value in sorted({*_secret_values(options), *_secret_values(variables)}, key=len, reverse=True):
        text = text.replace(value, "***").replace(quote(value, safe=""), "***")
    return _LOGIN_OR_QUERY.sub("", text)


def error_code(reply: str) -> str:
    """The name that an object store gives a failure in its XML reply, such as "NoSuchKey", or ""."""
    match = re.search(r"<Code>([A-Za-z]{1,40})</Code>", reply)
    return match[1] if match else ""


def _secret_values(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif isinstance(value, str | bytes) and len(value) > 3 and not _PUBLIC.fullmatch(str(name).lower()):
            yield from {os.fsdecode(value)} - {"true", "false"}
