"""Finds the names that a dataset's own code uses while it fetches a row, without running it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

#: Code that is known not to reseed a generator or to look inside a dataset.
_KNOWN = frozenset({*sys.stdlib_module_names, "PIL", "numpy", "stoker", "timm", "torch", "torchvision"})
_ENTRIES = frozenset({"__getitem__", "__getitems__", "__call__", "forward"})
#: A dataset that calls into a large library is followed only this far.
_MOST_FUNCTIONS = 300


def is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _KNOWN


def names_used_by(owner: object) -> set[str]:
    """Returns the attributes, globals and strings in the code that indexing or calling `owner` may reach.

    It follows the methods, functions and callable attributes that this code names, but for those of torch
    and the other libraries that it knows.
    """
    names: set[str] = set(_ENTRIES)
    owners, functions = {id(owner): owner}, dict[int, FunctionType]()
    found = -1
    while found < (found := len(owners) + len(functions)) < _MOST_FUNCTIONS:
        reached = [value for each in owners.values() for value in _members(each, names)]
        reached += [value for function in functions.values() for value in _referred_to(function)]
        for value in (part for each in reached for part in _unwrapped(each)):
            if isinstance(value, FunctionType):
                if not is_known(value.__globals__.get("__name__")):
                    functions[id(value)] = value
                    names.update(_names_in(value.__code__))
            elif isinstance(value, ModuleType):
                if not is_known(value.__name__):
                    owners[id(value)] = value
            elif callable(value) and not is_known(
                getattr(value, "__module__", None) or type(value).__module__
            ):
                owners[id(value)] = value
    return names


def _members(owner: object, names: set[str]) -> Iterator[Any]:
    for holder in (owner, *(owner if isinstance(owner, type) else type(owner)).__mro__):
        members = getattr(holder, "__dict__", {})
        yield from (members[name] for name in names if name in members)


def _referred_to(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
    yield from (function.__globals__.get(name) for name in _names_in(function.__code__))


def _unwrapped(value: Any) -> Iterator[Any]:
    yield value
    if type(value) in (MethodType, staticmethod, classmethod):
        yield from _unwrapped(value.__func__)
    elif type(value) is functools.partial:
        yield from _unwrapped(value.func)
    elif type(value) is property:
        yield value.fget
    elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        yield wrapped


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
