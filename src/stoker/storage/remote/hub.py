"""Datasets on Hugging Face's Hub. huggingface_hub finds tokens, commits and files; `UrlClient` reads them.

A dataset stays at the commit that its revision had when it was opened, and cached bytes and indexes belong to
that commit. A slash in a revision is written `%2F`, except in `refs/convert/parquet` and `refs/pr/1`. The
token does not follow a redirect to the Hub's storage servers.
"""

from __future__ import annotations

import errno
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from stoker.core.errors import ConfigError, is_shortage, printable, quoted
from stoker.core.extras import require_extra
from stoker.storage.addresses import split_url
from stoker.storage.remote.client import Response, Throttled, failure_for, network_failure
from stoker.storage.remote.object_client import Entry
from stoker.storage.remote.settings import StoreSettings, seconds_of
from stoker.storage.remote.url_client import UrlClient, told_wait

T = TypeVar("T")

_FORM = "hf://datasets/org/name[@revision]/path"
#: Other revisions with a slash must spell it "%2F".
_KEY = re.compile(r"([\w.-]+/[\w.-]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?", re.DOTALL)
_NOT_FOUND = {
    "RepositoryNotFoundError": "There is no such dataset, or it is private. Sign in with `hf auth login`",
    "RevisionNotFoundError": "The dataset has no such branch, tag or commit",
}


class Place(NamedTuple):
    repository: str
    revision: str
    path: str


def place_of(key: str) -> Place:
    """`key` is what follows `hf://datasets/`."""
    if not (match := _KEY.fullmatch(key)):
        raise FileNotFoundError(errno.ENOENT, f"A path on the Hub has the form {_FORM}")
    return Place(match[1], unquote(match[2] or "main"), (match[3] or "").strip("/"))


class HubClient:
    """It tries each request once. A file's version is its commit, which no reply can contradict."""

    def __init__(self, origin: str, settings: StoreSettings, commits: dict[tuple[str, str], str]) -> None:
        if origin != "hf://datasets":
            raise ConfigError(f"{printable(origin)}: a path on the Hub has the form {_FORM}.")
        require_extra("An hf:// path", "hub")
        from huggingface_hub import HfApi, constants
        from huggingface_hub.utils import build_hf_headers

        if others := [name for name in settings.store if name not in ("token", "skip_signature")]:
            raise ConfigError(f'storage_options: {quoted(others)} cannot be used with hf://. "token" can.')
        # Given False, the library sends no token, and given None the one that the user has signed in with.
        token = False if settings.anonymous else settings.store.get("token")
        self.endpoint = os.environ.get("HF_ENDPOINT", constants.ENDPOINT).rstrip("/")
        self._api = HfApi(self.endpoint, token, headers=settings.headers)
        own = build_hf_headers(token=token).get("authorization")
        self._token = own and own.removeprefix("Bearer ")
        headers = ({"authorization": own} if own else {}) | settings.headers
        settings = replace(settings, client=settings.client | {"default_headers": headers})
        self._urls = UrlClient(settings, self._url)
        # The library, too, would take the user's headers along after a redirect.
        is_exposed = settings.could_leak and not constants.HF_HUB_OFFLINE
        self._checker = UrlClient(settings, self._url, stays=True) if is_exposed else None
        self._timeout = seconds_of(settings.client["read_timeout"])
        self._commits, self._asking = commits, threading.Lock()

    def commit(self, place: Place) -> str:
        """Returns the commit that the revision stood for when the dataset first asked."""
        with self._asking:
            if place[:2] not in self._commits:
                if self._checker:
                    path = f"{place.repository}/revision/{quote(place.revision, safe='')}"
                    self._checker.try_out(f"{self.endpoint}/api/datasets/{path}?expand=sha")
                ask = partial(self._api.dataset_info, revision=place.revision, timeout=self._timeout)
                self._commits[place[:2]] = _guarded(partial(ask, place.repository, expand=["sha"])).sha
            return self._commits[place[:2]]

    def for_lance(self, address: str) -> tuple[str, dict[str, str]]:
        """Returns the URL and the options with which Lance's own store reads at the same commit."""
        place = place_of(split_url(address)[1])
        options = {"hf_revision": self.commit(place)} | ({"hf_token": self._token} if self._token else {})
        return f"hf://datasets/{place.repository}/{place.path}", options

    def _url(self, address: str) -> str:
        place = place_of(split_url(address)[1])
        if not place.path or ".." in place.path.split("/"):
            raise failure_for(404)
        path = quote(place.path, errors="surrogateescape")
        return f"{self.endpoint}/datasets/{place.repository}/resolve/{self.commit(place)}/{path}"

    def head(self, address: str) -> Response:
        return self._versioned(address, self._urls.head(address))

    def get(self, address: str, span: tuple[int, int] | None) -> Response:
        return self._versioned(address, self._urls.get(address, span))

    def _versioned(self, address: str, reply: Response) -> Response:
        return replace(reply, version=self.commit(place_of(split_url(address)[1])))

    def pages(self, folder: str, after: str | None) -> Iterator[list[Entry]]:
        """Everything under a folder, however deep, as one page."""
        place = place_of(folder)
        commit = self.commit(place)
        files = _files(_Folder(self.endpoint, place.repository, commit, place.path, self._token))
        yield [(f"{folder}/{name}", size, commit) for name, size in files]

    def children(self, folder: str) -> tuple[list[str], list[Entry]]:
        """The folders and the files directly in a folder."""
        entries = {entry[0][len(folder) + 1 :]: entry for entry in next(self.pages(folder, None))}
        folders = {f"{folder}/{name.partition('/')[0]}" for name in entries if "/" in name}
        return sorted(folders), [entry for name, entry in entries.items() if "/" not in name]


class _Folder(NamedTuple):
    endpoint: str
    repository: str
    commit: str
    path: str
    token: str | None


@lru_cache(maxsize=4)
def _files(folder: _Folder) -> list[tuple[str, int]]:
    """A commit never changes, the Hub limits requests, and `read` lists a folder up to three times."""
    from huggingface_hub import HfApi

    api, skip = HfApi(folder.endpoint, folder.token or False), len(folder.path) + bool(folder.path)
    tree = api.list_repo_tree(
        folder.repository, folder.path or None, recursive=True, revision=folder.commit, repo_type="dataset"
    )
    try:
        return _guarded(lambda: [(one.path[skip:], one.size) for one in tree if hasattr(one, "size")])
    except FileNotFoundError:
        return []


def _guarded(call: Callable[[], T]) -> T:
    """Replaces the library's errors by those of the other clients, so that the same ones are retried."""
    try:
        return call()
    except Exception as error:
        if is_shortage(error):
            raise
        failure = _translated(error)
    raise failure


def _translated(error: Exception) -> Exception:
    kind = type(error).__name__
    if kind in _NOT_FOUND:
        return FileNotFoundError(errno.ENOENT, _NOT_FOUND[kind])
    if kind == "HFValidationError":
        return FileNotFoundError(errno.ENOENT, f"A path on the Hub has the form {_FORM}")
    if kind == "OfflineModeIsEnabled":
        return ConfigError(
            "An hf:// path cannot be read while HF_HUB_OFFLINE is set. Unset it, or read a copy."
        )
    reply: Any = getattr(error, "response", None)
    if reply is None:
        return network_failure(repr(error))
    failure = failure_for(reply.status_code)
    if isinstance(failure, Throttled):
        failure.wait = told_wait(reply.headers)
    return failure
