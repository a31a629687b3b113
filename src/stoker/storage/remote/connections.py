"""urllib3's pools of connections, which all hosts share so that the idle sockets stay few."""

from __future__ import annotations

import functools
import os
import ssl
import threading
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from stoker.core.errors import ConfigError

#: How many servers keep their connections, and how many each keeps.
_SERVERS, _CONNECTIONS = 4, 64
_lock = threading.Lock()


def pool_for(origin: str, options: Mapping[str, Any]) -> tuple[Any, bool]:
    """The pool for `scheme://host:port`, and whether a request's target must be the whole URL."""
    proxy = _proxy_for(origin, options.get("proxy_url"), options.get("proxy_excludes"))
    unchecked = str(options.get("allow_invalid_certificates")).lower() == "true"
    secure = origin.startswith("https:") or (proxy or "").lower().startswith("https:")
    # Loading the certificates takes some 40 ms, which each of many first requests would spend at once.
    with _lock:
        context = _tls_context(options.get("root_certificate"), unchecked) if secure else None
        manager = _manager(context, proxy)
    return manager.connection_from_url(origin), bool(proxy) and origin.startswith("http:")


def close_connections() -> None:
    """Closes the idle connections. One that is in use is closed when its reply has been read."""
    _manager.cache_clear()
    _proxy_for.cache_clear()


@functools.lru_cache(maxsize=64)
def _proxy_for(origin: str, given: str | None, excluded: str | None) -> str | None:
    url = urlsplit(origin)
    proxies = {"all": given, "no": excluded or ""} if given else urllib.request.getproxies()
    if urllib.request.proxy_bypass_environment(url.netloc, proxies):  # type: ignore[attr-defined]
        return None
    return proxies.get(url.scheme) or proxies.get("all")


@functools.lru_cache(maxsize=4)
def _manager(context: ssl.SSLContext | None, proxy: str | None) -> Any:
    try:
        import urllib3
    except ImportError:
        raise ConfigError('Remote data needs the cloud extra: pip install "stoker[cloud]"') from None
    options: dict[str, Any] = {"num_pools": _SERVERS, "maxsize": _CONNECTIONS, "ssl_context": context}
    if context and context.verify_mode == ssl.CERT_NONE:
        options["cert_reqs"] = "CERT_NONE"
    if not proxy:
        return urllib3.PoolManager(**options)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urlsplit(proxy).netloc.rpartition("@")[0]
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login) or None)
    return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)


@functools.lru_cache(maxsize=4)
def _tls_context(authority: str | bytes | None, unchecked: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if authority:
        context.load_verify_locations(cadata=os.fsdecode(authority))
    if unchecked:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _forget_parent() -> None:
    """A child must not send requests over its parent's connections. Closing its copies does no harm."""
    global _lock
    _lock = threading.Lock()
    close_connections()


os.register_at_fork(after_in_child=_forget_parent)
