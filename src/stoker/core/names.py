"""Checks the arguments that name columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from stoker.core.errors import ConfigError, printable


def one_name(asker: str, given: object) -> str:
    """Returns `given`, or refuses it if it is not the name of a column."""
    if not isinstance(given, str):
        raise ConfigError(f"{asker} takes the name of one column, not {printable(repr(given))}.")
    return given


def several_names(asker: str, *given: Any) -> tuple[str, ...]:
    """Returns the names in some arguments, each of which is a name or a collection of names.

    A set is sorted, because its own order differs from one process to the next.
    """
    names: list[str] = []
    for argument in given:
        is_collection = isinstance(argument, Iterable) and not isinstance(argument, str | bytes)
        members = list(argument) if is_collection else [argument]
        # The lengths in pad({"a": 128}), or the new names in select({"a": "b"}), would be ignored.
        has_values = isinstance(argument, Mapping) and any(one is not None for one in argument.values())
        if has_values or not all(isinstance(member, str) for member in members):
            raise ConfigError(
                f"{asker} takes a column's name, or a list of names, not {printable(repr(argument))}."
            )
        names += map(str, sorted(members) if isinstance(argument, set | frozenset) else members)
    if not names:
        raise ConfigError(f"{asker} takes a column's name, or a list of names, but was given none.")
    return tuple(names)
