"""A task's rows as records, and back. A form is the JSON that tells how to read a record."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from stoker.caching import fields
from stoker.caching.fields import Field
from stoker.caching.records import Bytes, Draft, Records
from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import Ints
from stoker.protocols.transform import Wanted, is_wanted
from stoker.table.columns import Column, Columns, NeedsBatch
from stoker.table.finish import WHOLE, Formats, TorchItems
from stoker.table.join import join
from stoker.table.python_rows import PythonRows, typed_column
from stoker.table.table import Table


def encode(table: Table) -> tuple[str, Bytes, Ints]:
    """Returns the form of some rows, their records end to end, and the records' offsets."""
    data, draft = table.data, Draft(len(table))
    for name, own in table.formats.items():
        if not isinstance(own, TorchItems):
            raise ConfigError(
                f"cache() keeps single rows, but column {quoted([name])} is finished a batch at a time. Move "
                "the step that makes it after cache()."
            )
    form: dict[str, Any]
    if isinstance(data, PythonRows):
        form = {"items": fields.put_values(data.rows, draft, ""), "foreign": data.foreign}
        form["dtypes"] = _dtype_names(data.dtypes)
    else:
        form = {"columns": fields.put_column(data, draft, "", table.formats)}
    form |= {"head": draft.width, "bodies": len(draft.bodies)}
    return json.dumps(form, separators=(",", ":")), *draft.records()


def _dtype_names(dtype: Any) -> Any:
    if isinstance(dtype, dict):
        return {name: _dtype_names(member) for name, member in dtype.items() if member is not None}
    return "object" if dtype is object else dtype.str


def _dtypes_named(names: Any) -> Any:
    if isinstance(names, dict):
        return {name: _dtypes_named(member) for name, member in names.items()}
    return object if names == "object" else np.dtype(names)


_parsed = lru_cache(256)(json.loads)


@dataclass(frozen=True)
class Encoded:
    """The rows at `slots`, whose records have one form and start at `starts`."""

    form: str
    data: Bytes
    starts: Ints
    slots: Ints

    def opened(self) -> tuple[dict[str, Any], Records]:
        form = _parsed(self.form)
        return form, Records(self.data, self.starts, form["head"], form["bodies"])

    def exactly(self, wanted: Wanted, *, strict: bool = False) -> Table:
        """Returns the rows as they were encoded."""
        form, records = self.opened()
        if "items" in form:
            rows = fields.values_of(form["items"], records)
            return Table(PythonRows(rows, _dtypes_named(form["dtypes"]), form["foreign"]), self.slots)
        used, formats = (
            (member for member in form["columns"]["members"] if _is_used(member[0], wanted)),
            Formats(),
        )
        columns = {name: fields.column_in(field, records, name, formats, strict) for name, field in used}
        return Table(columns, self.slots, formats)


def _is_used(name: str, wanted: Wanted) -> bool:
    return name == WHOLE or is_wanted(name, wanted)


def as_columns(parts: Sequence[Encoded], wanted: Wanted) -> Table:
    """Returns the columns that a function's rows turn into, without making those rows one by one first.

    Raises NeedsBatch for any other records, and unless the rows are alike enough for any batch.
    """
    opened = [part.opened() for part in parts]
    if all(
        "items" in form and not form["foreign"] and form["dtypes"] == opened[0][0]["dtypes"]
        for form, _ in opened
    ):
        dtypes = _dtypes_named(opened[0][0]["dtypes"])
        if (
            columns := _members([(form["items"], records) for form, records in opened], dtypes, wanted)
        ) is not None:
            table = Table(columns, np.concatenate([part.slots for part in parts]))
            return table if len(parts) == 1 else table.take(np.argsort(table.slots))
    raise NeedsBatch


def _members(parts: list[tuple[Field, Records]], dtype: Any, wanted: Wanted = None) -> Columns | None:
    """The columns inside dicts, if all have the same keys."""
    if any(field["kind"] != "dicts" for field, _ in parts):
        return None
    members = [(dict(field["members"]), records) for field, records in parts]
    if any(list(other) != list(members[0][0]) for other, _ in members):
        return None
    floats = dtype if isinstance(dtype, np.dtype) and dtype.kind == "f" else None
    return {
        name: _column(
            [(inner[name], records) for inner, records in members],
            dtype.get(name) if isinstance(dtype, dict) else floats,
        )
        for name in members[0][0]
        if _is_used(name, wanted)
    }


def _column(parts: list[tuple[Field, Records]], dtype: Any) -> Column:
    if dtype is not object:
        if (columns := _members(parts, dtype)) is not None:
            return columns
        kinds = {(field.get("as"), str(field.get("dtype")), field.get("axes")) for field, _ in parts}
        if len(kinds) == 1 and all(fields.holds_only_arrays(*part) for part in parts):
            floats = dtype if isinstance(dtype, np.dtype) and dtype.kind == "f" else np.float32
            return join([fields.arrays_column(*part, floats) for part in parts])
    return typed_column(
        list(chain.from_iterable(fields.values_of(*part) for part in parts)), dtype, strict=True
    )
