"""Walks from a pipeline's steps to the values that the user's code can reach."""

from __future__ import annotations

import contextlib
import csv
import gc
import io
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from stoker.core.installed import is_installed

#: A dataset's list of a million paths is not worth walking, and touching it would copy its pages in a fork.
_MOST_ITEMS, _MOST_VALUES = 100, 5000
SCALARS = {type(None), bool, int, float, complex, str, bytes}
_CSV_WRITER = type(csv.writer(io.StringIO()))


def names_in(code: CodeType) -> Iterator[str]:
    """Yields the globals, attributes and modules that `code` and the code nested in it name."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def reachable(root: Any) -> Iterator[Any]:
    """Yields each value once, the nearest first, in an order that is the same in every process.

    It looks into objects and short containers, but not into libraries' modules, classes and functions.
    """
    queue, seen = deque([root]), {id(root): root}
    while queue:
        yield (value := queue.popleft())
        if len(seen) < _MOST_VALUES:
            # A proxy or a lazy module may raise anything when it is looked at.
            with contextlib.suppress(Exception):
                for part in _parts(value):
                    if type(part) not in SCALARS and id(part) not in seen:
                        seen[id(part)] = part
                        queue.append(part)


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return ()
    if kind is FunctionType:
        return _captured(value)
    if issubclass(kind, type):
        return () if is_installed(value.__module__) else (*vars(value).values(), *value.__bases__)
    if kind in (MethodType, staticmethod, classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if issubclass(kind, BuiltinMethodType):
        return (value.__self__,)
    if kind is _CSV_WRITER:
        # It has no attribute that leads to its file.
        return gc.get_referents(value)
    if kind is property:
        return (value.fget,)
    if kind is partial:
        return value.func, value.args, value.keywords
    items = value.values() if issubclass(kind, dict) else value if issubclass(kind, list | tuple) else ()
    return [*islice(items, _MOST_ITEMS), kind, *getattr(value, "__dict__", {}).values(), *_in_slots(value)]


def _in_slots(value: Any) -> Iterator[Any]:
    for base in type(value).__mro__:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield member.__get__(value)


def _captured(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__, *vars(function).values())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    if not is_installed(function.__globals__.get("__name__")):
        names = dict.fromkeys(names_in(function.__code__))
        # The user's modules are followed by the same names, as in `settings.augment`.
        spaces = [function.__globals__]
        for space in spaces:
            for name in names:
                value = space.get(name, sys.modules.get(name))
                if type(value) is ModuleType and not is_installed(value.__name__):
                    spaces += [] if any(vars(value) is other for other in spaces) else [vars(value)]
                yield value
