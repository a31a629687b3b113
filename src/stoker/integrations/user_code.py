"""Finds the names that a dataset's own code uses while it fetches a row, without running it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

#: Code that is known not to reseed a generator or to look inside a dataset.
_KNOWN = frozenset({*sys.stdlib_module_names, "PIL", "numpy", "stoker", "timm", "torch", "torchvision"})
#: The attributes that code reaches without naming them. A torch module keeps its parts in `_modules`.
_IMPLICIT = frozenset(
    {"__getitem__", "__getitems__", "__call__", "forward", "_modules", "__enter__", "__exit__"}
    | {"__iter__", "__next__", "__get__", "__set__", "__getattr__"}
)
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_PLAIN = (str, bytes, int, float, bool, type(None))
#: A dataset that calls into a large installed library is followed only this far into it.
_MOST_INSTALLED = 300
#: Containers may hold a dataset's rows, so only their first items are followed, and only this deep.
_MOST_ITEMS, _DEEPEST_ITEM = 64, 3
#: For the same reason, only this many objects of one class are followed.
_MOST_ALIKE = 256


def is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _KNOWN


def names_used_by(owner: object) -> set[str]:
    """Returns the attributes, globals and strings in the code that indexing or calling `owner` may reach.

    It follows the functions, classes, modules and objects that this code names, and what they hold. Of a
    function of torch or another library that it knows, it takes only the name.
    """
    reach = _Reach(owner)
    found = -1
    while found < (found := len(reach.seen) + len(reach.names)):
        for value in [value for each in reach.owners for value in _members(each, reach.names)]:
            reach.follow(value)
        functions, reach.functions = reach.functions, []
        for function in functions:
            reach.names.update(_names_in(function.__code__))
            for value in _referred_to(function):
                reach.follow(value)
    return reach.names


class _Reach:
    """What has been reached so far."""

    def __init__(self, owner: object) -> None:
        self.names = set(_IMPLICIT)
        #: The objects in which `names` are looked up, and the functions whose code is yet to be read.
        self.owners, self.functions = [owner], list[FunctionType]()
        self.seen = {id(owner): owner}
        self._installed = 0
        self._alike: dict[type, int] = {}

    def follow(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in _PLAIN or id(value) in self.seen:
            return
        if issubclass(kind, _CONTAINERS) and depth < _DEEPEST_ITEM:
            self.seen[id(value)] = value
            for item in _first_items(value):
                self.follow(item, depth + 1)
        if kind in (dict, list, tuple):
            return
        if not issubclass(kind, type | FunctionType | MethodType | ModuleType):
            self._alike[kind] = self._alike.get(kind, 0) + 1
            if self._alike[kind] > _MOST_ALIKE and not inspect.isroutine(value):
                return
        self.seen[id(value)] = value
        if is_known(module := _module_of(value)):
            self._note_known(value)
        elif not _is_installed(module) or self._has_room_for(value):
            (self.functions if kind is FunctionType else self.owners).append(value)
        for part in _wrapped_by(value):
            self.follow(part, depth)

    def _note_known(self, value: Any) -> None:
        if inspect.isroutine(value):
            # The code may have it under another name, as after `from torch import set_rng_state as restore`.
            self.names.add(getattr(value, "__name__", ""))
        elif not isinstance(value, type | ModuleType):
            self.owners.append(value)
            if callable(value):  # such as a `Compose`, or a context manager that decorates a function
                self.follow(getattr(value, "__dict__", None))

    def _has_room_for(self, value: Any) -> bool:
        """Whether to follow something of an installed library. A table such as a `DataFrame` is only data."""
        if not callable(value) and hasattr(type(value), "__getitem__"):
            return False
        self._installed += 1
        return self._installed <= _MOST_INSTALLED


def _module_of(value: Any) -> str:
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__") or ""
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type) else type(value)).__module__)


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file


def _first_items(container: Any) -> list[Any]:
    """Goes by the built-in class, so that no code of a subclass runs."""
    base: Any = next(kind for kind in _CONTAINERS if isinstance(container, kind))
    items = dict.values(container) if isinstance(container, dict) else base.__iter__(container)
    return list(islice(items, _MOST_ITEMS))


def _members(owner: Any, names: set[str]) -> Iterator[Any]:
    # Code that names a class may make an instance, but a dataset's class is named for `super` and the like.
    is_made = isinstance(owner, type) and not hasattr(owner, "__getitem__")
    wanted = names | _CONSTRUCTORS if is_made else names - _CONSTRUCTORS
    for holder in (owner, *(owner if isinstance(owner, type) else type(owner)).__mro__):
        if isinstance(holder, type) and is_known(holder.__module__):
            continue
        members = getattr(holder, "__dict__", {})
        for member in [members[name] for name in members.keys() & wanted]:
            if type(member) is MemberDescriptorType and not isinstance(owner, type):
                with contextlib.suppress(AttributeError):  # the slot has no value yet
                    yield member.__get__(owner)
            else:
                yield member


def _referred_to(function: FunctionType) -> Iterator[Any]:
    yield from _enclosed_by(function)
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    package = function.__globals__.get("__package__")
    for name in _names_in(function.__code__):
        # The function may import a module itself.
        imported = sys.modules.get(f"{package}.{name}") or sys.modules.get(name)
        yield function.__globals__.get(name, imported)


def _enclosed_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _wrapped_by(value: Any) -> Iterator[Any]:
    if type(value) in (MethodType, staticmethod, classmethod):
        yield from (value.__func__, getattr(value, "__self__", None))
    elif type(value) in (functools.partial, functools.partialmethod):
        yield from (value.func, *value.args, *value.keywords.values())
    elif type(value) is functools.cached_property:
        yield value.func
    elif type(value) is property:
        yield from (value.fget, value.fset)
    elif callable(value) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        yield wrapped
        if type(value) is FunctionType:
            yield from _enclosed_by(value)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
