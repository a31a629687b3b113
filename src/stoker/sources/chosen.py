"""What a reader's `columns=` stands for."""

from __future__ import annotations

from collections.abc import Iterable

from stoker.core.errors import ConfigError, missing_column, quoted


def chosen_columns(columns: Iterable[str] | None, present: Iterable[str], asker: str) -> list[str]:
    known = dict.fromkeys(present)
    if not isinstance(columns, Iterable | None):
        raise ConfigError(f"{asker}: columns= takes a list of names, not {type(columns).__name__}.")
    asked = known if columns is None else [columns] if isinstance(columns, str) else columns
    chosen = list(dict.fromkeys(asked))
    if not chosen:
        cause = f"columns= is empty. The columns are {quoted(known)}" if known else "at least one is needed"
        raise ConfigError(f"{asker}: there are no columns to read: {cause}.")
    for name in chosen:
        if name not in known:
            raise missing_column(name, known, asker)
    return chosen
