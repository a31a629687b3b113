"""Any one value as bytes, and back. Unlike a pickle, the bytes can only ever describe data.

A value is a JSON tree in which everything but None, booleans, numbers and text is `[tag, ...]`, followed by
the raw bytes that the tree points into.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, printable
from stoker.table.python_rows import Row
from stoker.table.values import as_array, is_picture

_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "row": Row, "ordered": OrderedDict}
#: Values that their own text gives back.
_WRITTEN: dict[str, tuple[type, Callable[[str], Any]]] = {
    "complex": (complex, complex),
    "decimal": (Decimal, Decimal),
    "uuid": (UUID, UUID),
    "path": (type(Path()), Path),
    "pure path": (PurePosixPath, PurePosixPath),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
}
_TAGS: dict[type, str] = {
    **{kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()},
    **{kind: tag for tag, (kind, _) in _WRITTEN.items()},
}


def dtype_name(dtype: np.dtype[Any]) -> Any:
    return np.lib.format.dtype_to_descr(dtype)


def dtype_named(name: Any) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(name)
    if dtype.hasobject:
        raise ValueError("stored bytes are never read as pointers")
    return dtype


def is_plain_tensor(kind: type) -> bool:
    return kind is getattr(sys.modules.get("torch"), "Tensor", None)


def tensor_of(array: NDArray[Any]) -> Any:
    # Imported late: torch is loaded only if a function or a collation is to be given a tensor.
    from stoker.table.to_torch import to_tensor

    return to_tensor(array)


def to_bytes(value: Any, column: str) -> bytes:
    raw = bytearray()
    text = json.dumps(_tree(value, raw, column), separators=(",", ":")).encode()
    return b"".join([len(text).to_bytes(4, "little"), text, raw])


def from_bytes(data: memoryview) -> Any:
    end = 4 + int.from_bytes(data[:4], "little")
    return _value(json.loads(bytes(data[4:end])), data[end:])


def _put(data: bytes | bytearray, raw: bytearray) -> list[int]:
    raw += data
    return [len(raw) - len(data), len(raw)]


def _tree(value: Any, raw: bytearray, column: str) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value

    def trees(items: Any) -> list[Any]:
        return [_tree(item, raw, column) for item in items]

    tag = _TAGS.get(kind, "")
    if tag in _SEQUENCES:
        return [tag, trees(value)]
    if tag in _WRITTEN:
        return [tag, str(value)]
    if isinstance(value, Mapping):
        return [tag or "dict", trees(value.keys()), trees(value.values())]
    if kind in (bytes, bytearray):
        return [kind.__name__, _put(value, raw)]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if isinstance(value, tuple) and (names := getattr(kind, "_fields", None)):
        return ["named", kind.__module__, kind.__qualname__, names, trees(value)]
    if is_plain_tensor(kind) and isinstance(array := as_array(value), np.ndarray):
        return ["tensor", _tree(array, raw, column)]
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype == object:
            return ["objects", array.shape, trees(array.flat)]
        if not array.dtype.hasobject:
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, dtype_name(array.dtype), array.shape, _put(array.tobytes(), raw)]
    if is_picture(value):
        return _picture_tree(value, raw, column)
    raise ConfigError(
        f"cache(): {column} holds a {printable(kind.__qualname__)}, which could only be kept as a pickle. "
        "Turn it into arrays, numbers, text, bytes, or lists and dicts of those before cache(), and build it "
        "again in a map() after."
    )


def _picture_tree(picture: Any, raw: bytearray, column: str) -> Any:
    pixels = _put(picture.tobytes(), raw)
    palette = picture.palette and [picture.palette.mode, picture.getpalette(picture.palette.mode)]
    # The EXIF orientation and a transparent colour are in `info`, among things that only a plug-in can read.
    info = []
    for entry in picture.info.items():
        with contextlib.suppress(ConfigError):
            info.append(_tree(entry, raw, column))
    return ["picture", picture.mode, picture.size, pixels, palette, picture.format, info]


def _value(tree: Any, raw: memoryview) -> Any:
    if type(tree) is not list:
        return tree

    def values(trees: list[Any]) -> list[Any]:
        return [_value(item, raw) for item in trees]

    match tree:
        case [tag, items] if tag in _SEQUENCES:
            return _SEQUENCES[tag](values(items))
        case ["array" | "scalar" as tag, dtype, shape, [start, stop]]:
            array = np.ndarray(shape, dtype_named(dtype), bytearray(raw[start:stop]))
            return array if tag == "array" else array[()]
        case [tag, keys, items] if tag in _MAPPINGS:
            return _MAPPINGS[tag](zip(values(keys), values(items), strict=True))
        case ["tensor", array]:
            return tensor_of(_value(array, raw))
        case ["bytes" | "bytearray" as tag, [start, stop]]:
            return (bytes if tag == "bytes" else bytearray)(raw[start:stop])
        case [tag, text] if tag in _WRITTEN:
            return _WRITTEN[tag][1](text)
        case ["timedelta", *parts]:
            return datetime.timedelta(*parts)
        case ["named", module, name, names, items]:
            return tuple.__new__(_named_tuple(module, name, tuple(names)), values(items))
        case ["objects", shape, items]:
            return np.fromiter(values(items), object, len(items)).reshape(shape)
        case ["picture", mode, size, [start, stop], palette, file_format, info]:
            from PIL import Image

            picture = Image.frombytes(mode, tuple(size), bytes(raw[start:stop]))
            if palette:
                picture.putpalette(palette[1], palette[0])
            picture.format, picture.info = file_format, dict(values(info))
            return picture
    raise ValueError(f"no value is stored as {tree[0]!r}")


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class itself if it is loaded, else one like it. Nothing is imported on the word of a file."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields:
        return found
    return _stand_in(name.rpartition(".")[2], fields)


@cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
