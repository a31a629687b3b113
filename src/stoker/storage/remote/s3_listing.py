"""S3's ListObjectsV2, with the same results as obstore's listings."""

from __future__ import annotations

import calendar
import re
import time
from collections.abc import Callable, Iterator, Mapping
from xml.etree import ElementTree

from stoker.core.errors import DataError
from stoker.storage.remote.client import version_of
from stoker.storage.remote.object_client import BAD_KEY, Entry

_UNREADABLE_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\0-\x1f\x7f]")


class S3Listing:
    """`fetch` returns the body of the reply to a query, and tries again where that may help."""

    def __init__(self, fetch: Callable[[Mapping[str, str]], bytes]) -> None:
        self._fetch = fetch

    def pages(self, folder: str, after: str | None) -> Iterator[list[Entry]]:
        """Everything under a folder, however deep, from the key that follows `after`."""
        replies = self._replies(folder, {"start-after": after} if after else {})
        # A server may send an empty page that is not the last.
        return (entries for _, entries in replies if entries)

    def children(self, folder: str) -> tuple[list[str], list[Entry]]:
        """The folders and the files directly in a folder."""
        replies = list(self._replies(folder, {"delimiter": "/"}))
        folders = {one for folders, _ in replies for one in folders}
        return sorted(folders), [one for _, entries in replies for one in entries]

    def _replies(self, folder: str, first: dict[str, str]) -> Iterator[tuple[list[str], list[Entry]]]:
        query = {"list-type": "2", **first} | ({"prefix": f"{folder}/"} if folder else {})
        while True:
            folders, entries, token = _parsed(self._fetch(query))
            yield folders, entries
            if not token:
                return
            query.pop("start-after", None)
            query["continuation-token"] = token


def _parsed(body: bytes) -> tuple[list[str], list[Entry], str]:
    """Returns a page's folders, its files, and the token for the next page, which is empty on the last."""
    try:
        page = ElementTree.fromstring(body)
        token = page.findtext("{*}NextContinuationToken", "")
        is_cut = page.findtext("{*}IsTruncated") == "true" and not token
        if page.tag.endswith("ListBucketResult") and not is_cut:
            folders = [_key(one.text or "") for one in page.iterfind("{*}CommonPrefixes/{*}Prefix")]
            return folders, [_entry(one) for one in page.iterfind("{*}Contents")], token
    except (ElementTree.ParseError, KeyError, ValueError):
        pass
    raise DataError("the server's reply is not a whole listing of S3. Check the endpoint in storage_options.")


def _entry(element: ElementTree.Element) -> Entry:
    fields = {child.tag.rpartition("}")[2]: child.text or "" for child in element}
    etag, modified = fields.get("ETag"), 0
    if not etag:
        modified = calendar.timegm(time.strptime(fields["LastModified"][:19], "%Y-%m-%dT%H:%M:%S"))
    return _key(fields["Key"]), int(fields["Size"]), version_of(etag, modified)


def _key(listed: str) -> str:
    key = listed.removeprefix("/").removesuffix("/")
    if key and _UNREADABLE_KEY.search(key):
        raise DataError(BAD_KEY)
    return key
