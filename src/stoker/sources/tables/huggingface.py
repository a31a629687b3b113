"""What Hugging Face's `datasets` adds to Arrow and Parquet: saved folders, image structs and class names."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, DataError, describe, printable, quoted
from stoker.protocols.notes import ColumnNotes
from stoker.protocols.source import Stored
from stoker.sources.tables.arrays import flags_of, ungroup, value_bytes, whole
from stoker.sources.tables.files import decoding
from stoker.storage import File, Listing, StorageOptions, display, is_remote, read_whole_files
from stoker.storage.addresses import beside, split_url
from stoker.table.columns import Columns, take_rows

STATE, SPLITS = "state.json", "dataset_dict.json"
#: What a file that is only named counts as. Its real size is not part of the stored data.
NAMED_FILE_BYTES = 128 << 10
_SPLIT_FILE = re.compile(r"-([A-Za-z_][\w.]*)(-\d+-of-\d+)?\.arrow$")
#: What `map`, `filter` and `shuffle` write beside a dataset, and their unfinished files.
_CACHED = re.compile(r"(^|/)(cache-[^/]*\.arrow|tmp\w{8})$")
_ANONYMOUS = StorageOptions()


def saved_files(listing: Listing, split: str | None, asker: str) -> Listing | None:
    """The files of what `save_to_disk` wrote, in their order, or None if no such folder was listed."""
    numbers = {name: number for number, name in enumerate(listing.names())}

    def manifest(name: str, entries: Callable[[Any], Iterable[str]]) -> list[str]:
        file = listing.file(numbers[name])
        with decoding(file.location, "a Hugging Face manifest"):
            return [str(entry) for entry in entries(json.loads(file.read()))]

    def folders_with(manifest: str) -> list[str]:
        return [posixpath.dirname(name) for name in numbers if posixpath.basename(name) == manifest]

    # A folder may also hold files that `map` cached there, which are not the dataset's.
    folders = folders_with(STATE)
    if (
        not any(name.endswith(".arrow") for name in numbers)
        and SPLITS not in numbers
        and STATE not in numbers
    ):
        folders = []
    dicts = folders_with(SPLITS)
    if not folders and not dicts:
        return None
    if STATE in numbers:
        folders, dicts = [""], []
    if split is not None and not dicts:
        saved_as = {
            name for folder in folders for name in manifest(posixpath.join(folder, STATE), _split_name)
        }
        if saved_as != {split}:
            raise ConfigError(f"{asker}: this is one dataset, not several splits. Leave split= out.")
    for parent in dicts:
        splits = manifest(posixpath.join(parent, SPLITS), lambda saved: saved["splits"])
        if split not in splits and (split is not None or len(splits) != 1):
            problem = "holds several splits" if split is None else f"has no split {quoted([split])}"
            raise ConfigError(f"{asker}: the folder {problem}. Choose one of {quoted(splits)} with split=.")
        chosen = posixpath.join(parent, split or splits[0])
        if chosen not in folders:
            raise DataError(
                f"{asker}: {quoted([posixpath.join(chosen, STATE)])} is missing. Copy the folder again."
            )
        folders = [one for one in folders if one == chosen or posixpath.dirname(one) != parent]
    names = [
        posixpath.join(folder, name)
        for folder in folders
        for name in manifest(
            posixpath.join(folder, STATE), lambda saved: [entry["filename"] for entry in saved["_data_files"]]
        )
    ]
    if missing := [name for name in names if name not in numbers]:
        raise DataError(f"{asker}: {STATE} lists {quoted(missing)}, which the folder lacks. Copy it again.")
    return listing.take([numbers[name] for name in names])


def without_cached_files(listing: Listing, split: str | None, asker: str) -> Listing:
    """In the cache of `load_dataset`, keeps the files `<name>-<split>.arrow` and not what `map` wrote."""
    names = listing.names()
    own = {posixpath.dirname(name) for name in names if _SPLIT_FILE.search(name) and not _CACHED.search(name)}
    kept = [
        at for at, name in enumerate(names) if not (_CACHED.search(name) and posixpath.dirname(name) in own)
    ]
    if split is not None:
        splits = {at: match[1] for at in kept if (match := _SPLIT_FILE.search(names[at]))}
        if not splits:
            raise ConfigError(
                f"{asker}: split= needs a folder that Hugging Face saved or cached, and this is none. Leave "
                "it out."
            )
        if not (kept := [at for at in splits if splits[at] == split]):
            raise ConfigError(
                f"{asker}: the folder has no split {quoted([split])}. Choose one of "
                f"{quoted(sorted(set(splits.values())))} with split=."
            )
    return listing.take(kept) if len(kept) < len(names) else listing


def _split_name(saved: Any) -> list[str]:
    return [saved.get("_split")]


@dataclass(frozen=True)
class Features:
    """A table's schema as stored, and as delivered."""

    stored: pa.Schema
    images: frozenset[str]
    #: The names that each `ClassLabel` column numbers.
    class_names: Mapping[str, list[str]]
    #: Each column's feature, as the metadata of `datasets` has it.
    declared: Mapping[str, Any]
    #: The distinct schemas of the files, each with the location of the first file that has it.
    schemas: Sequence[tuple[str, pa.Schema]]

    def __getstate__(self) -> dict[str, Any]:
        # Only opening needs the files' schemas, and another process may not know their extension types.
        return {**vars(self), "schemas": ()}

    @property
    def classes(self) -> list[str] | None:
        """The names that `label` numbers, or else those of the first column with one class in a row."""
        singles = (name for name in self.class_names if _kind(self.declared[name]) == "ClassLabel")
        return self.class_names.get("label") or self.class_names.get(next(singles, ""))

    def notes(self, read_categories: Callable[[str], Sequence[Any]] | None = None) -> dict[str, ColumnNotes]:
        """`read_categories` returns the dictionary of a column, as the first file has it."""
        notes = {name: ColumnNotes(names) for name, names in self.class_names.items()}
        for field in self.schemas[0][1]:
            if read_categories and getattr(field.type, "ordered", False) and field.name in self.stored.names:
                notes[field.name] = ColumnNotes(categories=partial(read_categories, field.name))
        return notes

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            (field.name, pa.large_binary() if field.name in self.images else field.type)
            for field in self.stored
        )

    def sample_bytes(self, name: str, sample: pa.Array) -> int:
        """What some stored rows of a column come to once delivered."""
        if name not in self.images:
            return value_bytes([sample])
        return value_bytes([_member(sample, "bytes")]) + NAMED_FILE_BYTES * len(_only_named(sample))

    def deliver(self, columns: Columns, file_of: Callable[[int], File | None], fresh: bool = False) -> Stored:
        """Replaces image structs by their bytes. `file_of` gives the file that a row is stored in."""
        faults: dict[int, Exception] = {}
        for name in self.images.intersection(columns):
            columns[name] = file_bytes(name, whole(columns[name]), file_of, faults)
        return Stored(columns, faults, fresh)


