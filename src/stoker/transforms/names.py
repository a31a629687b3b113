"""Steps that only choose and name columns: `select` and `rename`."""

from __future__ import annotations

from collections.abc import Mapping

from stoker.core.errors import ConfigError, quoted
from stoker.core.keys import KeyParts
from stoker.protocols.transform import Context, Names, Transform, Types, Wanted, is_wanted
from stoker.table.columns import Columns, get_column, overlaps, pruned, require_column, selected, with_column


class Select(Transform):
    def __init__(self, names: tuple[str, ...]) -> None:
        self.name, self.names = f"select({quoted(names, 4)})", tuple(dict.fromkeys(names))

    def __call__(self, columns: Columns, context: Context) -> Columns:
        chosen: Columns = {}
        for name in self.names:
            get_column(columns, name, self.name)
            chosen = selected(columns, name, chosen)
        return chosen

    def names_after(self, before: Names) -> Names:
        known, after = set(before or ()), list[str]()
        for name in self.names:
            inside = [] if name in known else [k for k in before or () if k.startswith(f"{name}.")]
            require_column(None if name in known else before, name, self.name)
            after += inside or [name]
        return tuple(dict.fromkeys(after))

    def needs(self, wanted: Wanted) -> Wanted:
        # Of a struct, only some members may be wanted.
        pairs = ((name, other) for name in self.names for other in ([name] if wanted is None else wanted))
        return frozenset(max(pair, key=len) for pair in pairs if overlaps(*pair))

    def narrowed(self, wanted: Wanted) -> Transform:
        return Select(tuple(name for name in self.names if is_wanted(name, wanted)))

    def renamed(self, name: str) -> str | None:
        return name if is_wanted(name, self.names) else None

    def types_after(self, before: Types) -> Types:
        names = frozenset(self.names)
        return {name: kind for name, kind in before.items() if is_wanted(name, names)}

    def key_parts(self) -> KeyParts:
        return "Select", {"names": self.names}


class Rename(Transform):
    def __init__(self, names: Mapping[str, str]) -> None:
        given = [*names, *names.values()] if isinstance(names, Mapping) else [None]
        if not all(name and isinstance(name, str) for name in given):
            raise ConfigError('rename() needs a dict of old and new names, as in rename({"jpg": "image"}).')
        self.name, self.names = f"rename({quoted(names, 4)})", dict(names)
        self._optional: frozenset[str] = frozenset()
        self._narrowed = False

    def __call__(self, columns: Columns, context: Context) -> Columns:
        moved = {old: get_column(columns, old, self.name) for old in self.names if old not in self._optional}
        inner = [old for old in moved if old not in columns]
        for old in inner:
            columns = with_column(columns, old, None)
        if self._narrowed:
            # A step that was left out as unused, such as `stack`, may have been the one to free a new name.
            new = set(self.names.values()) - self.names.keys()
            columns = {n: c for n, c in columns.items() if n not in new or isinstance(c, dict)}
        # A struct that gives up its last member may leave its name to it.
        taken = {self.names[old] for old in inner}
        columns = {n: c for n, c in columns.items() if n not in taken or not isinstance(c, dict) or pruned(c)}
        self._refuse_clash([self.names.get(name, name) for name in (*columns, *inner)])
        columns = {self.names.get(name, name): column for name, column in columns.items()}
        for old in inner:
            columns = with_column(columns, self.names[old], moved[old])
        return pruned(columns) if inner else columns

    def _refuse_clash(self, names: list[str]) -> None:
        if len(set(names)) < len(names):
            twice = quoted({name for name in names if names.count(name) > 1})
            raise ConfigError(f"{self.name}: two columns would be called {twice}. Rename or drop the other.")

    def renamed(self, name: str) -> str:
        return _renamed(name, self.names)

    def names_after(self, before: Names) -> Names:
        for old in self.names:
            require_column(before, old, self.name)
        if before is None:
            return None
        members = (new for old, new in self.names.items() if any(old.startswith(f"{k}.") for k in before))
        self._refuse_clash(after := [*map(self.renamed, before), *members])
        return tuple(after)

    def needs(self, wanted: Wanted) -> Wanted:
        if wanted is None:
            return None
        back = {new: old for old, new in self.names.items()}
        kept = (_renamed(name, back) for name in wanted if name not in self.names or name in back)
        return frozenset([*kept, *(old for new, old in back.items() if is_wanted(new, wanted))])

    def narrowed(self, wanted: Wanted) -> Transform:
        # An unused column that keeps its old name could collide with a new one, so it is still renamed.
        step = Rename(self.names)
        step._optional = frozenset(old for old, new in self.names.items() if not is_wanted(new, wanted))
        step._narrowed = wanted is not None
        return step

    def types_after(self, before: Types) -> Types:
        return {self.renamed(name): kind for name, kind in before.items()}

    def key_parts(self) -> KeyParts:
        return "Rename", {"names": self.names, "_optional": frozenset(), "_narrowed": False}


def _renamed(name: str, names: Mapping[str, str]) -> str:
    if name in names:
        return names[name]
    return next((new + name[len(old) :] for old, new in names.items() if name.startswith(f"{old}.")), name)
