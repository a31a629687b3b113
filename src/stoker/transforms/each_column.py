"""Steps that change some columns, each by itself."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from stoker.core.errors import quoted
from stoker.core.keys import KeyParts
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted, is_wanted
from stoker.table.columns import Column, Columns, get_column, require_column, with_column
from stoker.table.values import as_arrow


class EachColumn(Transform):
    """Changes some columns, each by its own argument."""

    def __init__(self, method: str, arguments: Mapping[str, Any]) -> None:
        self.name, self.arguments = f"{method}({quoted(arguments, 4)})", dict(arguments)
        self.writes = tuple(arguments)

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        raise NotImplementedError

    def __call__(self, columns: Columns, context: Context) -> Columns:
        for name, argument in self.arguments.items():
            column = self.change(name, get_column(columns, name, self.name), argument, context)
            columns = with_column(columns, name, column)
        return context.survivors(columns)

    def names_after(self, before: Names) -> Names:
        for name in self.arguments.keys() - set(before or ()):
            require_column(before, name, self.name)
        return before

    def needs(self, wanted: Wanted) -> Wanted:
        return wanted

    def narrowed(self, wanted: Wanted) -> Transform:
        step = copy.copy(self)
        step.arguments = {name: given for name, given in self.arguments.items() if is_wanted(name, wanted)}
        return step


class Cast(EachColumn):
    """Widens the columns of one part of a concat or a mix to the types of the whole."""

    def __init__(self, types: Types) -> None:
        super().__init__("cast", types)

    def change(self, name: str, column: Column, argument: Any, context: Context) -> Column:
        return as_arrow(column).cast(argument)

    def types_after(self, before: Types) -> Types:
        return {**before, **self.arguments}

    def key_parts(self) -> KeyParts:
        return "Cast", {"arguments": self.arguments, "writes": self.writes}
