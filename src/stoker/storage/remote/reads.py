"""Ranges and whole files, from the disk cache where it has them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.buffers import read_buffers
from stoker.core.errors import DataError, is_shortage, printable, warn
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.storage.addresses import display, key_of, split_url
from stoker.storage.binary import Bytes, binary_array, joined
from stoker.storage.failures import LARGEST_ROW, Changed, too_large
from stoker.storage.options import StorageOptions
from stoker.storage.remote.cache import CachedFile, DiskCache, cache_for
from stoker.storage.remote.client import RangesIgnored, Response, Transient
from stoker.storage.remote.host import host_of
from stoker.storage.remote.in_flight import in_flight
from stoker.storage.remote.object_client import BadUrl
from stoker.storage.remote.spans import Gathering, Span, requests_for, without
from stoker.storage.shortages import patiently

#: A file's size and version.
Stamp = tuple[int, str]
#: A file's bytes, in the bytes-like pieces in which they came.
Body = tuple[Any, ...]

_downloads: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def read_ranges(
    address: str, stamp: Stamp, options: StorageOptions, starts: Ints, lengths: Ints, out: Bytes
) -> None:
    gathering = Gathering(starts, lengths, out)
    host = host_of(address, options)

    def lacking(cached: CachedFile | None) -> list[Span]:
        return list(without(gathering.spans, cached.read(gathering.spans, gathering.put) if cached else ()))

    def consume(span: Span, cached: CachedFile | None, reply: Response) -> None:
        _check(reply, stamp)
        at, end = span
        for chunk in reply.chunks:
            piece = np.frombuffer(chunk, np.uint8)
            if at + len(piece) > end:
                raise Changed
            gathering.put(at, piece)
            if cached:
                cached.write(at, piece)
            at += len(piece)
        if at < end:
            raise Transient("the reply was cut short")

    if not host.ignores_ranges:
        cached = _cached(cache_for(options), address, stamp)
        try:
            in_flight.map(
                lambda span: host.fetch(address, span, partial(consume, span, cached)),
                requests_for(lacking(cached)),
            )
        except RangesIgnored:
            host.ignores_ranges = True
            warn(
                f"{printable(display(split_url(address)[0]))} ignores Range, so its files are "
                "fetched whole and "
                "kept in the disk cache. A server that supports Range is faster."
            )
    if host.ignores_ranges:
        cached = _cached(cache_for(options, always=True), address, stamp)
        # Without the cache, and the lock, every read would fetch the whole file.
        if lacking(cached):
            with _downloads.setdefault(address, threading.Lock()):
                if lacking(cached):
                    host.fetch(address, None, partial(consume, (0, stamp[0]), cached))
    gathering.finish()


def read_files(
    addresses: Sequence[str], stamps: Sequence[Stamp | None], options: StorageOptions
) -> tuple[pa.LargeBinaryArray, dict[int, Exception]]:
    """Fetches whole files, all at once. A stamp is what a listing said of the file, if there was one."""
    bodies: list[Body] = [()] * len(addresses)
    try:
        return _read_files(addresses, stamps, options, bodies)
    finally:
        # The traceback of an error would keep them alive.
        bodies.clear()


def _read_files(
    addresses: Sequence[str],
    stamps: Sequence[Stamp | None],
    options: StorageOptions,
    bodies: list[Body],
) -> tuple[pa.LargeBinaryArray, dict[int, Exception]]:
    cache = cache_for(options)
    # Bodies arrive on other threads, and count against the task of this one.
    reserve = read_buffers.reserve
    faults: dict[int, Exception] = {}
    fetched: dict[int, str] = {}
    unconfirmed: dict[int, Stamp] = {}
    pending = []
    for at, address in enumerate(addresses):
        entry = cache.read_whole(key_of(address), stamps[at]) if cache else None
        if entry:
            bodies[at] = (entry.data,)
            if entry.current:
                continue
            unconfirmed[at] = (len(entry.data), entry.version)
        pending.append(at)

    hosts = {}
    for at in pending:
        try:
            hosts[at] = patiently(partial(host_of, addresses[at], options))
        except (OSError, DataError, BadUrl) as error:
            if is_shortage(error):
                raise
            faults[at], bodies[at] = DataError(str(error)), ()

    def fetch(at: int) -> None:
        host = hosts[at]
        try:
            if cache and at in unconfirmed and host.stat(addresses[at], for_ranges=False) == unconfirmed[at]:
                cache.confirm_whole(key_of(addresses[at]))
            else:
                fetched[at], bodies[at] = host.fetch(
                    addresses[at], None, partial(_whole, stamps[at], reserve)
                )
        except (OSError, DataError) as error:
            if is_shortage(error):
                raise
            # Its traceback would keep every body of this call alive.
            faults[at], bodies[at] = error.with_traceback(None), ()

    in_flight.map(fetch, list(hosts))
    offsets = bounds_of(np.array([sum(map(len, body)) for body in bodies], np.int64))
    data = joined([np.frombuffer(piece, np.uint8) for body in bodies for piece in body])
    bodies.clear()
    if cache and fetched:
        cache.write_wholes(
            [
                (key_of(addresses[at]), version, data[offsets[at] : offsets[at + 1]])
                for at, version in fetched.items()
            ]
        )
    return binary_array(data, offsets), faults


def _whole(stamp: Stamp | None, reserve: Callable[[int], None], reply: Response) -> tuple[str, Body]:
    if stamp:
        _check(reply, stamp)
    if (reply.size or 0) > LARGEST_ROW:
        raise too_large()
    reserve(reply.size or 0)
    pieces, size = [], 0
    for chunk in reply.chunks:
        if reply.size is None:
            reserve(len(chunk))
        pieces.append(chunk)
        size += len(chunk)
        if size > LARGEST_ROW:
            raise too_large()
    if reply.size not in (None, size):
        raise Transient("the reply was cut short")
    return reply.version, tuple(pieces)


def _check(reply: Response, stamp: Stamp) -> None:
    size, version = stamp
    # An ETag says nothing against a date, which is all that some replies of the same server carry.
    comparable = version and reply.version and version.startswith("@") == reply.version.startswith("@")
    if reply.size not in (None, size) or (comparable and reply.version != version):
        raise Changed


def _cached(cache: DiskCache | None, address: str, stamp: Stamp) -> CachedFile | None:
    return cache.file(key_of(address), stamp) if cache else None