def features_of(stored: pa.Schema, schemas: Sequence[tuple[str, pa.Schema]]) -> Features:
    """From the unified schema, and each file's location and own schema."""
    texts: dict[bytes, str] = {}
    for location, schema in schemas:
        texts.setdefault((schema.metadata or {}).get(b"huggingface", b""), location)
    declared: dict[str, Any] = {}
    labels: dict[str, tuple[list[str], str]] = {}
    for text, location in texts.items():
        for name, feature in _declared(text).items():
            if name not in stored.names:
                continue
            declared[name] = feature
            if (names := _class_names(feature)) is not None:
                first, origin = labels.setdefault(name, (names, location))
                if first != names:
                    raise DataError(
                        f"Column {quoted([name])} numbers the classes {quoted(first)} in {origin} but "
                        f"{quoted(names)} in {location}. Cast both to one ClassLabel and save them again."
                    )
    images = (
        field.name
        for field in stored
        if is_file_struct(field.type) and _kind(declared.get(field.name)) in (None, "Image")
    )
    class_names = {name: [str(one) for one in labels[name][0]] for name in stored.names if name in labels}
    changes = [new for old, new in pairwise(schemas) if not new[1].equals(old[1], check_metadata=True)]
    return Features(stored, frozenset(images), class_names, declared, [*schemas[:1], *changes])


