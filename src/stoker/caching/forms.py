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
from stoker.core.keys import Ints
from stoker.graph.work import Rows, merge
from stoker.protocols.items import Items, typed_column
from stoker.protocols.transform import Wanted, is_wanted
from stoker.table.columns import Column, Columns
from stoker.table.finish import WHOLE
from stoker.table.join import join


def encode(rows: Rows) -> tuple[str, Bytes, Ints]:
    """The form of some rows, their records end to end, and the records' offsets."""
    data, draft = rows.data, Draft(len(rows.slots))
    form: dict[str, Any]
    if isinstance(data, Items):
        form = {"items": fields.put_values(data.rows, draft, ""), "foreign": data.foreign}
        form["dtypes"] = _dtype_names(data.dtypes)
    else:
        form = {"columns": fields.put_column(data, draft, "")}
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

    def exactly(self, wanted: Wanted) -> Rows:
        """The rows as they were encoded."""
        form, records = self.opened()
        if "items" in form:
            rows = fields.values_of(form["items"], records)
            return Rows(Items(rows, _dtypes_named(form["dtypes"]), form["foreign"]), self.slots)
        members = [member for member in form["columns"]["members"] if _is_used(member[0], wanted)]
        return Rows({name: fields.column_in(field, records) for name, field in members}, self.slots)


def _is_used(name: str, wanted: Wanted) -> bool:
    return name == WHOLE or is_wanted(name, wanted)


def together(parts: list[Rows]) -> Rows:
    """As `merge`, but a function's rows stay the objects that it returned."""
    parts = [part for part in parts if len(part.slots)] or parts[:1]
    items = [part.data for part in parts if isinstance(part.data, Items)]
    if len(parts) == 1 or len(items) < len(parts):
        return merge(parts)
    rows = list(chain.from_iterable(part.rows for part in items))
    dtypes = {name: dtype for part in items for name, dtype in part.dtypes.items() if dtype is not None}
    return _in_order(Items(rows, dtypes, items[0].foreign), [part.slots for part in parts])


def _in_order(data: Columns | Items, slots: list[Ints]) -> Rows:
    rows = Rows(data, np.concatenate(slots))
    return rows if len(slots) == 1 else rows.take(np.argsort(rows.slots))


def as_columns(parts: Sequence[Encoded], wanted: Wanted) -> Rows:
    """The columns that the rows would turn into, without making a function's rows one by one first."""
    opened = [part.opened() for part in parts]
    if all("items" in form and not form["foreign"] for form, _ in opened):
        dtypes = _dtypes_named({name: kind for form, _ in opened for name, kind in form["dtypes"].items()})
        columns = _members([(form["items"], records) for form, records in opened], dtypes, wanted)
        if columns is not None:
            return _in_order(columns, [part.slots for part in parts])
    return together([part.exactly(wanted) for part in parts])


def _members(parts: list[tuple[Field, Records]], dtype: Any, wanted: Wanted = None) -> Columns | None:
    """The columns inside dicts, if all have the same keys."""
    if any(field["kind"] != "dicts" for field, _ in parts):
        return None
    members = [(dict(field["members"]), records) for field, records in parts]
    if any(other.keys() != members[0][0].keys() for other, _ in members):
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
        kinds = {(field.get("as"), str(field.get("dtype"))) for field, _ in parts}
        if len(kinds) == 1 and all(fields.holds_only_arrays(*part) for part in parts):
            floats = dtype if isinstance(dtype, np.dtype) and dtype.kind == "f" else np.float32
            return join([fields.arrays_column(*part, floats) for part in parts])
    return typed_column(list(chain.from_iterable(fields.values_of(*part) for part in parts)), dtype)
