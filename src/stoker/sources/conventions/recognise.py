"""Finds the conversion that a stored field calls for, from its type and its writer's metadata."""

from __future__ import annotations

import json
import pickletools
import re
from typing import Any

import pyarrow as pa
from pyarrow import types

from stoker.sources.conventions import tensors
from stoker.sources.conventions.conversion import ColumnConversion, InLists, InStructs
from stoker.sources.conventions.features import JsonValues, NamedFiles
from stoker.sources.tables.huggingface import is_file_struct
from stoker.sources.tables.schemas import is_any_list, plain_type

_SHAPED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2", "lance.arrow.fixed_shape_image_tensor")
_VARYING = ("ray.data.arrow_variable_shaped_tensor", "arrow.variable_shape_tensor")
_BFLOAT16 = "lance.bfloat16"


def extension_of(field: pa.Field) -> tuple[str, bytes]:
    """Returns the name and metadata of a field's extension type, whether or not its library is imported."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    if isinstance(field.type, pa.BaseExtensionType):
        # pyarrow shows the metadata of its own extension types only in their text.
        return field.type.extension_name, str(field.type).encode()
    marks = field.metadata or {}
    name = marks.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, marks.get(b"ARROW:extension:metadata", b"")


def conversion_of(field: pa.Field, feature: Any, *, keep_bfloat16: bool = False) -> ColumnConversion | None:
    """`feature` is what Hugging Face's metadata declares of the field, if anything.

    With `keep_bfloat16`, vectors of that type are not widened.
    """
    (extension, metadata), kind = extension_of(field), getattr(field.type, "storage_type", field.type)
    declared = feature.get("_type") if isinstance(feature, dict) else None
    if isinstance(declared, str) and "feature" not in feature:
        return _feature(declared, plain_type(kind)) if feature.get("decode", True) else None
    if extension == _BFLOAT16 and kind == pa.binary(2):
        return tensors.Bfloat16Numbers()
    if is_any_list(kind) or types.is_fixed_size_list(kind):
        if extension in _SHAPED and len(shape := _shape(metadata)) > 1:
            return tensors.ShapedTensors(shape)
        # Older versions of `datasets` declare a list as a JSON list of one feature.
        item = feature["feature"] if isinstance(declared, str) else None
        inner = conversion_of(kind.value_field, feature[0] if isinstance(feature, list) and feature else item)
        if keep_bfloat16 and inner == tensors.Bfloat16Numbers() and types.is_fixed_size_list(kind):
            return tensors.Bfloat16Vectors()
        return inner and InLists(inner)
    if not types.is_struct(kind) or len(set(kind.names)) < kind.num_fields:
        return None
    if extension in _VARYING and sorted(kind.names) == ["data", "shape"]:
        return tensors.VaryingTensors(_permutation(metadata))
    for spark in (tensors.SparkVectors, tensors.SparkMatrices):
        if kind.names == spark.MEMBERS.names and plain_type(kind) == spark.MEMBERS:
            return spark()
    found = ((member.name, conversion_of(member, _member_feature(feature, member.name))) for member in kind)
    members = tuple(sorted((name, inner) for name, inner in found if inner))
    return InStructs(members) if members else None


def _feature(declared: str, kind: pa.DataType) -> ColumnConversion | None:
    if declared == "Json" and kind == pa.large_string():
        return JsonValues()
    # A video stays a reference, since a clip needs little of its file.
    return NamedFiles() if declared != "Video" and is_file_struct(kind) else None


def _member_feature(feature: Any, name: str) -> Any:
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "Sequence" and isinstance(feature["feature"], dict):
        # A Sequence of dicts is stored as a dict of lists.
        return [feature["feature"].get(name)]
    return feature.get(name)


def _shape(metadata: bytes) -> tuple[int, ...]:
    shape: Any
    try:
        if metadata.startswith(b"\x80"):
            # Ray 2.49 to 2.54 pickled the shape. Its numbers are read without running the pickle.
            shape = [value for code, value, _ in pickletools.genops(metadata) if "BININT" in code.name]
        else:
            shape = json.loads(metadata)
            shape = shape["shape"] if isinstance(shape, dict) else shape
        return tuple(shape) if all(isinstance(size, int) and 0 <= size < 2**31 for size in shape) else ()
    except (ValueError, TypeError, KeyError):
        return ()


def _permutation(metadata: bytes) -> tuple[int, ...] | None:
    match = re.search(rb'permutation"?\s*[:=]\s*\[([\d,\s]*)\]', metadata)
    return tuple(map(int, re.findall(rb"\d+", match[1]))) if match else None