def _kind(feature: Any) -> Any:
    return feature.get("_type") if isinstance(feature, dict) else None


def _class_names(feature: Any) -> list[Any] | None:
    """Returns the names of a `ClassLabel`, or of a list of them such as a sentence's tags."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if _kind(feature) in ("List", "LargeList", "Sequence"):
        return _class_names(feature.get("feature"))
    return (
        feature["names"]
        if _kind(feature) == "ClassLabel" and isinstance(feature.get("names"), list)
        else None
    )


def _declared(text: bytes) -> Mapping[str, Any]:
    try:
        return dict(json.loads(text)["info"]["features"])
    except (ValueError, LookupError, TypeError):
        return {}


def is_file_struct(kind: pa.DataType) -> bool:
    return (
        pa.types.is_struct(kind)
        and sorted(field.name for field in kind) == ["bytes", "path"]
        and kind.field("bytes").type in (pa.large_binary(), pa.null())
        and kind.field("path").type in (pa.large_string(), pa.null())
    )


def _member(images: pa.StructArray, name: str) -> pa.Array:
    member = images.flatten()[images.type.get_field_index(name)]
    return member if member.type != pa.null() else pa.nulls(len(images), pa.large_binary())


def _only_named(images: pa.StructArray) -> Any:
    data = _member(images, "bytes")
    return np.flatnonzero(flags_of(data.is_null()) & flags_of(_member(images, "path").is_valid()))


def file_bytes(
    name: str, images: pa.StructArray, file_of: Callable[[int], File | None], faults: dict[int, Exception]
) -> pa.Array:
    data = _member(images, "bytes")
    if not data.null_count or not len(named := _only_named(images)):
        return data

    # Rows and their addresses, by whether they are in the table's own store. Under None are the refused ones.
    wanted: dict[bool | None, dict[int, str]] = {}
    paths = dict(zip(named.tolist(), take_rows(_member(images, "path"), named).to_pylist(), strict=True))
    for row, path in paths.items():
        own, address = address_beside(path, file_of(row))
        wanted.setdefault(own, {})[row] = address
    others = np.delete(np.arange(len(data)), named)
    pieces, positions = [take_rows(data, others)], [others]
    for own, addresses in wanted.items():
        rows, table = list(addresses), file_of(next(iter(addresses)))
        errors: Mapping[int, Exception]
        if own is None:
            loaded = pa.nulls(len(rows), data.type)
            errors = dict.fromkeys(range(len(rows)), DataError("a remote table may not name local files"))
        else:
            loaded, errors = read_whole_files(
                list(addresses.values()), table.options if own and table else _ANONYMOUS
            )
        pieces.append(loaded)
        positions.append(np.array(rows))
        for index, error in errors.items():
            cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
            fault = faults[rows[index]] = DataError(
                f"column {quoted([name])} names {quoted([display(paths[rows[index]])])} instead of holding "
                f"the file, and that cannot be read ({printable(cause)}). Restore it, or embed the files."
            )
            fault.__cause__ = error
    return ungroup(pieces, positions)


def address_beside(path: str, table: File | None) -> tuple[bool | None, str]:
    """Whether the image is in the table's own store, which alone gets its credentials, and its address."""
    if is_remote(path):
        return table is not None and table.remote and split_url(path)[0] == split_url(table.key)[0], path
    if table and table.remote:
        return (None, path) if os.path.isabs(path) or "://" in path else (True, beside(table.address, path))
    path = path.removeprefix("file://")
    near = os.path.join(os.path.dirname(table.address), path) if table else path
    return False, os.path.abspath(near if os.path.exists(near) else path)
