"""`Dataset.load_files`: a column of bytes, from files that the rows name."""

from __future__ import annotations

import errno
import os
import re
import string
from collections.abc import Container
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import numpy as np

from stoker.core.errors import ConfigError, DataError, describe, printable, quoted, warn
from stoker.core.keys import KeyParts, key_parts
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.storage import File, StorageOptions, display, is_remote, open_file, read_whole_files
from stoker.storage.addresses import address_of, is_http, is_hub
from stoker.storage.archives import locate
from stoker.storage.binary import data_and_offsets
from stoker.table.columns import ARROW, Columns, get_column, require_column, with_column
from stoker.table.flat import Flat
from stoker.table.values import python_values

#: A column's name, a conversion such as "r", and a format such as "06d".
_Field = tuple[str, str | None, str]
_ABSENT = (FileNotFoundError, NotADirectoryError)


class LoadFiles(Transform):
    stage = "storage"

    def __init__(
        self, name: str, template: str | os.PathLike[str], storage: StorageOptions, missing: str = "error"
    ) -> None:
        if not isinstance(name, str) or not isinstance(template, str | os.PathLike):
            raise ConfigError('load_files takes a name and a template: load_files("image", "a/{id}.jpg").')
        template = os.fspath(template)
        self.name = f'load_files("{printable(name)}", "{printable(display(template))}")'
        self.writes, self._output = (name,), name
        self._literals, self._fields = _parsed(self.name, template)
        self._folder = os.getcwd()
        self._options = replace(storage, dataset=display(template))
        if missing not in ("error", "none"):
            raise ConfigError(f'{self.name}: missing must be "error" or "none", not {missing!r}.')
        self._optional = missing == "none"
        folder = os.path.dirname(self._literals[0])
        if is_hub(folder) and folder.count("/") >= 4:
            from stoker.storage.remote.host import pinned_hub

            pinned_hub(folder, self._options)
        is_plain = not is_remote(folder) and ".zip" not in folder.lower()
        if self._optional and folder and is_plain and not os.path.isdir(address_of(folder)):
            warn(
                f"{self.name}: there is no folder {quoted([folder])}, so every row gets None. Check the path."
            )

    def names_after(self, before: Names) -> Names:
        for column, _, _ in self._fields:
            require_column(before, "path" if _is_made(column, before or ()) else column, self.name)
        return before if before is None or self._output in before else (*before, self._output)

    def needs(self, wanted: Wanted) -> Wanted:
        fields = {field[0] for field in self._fields}
        return (
            None
            if wanted is None
            else (wanted - {self._output}) | fields | ({"path"} if "stem" in fields else set())
        )

    def __call__(self, columns: Columns, context: Context) -> Columns:
        addresses = self.addresses(columns, context)
        data, faults = read_whole_files(addresses, self._options)
        absent = []
        for index, fault in faults.items():
            if self._optional and isinstance(fault, _ABSENT):
                absent.append(index)
            elif index not in context.lost:
                context.fail(index, _named(fault, addresses[index]))
        if absent:
            valid = np.isin(np.arange(len(data)), absent, invert=True)
            data = Flat(*data_and_offsets(data), valid, data.type).arrow()
        context.formats.pop(self._output, None)
        return context.survivors(with_column(columns, self._output, data))

    def file(self, address: str) -> File | None:
        """Opens the file at one of `addresses`, without reading it. It may be None if that is allowed."""
        if self._optional and not address:
            return None
        try:
            found = locate(address, self._options) if ".zip/" in address.lower() else None
            return found[0].member(found[1], found[1]) if found else open_file(address, self._options)
        except OSError as error:
            if self._optional and isinstance(error, _ABSENT):
                return None
            raise _named(error, address) from error

    def addresses(self, columns: Columns, context: Context) -> list[str]:
        """Returns the address of each row's file, and gives up the rows that name none."""
        values = [self._values(columns, column) for column, _, _ in self._fields]
        addresses = []
        for index, row in enumerate(zip(*values, strict=True)):
            try:
                addresses.append("" if self._optional and None in row else self._address(row))
            except DataError as error:
                context.fail(index, error)
                # No file has the empty name, so the row keeps its place and costs nothing.
                addresses.append("")
        return addresses

    def _values(self, columns: Columns, name: str) -> list[Any]:
        if _is_made(name, columns):
            paths = self._values(columns, "path")
            return [os.path.splitext(path)[0] if isinstance(path, str | bytes) else path for path in paths]
        column = get_column(columns, name, self.name)
        return column.to_pylist() if isinstance(column, ARROW) else python_values(column)

    def _address(self, row: tuple[Any, ...]) -> str:
        text = self._literals[0]
        for value, field, literal in zip(row, self._fields, self._literals[1:], strict=True):
            part = _formatted(value, field)
            # A name on a web server may hold "#", "?" or "%". A value that is a whole URL is escaped already.
            text += (quote(part) if is_http(self._literals[0]) else part) + literal
        if text.startswith(("~", "file://")):
            return address_of(text)
        return text if is_remote(text) else os.path.join(self._folder, text)

    def key_parts(self) -> KeyParts:
        settings = ("writes", "_output", "_literals", "_fields", "_folder", "_options")
        return key_parts("LoadFiles", self, *settings, *["_optional"] * self._optional)


def _parsed(asker: str, template: str) -> tuple[list[str], list[_Field]]:
    """The text around the fields, and the fields."""
    literals, fields = [""], list[_Field]()
    try:
        for literal, column, spec, conversion in string.Formatter().parse(template):
            literals[-1] += literal
            if column is not None:
                if not column or conversion not in (None, "r", "s", "a") or "{" in (spec or ""):
                    raise ValueError("a field is a column's name and, at most, a format")
                if re.search(r"\d{4}", spec or ""):
                    raise ValueError("a field is at most 999 characters wide")
                fields.append((column, conversion, spec or ""))
                literals.append("")
        if not fields:
            raise ValueError("it names no column")
    except ValueError as error:
        raise ConfigError(
            f'{asker}: the template cannot be used: {error}. Write it like "train/{{id:06d}}.jpg".'
        ) from None
    return literals, fields


def _is_made(field: str, names: Container[str]) -> bool:
    """Whether a field stands for the row's `path` without its suffix. A column of that name comes first."""
    return field == "stem" and field not in names and "path" in names


def _formatted(value: Any, field: _Field) -> str:
    column, conversion, spec = field
    if value is None or (isinstance(value, float) and value != value):
        raise DataError(f"column {quoted([column])} is null, so it names no file. Use .filter() first.")
    if isinstance(value, bytes):
        value = os.fsdecode(value)
    # pandas turns a column of ids into floats as soon as one is missing.
    if isinstance(value, float) and value.is_integer() and spec.endswith("d"):
        value = int(value)
    try:
        return format(string.Formatter().convert_field(value, conversion), spec)
    except (ValueError, TypeError) as error:
        raise DataError(
            f"column {quoted([column])} holds {type(value).__name__}, which the format "
            f'"{printable(spec)}" does not take. Text is padded with a format such as "0>6".'
        ) from error


def _named(fault: Exception, address: str) -> DataError:
    cause = describe(fault)
    if isinstance(fault, OSError) and fault.errno == errno.ENOENT:
        cause = 'there is no such file. Check the template, or pass missing="none" or on_error="skip".'
    error = DataError(f"{printable(display(address))}: {cause}")
    error.__cause__ = fault
    return error
