"""What a reader's `columns=` stands for."""

from __future__ import annotations

from collections.abc import Iterable

from stoker.core.errors import ConfigError, missing_column, quoted


def named_columns(columns: Iterable[str], asker: str) -> list[str]:
    try:
        return list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
    except TypeError:
        raise ConfigError(f"{asker}: columns= takes a list of names, not {quoted([columns])}.") from None


def chosen_columns(columns: Iterable[str] | None, present: Iterable[str], asker: str) -> list[str]:
    known = dict.fromkeys(present)
    chosen = list(known) if columns is None else named_columns(columns, asker)
    if not chosen:
        cause = f"columns= is empty. The columns are {quoted(known)}" if known else "at least one is needed"
        raise ConfigError(f"{asker}: there are no columns to read: {cause}.")
    for name in chosen:
        if name not in known:
            raise missing_column(name, known, asker)
    return chosen
