"""An address is a local path or a URL, credentials included. Only its `display` form may be shown."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote

from stoker.core.errors import ConfigError
from stoker.core.keys import digest

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
#: People leave the slashes in a secret unescaped. What follows the colon is a password unless it is a port.
_LOGIN = re.compile(r"[^/:@?\[]*:(?!\d+[/?])[^@]*@")
_HTTP = ("http", "https")
AZURE_SCHEMES = ("az", "azure", "abfs", "abfss", "adl")
#: For each kind of signed URL: the parameters that prove it to be one, and all that change when it is signed
#: again. On their own, names such as `sr` and `sig` may well choose the file.
_SIGNATURES = [
    ({"x-amz-signature"}, r"x-amz-[\w-]+"),
    ({"x-goog-signature"}, r"x-goog-[\w-]+"),
    ({"signature", "awsaccesskeyid"}, r"signature|awsaccesskeyid|expires|x-amz-[\w-]+"),
    ({"signature", "googleaccessid"}, r"signature|googleaccessid|expires"),
    ({"signature", "key-pair-id"}, r"signature|key-pair-id|expires|policy"),
    ({"signature", "keyname"}, r"signature|expires"),
    ({"sig", "sv"}, r"sig|s[eiprstv]|s(ip|pr|rt)|sk(oid|tid|[tesv])"),
]


def scheme_of(address: str) -> str:
    match = _SCHEME.match(address)
    return match[1].lower() if match else ""


def is_remote(path: str | os.PathLike[str]) -> bool:
    return scheme_of(os.fspath(path)) not in ("", "file")


def is_http(address: str) -> bool:
    return scheme_of(address) in _HTTP


def is_hub(address: str) -> bool:
    return scheme_of(address) == "hf"


def address_of(path: object) -> str:
    """A URL as it is, and anything local as an absolute path, so that a later `chdir` does no harm."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"A path is a str, a Path or a list of those, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ConfigError('A path cannot be empty or hold a NUL. The current folder is ".".')
    if is_remote(text):
        return text
    if scheme_of(text):
        text = text[len("file://") :].removeprefix("localhost")
        text = text if os.path.lexists(text) else unquote(text, errors="surrogateescape")
    text = os.path.expanduser(text)
    # Dropping "link/.." by its spelling would name another folder.
    return os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)


def split_url(address: str) -> tuple[str, str, str]:
    """(`scheme://user@host`, the path without its first slash, the query). Only HTTP has queries."""
    scheme, _, rest = address.partition("://")
    match = _LOGIN.match(rest)
    login = match[0] if match else ""
    rest, query = rest[len(login) :], ""
    if scheme.lower() in _HTTP:
        rest, _, query = rest.partition("#")[0].partition("?")
    host, _, path = rest.partition("/")
    return f"{scheme.lower()}://{login}{host}", path, query


def display(path: str | os.PathLike[str]) -> str:
    """A path without what may be secret: a URL's user, password and query."""
    address = os.fspath(path)
    if not is_remote(address):
        return address
    origin, key, _ = split_url(address)
    scheme, _, host = origin.partition("://")
    # What stands before the "@" of an Azure URL is the container, unless it has a password.
    if scheme not in AZURE_SCHEMES or ":" in host.rpartition("@")[0]:
        host = host.rpartition("@")[2]
    return f"{scheme}://{host}/{key}"


def key_of(address: str) -> str:
    """Identifies a location in caches. It stays the same when a URL is signed again."""
    if "?" not in address:
        return display(address)
    query = split_url(address)[2]
    parts = [(part.partition("=")[0].lower(), part) for part in query.split("&") if part]
    names = {name for name, _ in parts}
    signing = [pattern for proof, pattern in _SIGNATURES if proof <= names]
    meant = [part for name, part in parts if not any(re.fullmatch(pattern, name) for pattern in signing)]
    return f"{display(address)}?{digest(meant)}" if meant else display(address)


def beside(address: str, name: str) -> str:
    """The address of `name` in the folder of the file at `address`."""
    if not is_http(address):
        return f"{address.rpartition('/')[0]}/{name}"
    origin, key, query = split_url(address)
    return f"{origin}/{key[: key.rfind('/') + 1]}{quote(name)}{'?' * bool(query)}{query}"


def inside(address: str, path: str) -> str:
    """The address of `path` in the folder or archive at `address`."""
    if not is_http(address):
        return f"{address.rstrip('/')}/{path}"
    folder, mark, query = address.partition("?")
    return f"{folder.rstrip('/')}/{quote(path, errors='surrogateescape')}{mark}{query}"


def plain_path(address: str) -> str:
    """The folders and the name of an address, as they would be spelled on a disk."""
    if not is_remote(address):
        return address
    key = split_url(address)[1]
    return "/" + (unquote(key, errors="surrogateescape") if is_http(address) else key)
