"""WebDataset shards as a source."""

from __future__ import annotations

import contextlib
import copy
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, missing_column, printable, quoted
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.notes import ColumnNotes
from stoker.protocols.source import Stored
from stoker.sources.casting import spread
from stoker.sources.chosen import chosen_columns, named_columns
from stoker.sources.contents import Contents
from stoker.sources.indexed import index_all
from stoker.sources.shards import manifest as packs
from stoker.sources.shards.common import LARGEST_RECORD, Shard, ShardSource, cut_out, fetch, too_large
from stoker.sources.shards.members import TarColumn, decoded, form_of, unzipped
from stoker.sources.shards.tar_index import INDEX_VERSION, SECTOR, header_marks, index_tar
from stoker.sources.shards.tar_names import dotted_name_doubts, mixed_extension_doubts
from stoker.storage import File, Index, cached_index, parallel_map
from stoker.storage.binary import binary_array
from stoker.storage.file import REFERENCE_BYTES, Stretch
from stoker.table.columns import take_rows

KEY = TarColumn("__key__", (), "string")


def _folder(file: File) -> str:
    return posixpath.dirname(file.key)


def _manifest_beside(file: File) -> packs.Manifest | None:
    # A bucket that may not be listed answers 403 for a key that it does not have.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return packs.read_manifest(file.sibling(packs.MANIFEST))
    return None


def _manifests(files: Sequence[File], whole_folders: bool) -> list[packs.Manifest | None]:
    """Returns for each shard the manifest that lists it, if there is one."""
    names = [posixpath.basename(file.name) for file in files]
    asking = {_folder(f): f for f, name in zip(files, names, strict=True) if packs.SHARD_NAME.fullmatch(name)}
    found = dict(zip(asking, parallel_map(_manifest_beside, asking.values()), strict=True))
    there = {(_folder(file), name) for file, name in zip(files, names, strict=True)}
    for folder, manifest in found.items():
        if manifest and whole_folders and (lost := [n for n in manifest.shards if (folder, n) not in there]):
            raise DataError(
                f"{printable(folder)} lacks {quoted(lost, 3)}, which its {packs.MANIFEST} lists. Copy the "
                'rest, or read those that are there with a pattern such as "shard-*.tar".'
            )
    listed = (found.get(_folder(file)) for file in files)
    return [m if m and name in m.shards else None for m, name in zip(listed, names, strict=True)]


def _packed_index(file: File, manifest: packs.Manifest | None) -> Index | None:
    name = posixpath.basename(file.name)
    if manifest and manifest.shards[name].size == file.size:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return packs.index_from_bytes(file.sibling(packs.index_name(name)).read(), manifest.shards[name])
    return None


def _scanned_index(file: File) -> Index:
    return cached_index("tar", INDEX_VERSION, file, partial(index_tar, file))


def _unlisted_shard(files: Sequence[File], manifests: list[packs.Manifest | None]) -> tuple[Doubt, ...]:
    if None not in manifests or not any(manifests):
        return ()
    assumed = (
        f"the shard is in no {packs.MANIFEST}, so all shards are read as plain WebDataset files, with a "
        "column for each extension and no classes."
    )
    return (Doubt(files[manifests.index(None)].location, assumed, "Read it apart from the packed ones."),)


def _shared_manifest(files: Sequence[File], manifests: list[packs.Manifest | None]) -> packs.Manifest | None:
    """The columns and classes that all the shards were packed with."""
    first = manifests[0]
    if first is None or None in manifests:
        return None
    columns = {column.name: column for column in first.columns}
    for file, other in {id(m): (f, m) for f, m in zip(files, manifests, strict=True) if m}.values():
        forms = {column.name: column.form for column in other.columns}
        if other.classes != first.classes or forms != {name: c.form for name, c in columns.items()}:
            raise DataError(
                f"{files[0].location} and {file.location} were packed with different columns or classes. "
                "Read them apart."
            )
        for column in other.columns:
            suffixes = tuple(dict.fromkeys(columns[column.name].suffixes + column.suffixes))
            columns[column.name] = replace(column, suffixes=suffixes)
    return replace(first, columns=tuple(columns.values()))


