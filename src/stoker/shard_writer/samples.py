"""Turns rows into WebDataset samples, with file extensions that any reader of the format can decode."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, DataError, printable, quoted
from stoker.sources.shards.members import TarColumn, form_of
from stoker.storage import File
from stoker.table.values import is_picture

_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n\x1a\n",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM....\0\0\0\0",
    "tif": rb"II\*\0|MM\0\*",
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (k.encode(), v) for k, v in _SIGNATURES.items()), re.DOTALL)
#: Columns that are already named after their extension, as those of other shards are.
_EXTENSIONS = {*_SIGNATURES, "jpeg", "tiff", "ppm", "mp3", "mp4", "ogg", "bin", "cls", "txt", "npy", "json"}
_NUMBERS = {"int64", "uint64", "float64"}
#: The columns that WebDataset pipelines expect under a bare extension.
_BARE = {("image", "bytes"), ("label", "int64")}


def _plain(value: object) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no form in JSON")


def _encoded(value: Any) -> tuple[str, str, bytes]:
    """Returns the name of the decoder that restores a value, its file extension, and its bytes."""
    if is_picture(value):
        out = io.BytesIO()
        value.save(out, "PNG")
        value = out.getvalue()
    if isinstance(value, File):
        value = value.read()
    if isinstance(value, bytes | bytearray | memoryview):
        known = _SIGNATURE.match(value)
        return "bytes", str(known.lastgroup) if known else "bin", bytes(value)
    if isinstance(value, str):
        return "string", "txt", value.encode(errors="backslashreplace")
    if isinstance(value, np.generic):
        value = value.item()
    if hasattr(value, "__array__") and not (array := np.asarray(value)).dtype.hasobject:
        out = io.BytesIO()
        np.save(out, array, allow_pickle=False)
        return "npy", "npy", out.getvalue()
    text = json.dumps(value, default=_plain).encode()
    if type(value) is int:
        form = "int64" if -(2**63) <= value < 2**63 else "uint64" if 0 < value < 2**64 else "json"
        return form, "cls" if form == "int64" else "json", text
    return {bool: "bool", float: "float64"}.get(type(value), "json"), "json", text


@dataclass
class _Seen:
    #: What its members' extensions start with. Readers fold the case of these, and a slash would end the key.
    stem: str
    suffixes: dict[str, None] = field(default_factory=dict)
    forms: set[str] = field(default_factory=set)


class SampleEncoder:
    """Encodes rows, and records each column's encoding so that a reader can restore the column."""

    def __init__(self) -> None:
        self._columns: dict[str, _Seen] = {}
        self._owners: dict[str, str] = {}

    def members(self, row: Any) -> dict[str, bytes]:
        """Returns the contents of the files that store one row, by their suffixes."""
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise ConfigError(
                f"pack: a row is a {type(row).__name__}, not a dict of named columns. Name them first, as in "
                '.map(lambda row: {"image": row[0], "label": row[1]}).'
            )
        members = {}
        for name, value in row.items():
            seen = self._columns.get(name) or self._add(name)
            if value is None:
                continue
            try:
                form, extension, data = _encoded(value)
            except (TypeError, ValueError, OSError) as error:
                raise ConfigError(
                    f"pack: column {quoted([name])} cannot be stored ({printable(error)}). Map it to columns "
                    "of numbers, text, bytes, arrays or JSON values, or leave it out with select()."
                ) from error
            seen.forms.add(form)
            if len(seen.forms) > 1 and seen.forms & {"bytes", "string", "npy"}:
                raise DataError(
                    f"pack: column {quoted([name])} mixes {' and '.join(sorted(seen.forms))}. "
                    "Map it to one type."
                )
            suffix = self._suffix(name, seen.stem, form, extension)
            seen.suffixes[suffix] = None
            members[suffix] = data
        # A sample without members would not exist.
        return members or {"_empty": b""}

    def number_columns(self) -> list[str]:
        return [name for name, seen in self._columns.items() if seen.forms and seen.forms <= _NUMBERS]

    def columns(self, number_types: Mapping[str, np.dtype[Any]]) -> tuple[TarColumn, ...]:
        columns = []
        for name, seen in self._columns.items():
            form = "float64" if seen.forms == {"int64", "float64"} else "json"
            if len(seen.forms) == 1:
                (form,) = seen.forms
            if name in number_types and (number_types[name].kind == "f") == ("float64" in seen.forms):
                form = number_types[name].name
            columns.append(TarColumn(name, tuple(seen.suffixes) or (f"{seen.stem}.json",), form))
        return tuple(columns)

    def _add(self, name: str) -> _Seen:
        stem = re.sub(r"[^\w.-]", "-", name.lower(), flags=re.ASCII).strip("._")[:60] or "column"
        while any(stem == seen.stem for seen in self._columns.values()):
            stem += "_"
        return self._columns.setdefault(name, _Seen(stem))

    def _suffix(self, name: str, stem: str, form: str, extension: str) -> str:
        suffix = f"{stem}.{extension}"
        if (name, form) in _BARE:
            suffix = extension
        elif stem.rpartition(".")[2] in _EXTENSIONS and form_of(stem) == form:
            suffix = stem
        while self._owners.setdefault(suffix, name) != name:
            suffix = f"{stem}.{suffix}"
        return suffix
