"""What Hugging Face's `datasets` adds to Arrow and Parquet: saved folders, image structs and class names."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import ConfigError, DataError, describe, printable, quoted
from stoker.protocols.source import Stored
from stoker.sources.tables.arrays import flags_of, ungroup, value_bytes, whole
from stoker.sources.tables.files import decoding
from stoker.storage import File, Listing, StorageOptions, display, is_remote, read_whole_files
from stoker.storage.addresses import beside, split_url
from stoker.table.columns import Columns, take_rows

STATE, SPLITS = "state.json", "dataset_dict.json"
#: What an image that is only named counts as. Its real size is not part of the stored data.
_NAMED_IMAGE_BYTES = 128 << 10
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
        if split is not None:
            raise ConfigError(
                f"{asker}: split= needs a folder with a {SPLITS}, and this has none. Leave it out."
            )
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


def _split_name(saved: Any) -> list[str]:
    return [saved.get("_split")]


@dataclass(frozen=True)
class Features:
    """A table's schema as stored, and as delivered."""

    stored: pa.Schema
    images: frozenset[str]
    classes: list[str] | None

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
        return value_bytes([_member(sample, "bytes")]) + _NAMED_IMAGE_BYTES * len(_only_named(sample))

    def deliver(self, columns: Columns, file_of: Callable[[int], File | None], fresh: bool = False) -> Stored:
        """Replaces image structs by their bytes. `file_of` gives the file that a row is stored in."""
        faults: dict[int, Exception] = {}
        for name in self.images.intersection(columns):
            columns[name] = _image_bytes(name, whole(columns[name]), file_of, faults)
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
            if name not in stored.names or not isinstance(feature, dict):
                continue
            declared[name] = feature.get("_type")
            if declared[name] == "ClassLabel" and isinstance(names := feature.get("names"), list):
                first, origin = labels.setdefault(name, (names, location))
                if first != names:
                    raise DataError(
                        f"Column {quoted([name])} numbers the classes {quoted(first)} in {origin} but "
                        f"{quoted(names)} in {location}. Cast both to one ClassLabel and save them again."
                    )
    images = (
        field.name
        for field in stored
        if declared.get(field.name) in (None, "Image") and _is_image(field.type)
    )
    label = labels.get("label") or next((labels[name] for name in stored.names if name in labels), None)
    return Features(stored, frozenset(images), [str(name) for name in label[0]] if label else None)


def _declared(text: bytes) -> Mapping[str, Any]:
    try:
        return dict(json.loads(text)["info"]["features"])
    except (ValueError, LookupError, TypeError):
        return {}


def _is_image(kind: pa.DataType) -> bool:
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


def _image_bytes(
    name: str, images: pa.StructArray, file_of: Callable[[int], File | None], faults: dict[int, Exception]
) -> pa.Array:
    data = _member(images, "bytes")
    if not data.null_count or not len(named := _only_named(images)):
        return data

    # Rows and their addresses, by whether they are in the table's own store. Under None are the refused ones.
    wanted: dict[bool | None, dict[int, str]] = {}
    paths = dict(zip(named.tolist(), take_rows(_member(images, "path"), named).to_pylist(), strict=True))
    for row, path in paths.items():
        own, address = _image_address(path, file_of(row))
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
                f"the image, and that cannot be read ({printable(cause)}). Restore it, or embed the images."
            )
            fault.__cause__ = error
    return ungroup(pieces, positions)


def _image_address(path: str, table: File | None) -> tuple[bool | None, str]:
    """Whether the image is in the table's own store, which alone gets its credentials, and its address."""
    if is_remote(path):
        return table is not None and table.remote and split_url(path)[0] == split_url(table.key)[0], path
    if table and table.remote:
        return (None, path) if os.path.isabs(path) or "://" in path else (True, beside(table.address, path))
    path = path.removeprefix("file://")
    near = os.path.join(os.path.dirname(table.address), path) if table else path
    return False, os.path.abspath(near if os.path.exists(near) else path)