def _columns(
    asked: Sequence[str] | Mapping[str, str] | None,
    suffixes: Sequence[str],
    packed: packs.Manifest | None,
    asker: str,
    *,
    is_sample: bool,
) -> list[TarColumn]:
    own = {column.name: column for column in packed.columns} if packed else {}
    known = {KEY.name: KEY} | {s: TarColumn(s, (s,), form_of(s)) for s in suffixes if s != KEY.name} | own
    if asked is None:
        return list((own or known).values())
    if not isinstance(asked, Mapping):
        asked = {name: name for name in named_columns(asked, asker)}
    columns = []
    for name in chosen_columns(asked, [*known, *asked], asker):
        spelled = str(asked[name])
        choices = [spelled] if spelled in known else [s.strip(" .").lower() for s in spelled.split(";")]
        found = [known[choice] for choice in choices if choice in known]
        if not found:
            raise missing_column(spelled, known, asker)
        if is_sample:
            found = [known.get(one) or TarColumn(one, (one,), form_of(one)) for one in choices if one]
        if len({column.form for column in found}) > 1 or (KEY in found and len(found) > 1):
            raise ConfigError(
                f"{asker}: the members {quoted(choices)} differ in type, so they make no column."
            )
        columns.append(TarColumn(name, sum((column.suffixes for column in found), ()), found[0].form))
    return columns


def _keys(index: Index, rows: Ints) -> pa.Array:
    offsets = index["key_offsets"][rows[0] : rows[-1] + 2].astype(np.int64)
    return take_rows(binary_array(index["keys"], offsets), rows - rows[0]).view(pa.large_string())


