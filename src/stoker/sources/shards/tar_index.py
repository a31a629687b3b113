"""Finds the samples of a WebDataset shard: ustar, GNU and PAX headers, and members grouped by key."""

from __future__ import annotations

import posixpath
import re
import zlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import DataError, quoted
from stoker.core.keys import digest, keys_for
from stoker.core.ranges import bounds_of
from stoker.sources.contents import Contents, codec_of
from stoker.sources.shards.common import ShardScanner, blocks_of, compact, cursor_on, cut_short
from stoker.storage import File, Index

INDEX_VERSION = 1
#: The unit of a tar file: a header is one, and every member is padded to whole ones.
SECTOR = 512
MOST_SUFFIXES = 1024

_LARGEST_HEADER = 1 << 20
_ZEROS = bytes(SECTOR)
_WEIGHTS = keys_for(0, np.arange(1, SECTOR // 4 + 1)).astype(np.uint32) | np.uint32(1)
#: Hidden files, what macOS and Windows leave behind, and WebDataset's own `__meta__` members.
_JUNK = re.compile(rb"(^|/)(\.[^./]|__MACOSX/|Thumbs\.db$|desktop\.ini$)|^__[^/]*__($|/)")


class TarMember(NamedTuple):
    name: bytes
    #: The header's type flag: "0" for a file, "1" and "2" for links, "S" for a sparse file.
    kind: bytes
    target: bytes
    offset: int
    size: int
    header: bytes


def header_marks(headers: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Hashes each tar header. A read compares the hashes to check that the shard still matches its index."""
    return headers.view("<u4").reshape(-1, SECTOR // 4) @ _WEIGHTS


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base 256
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    if digits and not digits.isdigit():
        raise ValueError(digits)
    return int(digits or b"0", 8)


def _checksum_holds(header: bytes) -> bool:
    stored = _number(header[148:156])
    # Adler-32's low half is one more than the sum of the bytes, as long as that is below 65,521.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(header[148:156])
    # Some old writers summed signed bytes.
    return stored == total or stored == total - 256 * sum(byte > 127 for byte in header)


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if not space < end <= len(data):
            raise ValueError(data[at:space])
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        fields[key] = value
        at = end
    return fields


def members(cursor: ShardScanner, contents: Contents) -> Iterator[TarMember]:
    """Yields the entries of a tar file, except folders and devices."""
    at, ended = 0, False
    extra: dict[bytes, bytes] = {}
    while len(header := cursor.read(at, SECTOR)) == SECTOR:
        if header == _ZEROS:
            # Archives that were joined with `cat` go on after an end marker.
            at, ended = at + SECTOR, not extra
            continue
        try:
            if not _checksum_holds(header):
                raise ValueError("checksum")
            kind, size = header[156:157], _number(header[124:136])
            if kind in b"xXLKg":
                if size > _LARGEST_HEADER:
                    raise DataError(
                        f"{contents.file.location}: the header at byte {at:,} is over the limit of 1 MiB."
                    )
                if len(data := cursor.read(at + SECTOR, size)) < size:
                    raise cut_short(contents, "inside a header")
                if kind in b"LK":
                    extra[b"path" if kind == b"L" else b"linkpath"] = data.partition(b"\0")[0]
                elif kind != b"g":
                    extra.update(_pax_fields(data))
                at, ended = at + SECTOR - size // -SECTOR * SECTOR, ended and kind == b"g"
                continue
            if extra and (size := int(extra.get(b"size") or size)) < 0:
                raise ValueError(size)
        except ValueError:
            raise _damaged(contents, at) from None

        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        target = header[157:257].partition(b"\0")[0] if kind in b"12" else b""
        if kind == b"S" and header[482]:
            at += SECTOR
            while cursor.read(at, SECTOR)[504:505].strip(b"\0"):  # more of the sparse map
                at += SECTOR
        if extra:
            name = extra.get(b"GNU.sparse.name") or extra.get(b"path") or name
            target = extra.get(b"linkpath") or target
            kind = b"S" if any(key.startswith(b"GNU.sparse.") for key in extra) else kind
            extra = {}
        size = 0 if kind in b"123456" else size
        if size >> 60:
            raise _damaged(contents, at)
        if kind in b"\x0007" and not name.endswith(b"/"):
            yield TarMember(name, b"0", b"", at + SECTOR, size, header)
        elif kind in b"12S":
            yield TarMember(name, kind, target, at + SECTOR, 0, header)
        at, ended = at + SECTOR - size // -SECTOR * SECTOR, False
    if header and not at:
        raise _damaged(contents, 0)
    if not ended:
        raise cut_short(contents, "before the marker that closes a tar")


def _damaged(contents: Contents, at: int) -> DataError:
    problem = f"has a damaged header at byte {at:,}. Copy or write it again" if at else "is not a tar file"
    return DataError(f"{contents.file.location} {problem}.")


def _plain(name: bytes) -> bytes:
    while name.startswith(b"./"):
        name = name[2:]
    return name


def key_and_suffix(name: bytes) -> tuple[bytes, str] | None:
    """Splits a member's name, or returns None if the member belongs to no sample."""
    name = _plain(name)
    dot = name.find(b".", name.rfind(b"/") + 1)
    if dot < 0 or dot + 1 == len(name) or _JUNK.search(name):
        return None
    return name[:dot], name[dot + 1 :].decode(errors="backslashreplace").lower()


class _Samples:
    """Groups members into samples during a scan. It uses arrays, since one shard may hold millions."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.keys: list[bytes] = []
        self.suffixes: dict[str, int] = {}
        self.row, self.suffix, self.offset, self.size = (array("q") for _ in range(4))
        self.links: dict[int, bytes] = {}
        self.unreadable: dict[int, str] = {}
        #: Every plain file, by name: a link may point at one that is no sample.
        self.files: dict[bytes, int] = {}
        self._rows: dict[bytes, int] = {}
        self._held: list[int] = []
        self._marks = [np.zeros(0, np.uint32)]
        self._headers: list[bytes] = []

    def add(self, member: TarMember) -> None:
        name, number = _plain(member.name), len(self.row)
        self.offset.append(member.offset)
        self.size.append(member.size)
        self._headers.append(member.header)
        if len(self._headers) == 4096:
            self._hash_headers()
        if member.kind == b"S":
            self.unreadable[number] = "is stored as a sparse file. Write the tar without --sparse."
        elif member.kind != b"0":
            folder = posixpath.dirname(name) if member.kind == b"2" else b""
            self.links[number] = posixpath.normpath(posixpath.join(folder, member.target))
        else:
            self.files[name] = number
        if (named := key_and_suffix(name)) is None:
            self.row.append(-1)
            self.suffix.append(0)
            return
        key, ending = named
        suffix = self.suffixes.setdefault(ending, len(self.suffixes))
        if suffix == MOST_SUFFIXES:
            raise DataError(
                f"{self.location}: its members have over {MOST_SUFFIXES} different extensions, such as "
                f"{quoted([ending])}. A key ends at the first dot of a name, so keys must hold no dots."
            )
        row = self._rows.get(key)
        # A key that comes again with a member it already has is another sample: neither may be lost.
        if row is None or self._held[row] >> suffix & 1:
            row = self._rows[key] = len(self.keys)
            self.keys.append(key)
            self._held.append(0)
        self._held[row] |= 1 << suffix
        self.row.append(row)
        self.suffix.append(suffix)

    def _hash_headers(self) -> None:
        self._marks.append(header_marks(np.frombuffer(b"".join(self._headers), np.uint8)))
        self._headers = []

    def marks(self) -> NDArray[np.uint32]:
        self._hash_headers()
        return np.concatenate(self._marks)


def index_tar(file: File) -> Index:
    contents = Contents(file, codec_of(file.read(0, 10)))
    samples = _Samples(file.location)
    # Headers alone do not tell apart shards of arrays that all have one size.
    content = 0
    with cursor_on(contents) as cursor:
        for number, member in enumerate(members(cursor, contents)):
            samples.add(member)
            if number < 16 and member.size:
                content = zlib.crc32(cursor.read(member.offset, min(member.size, 1024)), content)

    stored_at = np.arange(len(samples.row))
    for number, target in samples.links.items():
        if target in samples.files:
            stored_at[number] = samples.files[target]
        else:
            samples.unreadable[number] = "is a link to no file in the tar. Write it with `tar --dereference`."
    rows = np.asarray(samples.row, np.int64)
    order = np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]
    sizes = np.asarray(samples.size, np.int64)[stored_at[order]]
    marks = samples.marks()[stored_at[order]].astype("<u4")
    keys = [key.decode(errors="backslashreplace").encode() for key in samples.keys]
    unreadable = np.flatnonzero(np.isin(order, list(samples.unreadable))).tolist()
    return {
        "codec": contents.codec,
        "digest": digest(b"\0".join(keys), marks, content),
        "suffixes": list(samples.suffixes),
        "unreadable": [[at, samples.unreadable[int(order[at])]] for at in unreadable],
        "blocks": blocks_of(np.bincount(rows[order], sizes + SECTOR).astype(np.int64)),
        "keys": np.frombuffer(b"".join(keys), np.uint8),
        "key_offsets": compact(bounds_of(np.fromiter(map(len, keys), np.int64, len(keys)))),
        # The members, ordered by sample.
        "first_members": compact(bounds_of(np.bincount(rows[order]))),
        "suffix": compact(np.asarray(samples.suffix, np.int64)[order]),
        "sector": compact(np.asarray(samples.offset, np.int64)[stored_at[order]] // SECTOR),
        "size": compact(sizes),
        "mark": marks,
    }
