"""`drop`, the opposite of `select`."""

from __future__ import annotations

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import KeyParts
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted, is_wanted
from stoker.table.columns import Columns, get_column, pruned, require_column, with_column
from stoker.transforms.names import Select


class Drop(Transform):
    def __init__(self, names: tuple[str, ...], before: Names) -> None:
        self.name, self.names, self._is_checked = f"drop({quoted(names, 4)})", names, before is not None
        for name in set(names) - set(before or ()):
            require_column(before, name, self.name)
        self._inside, self._rest = tuple(f"{name}." for name in names), before
        if before is not None:
            self._rest = tuple(filter(self.renamed, before))
            if not self._rest:
                raise ConfigError(f"{self.name} would leave no column.")

    def __call__(self, columns: Columns, context: Context) -> Columns:
        for name in () if self._is_checked else self.names:
            get_column(columns, name, self.name)
        for name in self.names:
            columns = with_column(columns, name, None)
        return pruned(columns)

    def names_after(self, before: Names) -> Names:
        return self._rest

    def needs(self, wanted: Wanted) -> Wanted:
        if self._rest is None:
            return wanted if wanted is None else wanted | set(self.names)
        return Select(self._rest).needs(wanted)

    def renamed(self, name: str) -> str | None:
        return None if name in self.names or name.startswith(self._inside) else name

    def types_after(self, before: Types) -> Types:
        return {name: kind for name, kind in before.items() if not is_wanted(name, self.names)}

    def key_parts(self) -> KeyParts:
        return "Drop", {"names": self.names}
