"""Tells when forked workers may serve another loop, because a new fork could not compute anything else.

That is certain only for functions that keep to plain Python values. A library may hold settings where they
cannot be seen, so a pipeline that reaches one has no snapshot.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import dis
import operator
import sys
from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

from stoker.core.installed import is_installed
from stoker.executors.module_state import LIBRARY_SETTINGS
from stoker.executors.reach import SCALARS, names_in

_MOST_VALUES = 20_000
#: The built-in functions through which code can reach more than it names.
_FAR_REACHING = {"__import__", "breakpoint", "eval", "exec", "globals", "input", "open", "print"}
_UNCHANGING = {*SCALARS, range, CodeType, GetSetDescriptorType, MemberDescriptorType}
_END = object()


class _OpaqueError(Exception):
    pass


class Snapshot:
    """Every value that a program can reach, or none if some cannot be looked into."""

    def __init__(self, program: Any) -> None:
        self._values: list[Any] = []
        # Another thread may change a dict while it is being read.
        with contextlib.suppress(_OpaqueError, RuntimeError):
            self._values = _walk(program) + _settings()

    def matches(self, other: Snapshot) -> bool:
        return 0 < len(self._values) == len(other._values) and all(
            map(operator.is_, self._values, other._values)
        )


def are_independent(functions: Iterable[Any]) -> bool:
    """Whether it is certain that these functions draw no random numbers and cannot influence each other."""
    seen: set[int] = set()
    for function in functions:
        try:
            values = _walk(function)
        except (_OpaqueError, RuntimeError):
            return False
        changeable = {id(value) for value in values if _can_change(value)}
        codes = (value for value in values if type(value) is CodeType)
        if changeable & seen or any(_uses(code, "STORE_GLOBAL", "STORE_DEREF") for code in codes):
            return False
        seen |= changeable
    return True


def _can_change(value: Any) -> bool:
    """An object or a function changes through its `vars`, which a walk meets as a dict."""
    is_own_class = issubclass(type(value), type) and not is_installed(value.__module__)
    return is_own_class or type(value) in (list, set, dict)


def _settings() -> list[Any]:
    """What the methods of a row's own values, such as arrays, tensors and images, may depend on."""
    settings = [getattr(sys.modules.get(module), name, None) for module, name in LIBRARY_SETTINGS.items()]
    default_dtype = getattr(sys.modules.get("torch"), "get_default_dtype", lambda: None)
    return [*settings, default_dtype(), *contextvars.copy_context().values()]


def _walk(root: Any) -> list[Any]:
    values, seen = [root], {id(_END)}
    for value in values:
        if type(value) not in _UNCHANGING and id(value) not in seen:
            seen.add(id(value))
            values += [*islice(_parts(value), _MOST_VALUES), _END]
            if len(values) > _MOST_VALUES:
                raise _OpaqueError
    return values


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return value
    if kind is dict:
        return chain.from_iterable(value.items())
    if kind is FunctionType:
        return () if _is_trusted(value.__globals__.get("__name__")) else _captured(value)
    if kind is BuiltinFunctionType and value.__self__ is builtins and value.__name__ not in _FAR_REACHING:
        return ()
    if kind in (MethodType, staticmethod, classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if kind is partial:
        return value.func, value.args, value.keywords
    if issubclass(kind, type):
        return () if _is_trusted(value.__module__) else (*_parts(dict(vars(value))), *value.__bases__)
    if all(base is object or _keeps_state_in_dict(base) for base in kind.__mro__):
        return kind, vars(value)
    raise _OpaqueError


def _keeps_state_in_dict(kind: type) -> bool:
    if kind.__module__ in ("abc", "typing"):
        return kind.__name__ in ("ABC", "Generic", "Protocol")
    own = kind.__module__.startswith("stoker.") or not is_installed(kind.__module__)
    return own and "__slots__" not in vars(kind)


def _is_trusted(module: Any) -> bool:
    """True for Python's built-in types and for Stoker, and False for the user's code. Libraries raise."""
    if not is_installed(module):
        return False
    if module == "builtins" or module.startswith("stoker."):
        return True
    raise _OpaqueError


def _captured(function: FunctionType) -> list[Any]:
    if _uses(code := function.__code__, "IMPORT_NAME"):
        raise _OpaqueError
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise _OpaqueError from None
    named = [function.__globals__.get(name, vars(builtins).get(name, _END)) for name in names_in(code)]
    return [code, function.__defaults__, function.__kwdefaults__, vars(function), *cells, *named]


def _uses(code: CodeType, *operations: str) -> bool:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    own = code.co_code[::2]
    return any(dis.opmap[name] in own for name in operations) or any(_uses(c, *operations) for c in nested)
