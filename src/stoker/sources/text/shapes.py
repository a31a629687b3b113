"""The type of a JSON column, from the kinds of value that occur at each place in it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stoker.sources.text.cells import EXACT, range_forms

#: An object with more keys than this is a mapping, not a record: as a struct it would be nearly all nulls.
MOST_FIELDS = 256

_INTEGERS = {"bit", "whole", "negative", "inexact", "unsigned"}
_KINDS = {bool: "truth", float: "float", str: "text", list: "list", dict: "struct"}


@dataclass
class Shape:
    """What has been seen at one place. It only grows, so the order of the blocks does not matter."""

    kinds: set[str] = field(default_factory=set)
    #: The members of objects. The items of lists are under `item`.
    fields: dict[str, Shape] = field(default_factory=dict)
    item: Shape | None = None
    #: Whether the objects differ in their keys.
    uneven: bool = False
    #: Whether the value is null or missing somewhere.
    has_null: bool = False
    #: Whether some list holds integers and no float.
    has_integer_list: bool = False

    def add_values(self, values: list[Any], most_fields: int = MOST_FIELDS) -> None:
        types, known_keys = set(map(type, values)), len(self.fields) if "struct" in self.kinds else None
        self.kinds.update(_KINDS[kind] for kind in types if kind in _KINDS)

        def only(kind: type) -> list[Any]:
            return values if len(types) == 1 else [value for value in values if type(value) is kind]

        self.has_null |= type(None) in types
        if int in types:
            low, high = min(only(int)), max(only(int))
            self.kinds.update(range_forms(low, high) if -(2**63) <= low <= high < 2**64 else ["object"])
        if list in types:
            self.item = self.item or Shape()
            self.item.add_values(list(chain.from_iterable(only(list))))
            if self.item.kinds & _INTEGERS and not self.has_integer_list:
                self.has_integer_list = any(
                    float not in map(type, one) and int in map(type, one) for one in only(list)
                )
        if dict in types and "object" not in self.kinds:
            members = defaultdict(list)
            for value in (objects := only(dict)):
                for key, member in value.items():
                    members[key].append(member)
            for key, seen in members.items():
                self.fields.setdefault(key, Shape(has_null=known_keys is not None)).add_values(seen)
            for key, shape in self.fields.items():
                shape.has_null |= len(members.get(key, ())) < len(objects)
            self.uneven |= {known_keys, *map(len, objects)} - {None} != {len(self.fields)}
            self._bound(most_fields)

    def add_array(self, array: pa.Array) -> bool:
        """Adds values that Arrow parsed as `self.type()`. False if that may have hidden something."""
        self.has_null |= array.null_count > 0
        if array.null_count == len(array):
            return True
        if pa.types.is_struct(array.type):
            pairs = zip(array.type, (array.drop_null() if array.null_count else array).flatten(), strict=True)
            return all(self.fields[member.name].add_array(values) for member, values in pairs)
        if pa.types.is_list(array.type):
            items = array.flatten()
            self.has_integer_list |= pa.types.is_integer(items.type) and items.null_count < len(items)
            return self.item is not None and self.item.add_array(items)
        if pa.types.is_integer(array.type):
            self.kinds.update(range_forms(*pc.min_max(array).as_py().values()))
        elif pa.types.is_floating(array.type):
            # So large a number may have been written as an integer that a float cannot hold.
            return not pc.max(pc.abs(array)).as_py() >= EXACT
        return True

    def add_shape(self, other: Shape, most_fields: int = MOST_FIELDS) -> None:
        both_objects = "struct" in self.kinds & other.kinds
        self.uneven |= other.uneven or (both_objects and self.fields.keys() != other.fields.keys())
        self.has_null |= other.has_null
        self.has_integer_list |= other.has_integer_list
        self.kinds |= other.kinds
        for key in self.fields.keys() - other.fields.keys() if both_objects else ():
            self.fields[key].has_null = True
        if other.item:
            self.item = self.item or Shape()
            self.item.add_shape(other.item)
        for key, member in other.fields.items():
            self.fields.setdefault(key, Shape(has_null=both_objects)).add_shape(member)
        self._bound(most_fields)

    def _bound(self, most_fields: int) -> None:
        if len(self.fields) > most_fields or "object" in self.kinds:
            self.kinds, self.fields, self.item = {"object"}, {}, None

    def type(self) -> pa.DataType | None:
        """The Arrow type that holds every value exactly, or None if only Python objects do."""
        kinds = self.kinds
        if kinds <= _INTEGERS:
            if "unsigned" not in kinds:
                return pa.int64()
            return None if "negative" in kinds else pa.uint64()
        if kinds <= _INTEGERS | {"float"}:
            return None if "inexact" in kinds else pa.float64()
        if kinds == {"list"} and self.item:
            item = self.item.type()
            return None if item is None else pa.list_(item)
        if kinds == {"struct"} and self.fields:
            members = {key: member.type() for key, member in self.fields.items()}
            return None if any(member is None for member in members.values()) else pa.struct(members)
        return pa.string() if kinds == {"text"} else pa.bool_() if kinds == {"truth"} else None

    def changes_objects(self, *, in_object: bool = False, in_list: bool = False) -> bool:
        """Whether `type()` would add a key to an object, make one of a null, or make its integers floats.

        A list of numbers outside lists of objects becomes an array of one type. So it counts only if it is in
        an object, and holds only integers in one row but floats in another.
        """
        if self.item:
            in_list = in_list or bool(self.item.fields)
            if in_object and self.has_integer_list and "float" in self.item.kinds:
                return True
            is_array = not in_list and not self.item.item
            return not is_array and self.item.changes_objects(in_object=in_object, in_list=in_list)
        if self.fields:
            # A struct's null is kept only in a list. Elsewhere each of its members is a column.
            return (
                self.uneven
                or (self.has_null and not in_list)
                or any(one.changes_objects(in_object=True, in_list=in_list) for one in self.fields.values())
            )
        return in_object and "float" in self.kinds and len(self.kinds) > 1

    def may_hide_changes(self, array: pa.Array, *, in_object: bool = False, in_list: bool = False) -> bool:
        """Whether only the text of what Arrow parsed can tell if `changes_objects` has become true."""
        if self.item:
            in_list = in_list or bool(self.item.fields)
            if in_list or self.item.item:
                return self.item.may_hide_changes(array.flatten(), in_object=in_object, in_list=in_list)
            return in_object and "float" in self.item.kinds and _has_list_without_fractions(array)
        if self.fields:
            return any(
                values.null_count > array.null_count
                or member.may_hide_changes(values, in_object=True, in_list=in_list)
                for member, values in zip(self.fields.values(), array.flatten(), strict=True)
            )
        return in_object and "float" in self.kinds and bool(pc.any(pc.equal(array, pc.floor(array))).as_py())

    def places(self) -> int:
        return 1 + sum(member.places() for member in [*self.fields.values(), self.item] if member)

    def to_json(self) -> list[Any]:
        fields = {key: member.to_json() for key, member in self.fields.items()}
        flags = self.uneven, self.has_null, self.has_integer_list
        return [sorted(self.kinds), fields, self.item and self.item.to_json(), *flags]

    @staticmethod
    def from_json(stored: list[Any]) -> Shape:
        kinds, fields, item, *flags = stored
        members = {key: Shape.from_json(member) for key, member in fields.items()}
        return Shape(set(kinds), members, item and Shape.from_json(item), *flags)


def _has_list_without_fractions(lists: pa.Array) -> bool:
    items, owners = lists.flatten(), pc.list_parent_indices(lists)
    return len(owners.filter(pc.not_equal(items, pc.floor(items))).unique()) < len(owners.unique())
