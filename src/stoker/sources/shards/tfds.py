"""What TensorFlow Datasets notes beside its TFRecord files: lists, shapes and the names of classes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from stoker.protocols.notes import ColumnNotes
from stoker.sources.tables.files import decoding
from stoker.storage import File

_SHARD = re.compile(r"-\w+\.tfrecord-\d+-of-\d+$")


def notes_beside(file: File, schema: pa.Schema) -> dict[str, ColumnNotes]:
    if not _SHARD.search(file.name) or not (described := _beside(file, "features.json")):
        return {}
    notes = {}
    with decoding(described.location, "TensorFlow Datasets' description"):
        for name, feature, is_list in _leaves(json.loads(described.read()), (), is_list=False):
            if name in schema.names:
                given = "list" if is_list else _tensor_type(feature.get("tensor"), schema.field(name).type)
                classes = _class_names(file, name) if "classLabel" in feature else None
                notes[name] = ColumnNotes(classes, implied_type=given)
    return notes


def _class_names(file: File, feature: str) -> list[str] | None:
    if not (listed := _beside(file, f"{feature.replace('/', '-')}.labels.txt")):
        return None
    return [line for line in map(str.strip, listed.read().decode().split("\n")) if line]


def _beside(file: File, name: str) -> File | None:
    # A bucket that may not be listed answers 403 for a key that it does not have.
    try:
        return file.sibling(name)
    except (FileNotFoundError, PermissionError):
        return None


def _leaves(
    feature: Mapping[str, Any], path: tuple[str, ...], *, is_list: bool
) -> Iterator[tuple[str, Mapping[str, Any], bool]]:
    """Yields each stored feature's name, its description, and whether it lies in a `Sequence`."""
    if "featuresDict" in feature:
        for name, inner in feature["featuresDict"].get("features", {}).items():
            yield from _leaves(inner, (*path, name), is_list=is_list)
    elif "sequence" in feature:
        yield from _leaves(feature["sequence"]["feature"], path, is_list=True)
    else:
        yield "/".join(path), feature, is_list


def _tensor_type(tensor: Mapping[str, Any] | None, stored: pa.DataType) -> Any:
    if not tensor or tensor.get("encoding", "none") != "none":
        return None
    shape = [int(size) for size in tensor.get("shape", {}).get("dimensions", ())]
    item = getattr(stored, "value_type", stored)
    item = pa.bool_() if tensor.get("dtype") == "bool" else item
    if -1 in shape:
        return "list"
    if not shape or pa.types.is_large_binary(item):
        return item if item == pa.bool_() else None
    return pa.fixed_shape_tensor(item, shape) if len(shape) > 1 else pa.list_(item, math.prod(shape))