class TarSource(ShardSource):
    #: The columns whose members are not read, but given as references.
    _referred: tuple[str, ...] = ()

    def __init__(
        self,
        name: str,
        files: Sequence[File],
        columns: Sequence[str] | Mapping[str, str] | None,
        whole_folders: bool,
        *,
        is_sample: bool = False,
    ) -> None:
        """With `is_sample`, more rows follow, which may have members that these have not."""
        manifests = _manifests(files, whole_folders)
        indexes = parallel_map(lambda pair: _packed_index(*pair), zip(files, manifests, strict=True))
        scanned = iter(index_all(_scanned_index, [f for f, i in zip(files, indexes, strict=True) if not i]))
        parts = [
            Shard(Contents(file, index["codec"]), index)
            for file, index in zip(files, [index or next(scanned) for index in indexes], strict=True)
        ]
        stored: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for part in parts:
            present = np.bincount(part.index["suffix"]).tolist()
            counts.update(dict(zip(part.index["suffixes"], present, strict=True)))
            totals = np.bincount(part.index["suffix"], part.index["size"] + 8.0)
            stored.update(dict(zip(part.index["suffixes"], map(int, totals), strict=True)))
        keys = sum(part.index["keys"].size + 8 * part.index["key_offsets"].size for part in parts)

        packed = _shared_manifest(files, manifests)
        self.doubts += _unlisted_shard(files, manifests)
        chosen = _columns(columns, list(stored), packed, name, is_sample=is_sample)
        self.columns = {column.name: column for column in chosen}
        if packed and "label" in self.columns:
            self.classes = None if packed.classes is None else list(packed.classes)
        schema = pa.schema([(column.name, column.type) for column in self.columns.values()])
        sizes = {
            name: float(sum(stored[suffix] for suffix in column.suffixes) if column.suffixes else keys)
            for name, column in self.columns.items()
        }
        super().__init__(name, parts, schema, sizes)
        self.fingerprint = digest(self.fingerprint, [column.suffixes for column in self.columns.values()])
        plain = [] if packed else self.columns.values()
        self.notes = {
            one.name: ColumnNotes(implied_type=one.implied_type) for one in plain if one.implied_type
        }
        self.may_be_integers = [column.name for column in plain if column.may_be_integers]
        if not packed:
            rows = int(self.blocks.sum())
            self.doubts += tuple(mixed_extension_doubts(name, counts, rows, list(plain)))
            self.doubts += tuple(dotted_name_doubts(name, counts, rows)) if columns is None else ()

    def can_refer_to(self, name: str) -> bool:
        """Whether a column's members lie in the shards as they are, with no compression."""
        column = self.columns[name]
        is_plain = column.form == "bytes" and not any(suffix.endswith(".gz") for suffix in column.suffixes)
        return is_plain and all(part.contents.verbatim for part in self.parts)

    def referring(self, name: str) -> TarSource:
        source = copy.copy(self)
        source._referred, source._sizes = (*self._referred, name), self._sizes | {name: REFERENCE_BYTES}
        return source

    def _block_bytes(self, part: Shard) -> Ints:
        index, rows = part.index, bounds_of(part.blocks)
        wanted = {suffix for column in self.columns.values() for suffix in column.suffixes}
        is_wanted = np.array([suffix in wanted for suffix in index["suffixes"]], bool)[index["suffix"]]
        members = bounds_of((index["size"].astype(np.int64) + 8) * is_wanted)[index["first_members"][rows]]
        keys = (index["key_offsets"][rows].astype(np.int64) + 8 * rows) * (KEY in self.columns.values())
        return np.diff(members + keys)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        part, _, first_row = self.part_of(block)
        index, rows = part.index, rows + first_row
        faults: dict[int, Exception] = {}
        wanted = [self.columns[name] for name in columns]
        chosen = {c.name: _members_of(index, rows, c, faults) for c in wanted if c.suffixes}
        every = np.concatenate([rows[:0], *(members[members >= 0] for members in chosen.values())])
        sizes = index["size"][every].astype(np.int64)
        headers = (index["sector"][every].astype(np.int64) - 1) * SECTOR
        counts = [np.count_nonzero(members >= 0) for members in chosen.values()]
        is_read = np.repeat(np.array([name not in self._referred for name in chosen], bool), counts)
        data, places = fetch(part.contents, headers, SECTOR - sizes * is_read // -SECTOR * SECTOR)
        if (header_marks(data.reshape(-1, SECTOR)[places // SECTOR]) != index["mark"][every]).any():
            raise DataError(
                f"{part.contents.file.location} does not match its index. If you changed the shard, delete "
                "the .idx file beside it; otherwise it is damaged."
            )

        result, start = {}, 0
        for column in wanted:
            if not column.suffixes:
                result[column.name] = _keys(index, rows)
                continue
            members = chosen[column.name]
            own = slice(start, start := start + int(np.count_nonzero(members >= 0)))
            if column.name in self._referred:
                found = map(
                    partial(Stretch.of, part.contents.file),
                    (headers[own] + SECTOR).tolist(),
                    sizes[own].tolist(),
                )
                result[column.name] = [next(found) if member >= 0 else None for member in members]
                continue
            values = spread(cut_out(data, places[own] + SECTOR, sizes[own]), members >= 0)
            zipped = [
                at for at, s in enumerate(index["suffixes"]) if s in column.suffixes and s.endswith(".gz")
            ]
            if zipped:
                values = unzipped(column.name, values, np.isin(index["suffix"][members], zipped), faults)
            result[column.name] = decoded(column, values, faults)
        return Stored(result, faults)

    def place(self, row: int) -> str:
        block, within = self.block_of(row)
        part, _, first_row = self.part_of(block)
        key = _keys(part.index, np.array([first_row + within]))[0].as_py()
        return f"{part.contents.file.location}, sample {quoted([key])}"


def _members_of(index: Index, rows: Ints, column: TarColumn, faults: dict[int, Exception]) -> Ints:
    """Returns the index of the tar member that holds each row's value of a column, or -1 if none does."""
    firsts = index["first_members"][rows[0] : rows[-1] + 2].astype(np.int64)
    owners = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
    members = np.full(len(firsts) - 1, -1)
    for suffix in reversed(column.suffixes):
        if suffix in index["suffixes"]:
            found = np.flatnonzero(index["suffix"][firsts[0] : firsts[-1]] == index["suffixes"].index(suffix))
            members[owners[found]] = firsts[0] + found
    members = members[rows - rows[0]]

    present = np.flatnonzero(members >= 0)
    reasons = dict(index["unreadable"])
    bad = (index["size"][members[present]].astype(np.int64) > LARGEST_RECORD) | np.isin(
        members[present], [*reasons]
    )
    for at in present[bad].tolist():
        member, what = int(members[at]), f"its member {quoted([column.name])}"
        oversized = too_large(what, int(index["size"][member]))
        faults[at] = DataError(f"{what} {reasons[member]}") if member in reasons else oversized
        members[at] = -1
    return members
