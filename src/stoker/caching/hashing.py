"""Names a step by all that decides its result, in the same way in every process.

The hash covers a function's code, constants, defaults and closures and the globals that it reads, likewise
for the user's own helpers, classes and modules that it reaches, and the version of each library that it
names. Comments and moved lines do not change it, but another version of Python does. A variable that the code
also assigns counts with its present value, unless that is None, a mere counter or cannot be hashed, so a
model may load on first use. Captured containers and objects are hashed when the dataset is first used: after
changing one in place, call `cache()` again.
"""

from __future__ import annotations

import ast
import contextlib
import copyreg
import enum
import importlib.util
import io
import os
import random
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from importlib.machinery import PathFinder
from itertools import chain
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from stoker.caching import bytecode
from stoker.core.errors import ConfigError, describe, printable
from stoker.core.installed import is_installed, is_installed_file
from stoker.core.keys import digest
from stoker.protocols.transform import Transform
from stoker.storage import StorageOptions
from stoker.storage.local import Inode
from stoker.table.finish import Ragged
from stoker.table.values import as_array

_SCALARS = {type(None), bool, int, float, complex, str, bytes, range, type(...)}
#: These hold nothing that decides a row, and credentials must not even be hashed.
_INERT = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.local,
    weakref.WeakSet,
    StorageOptions,
    Inode,
)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)
#: The attributes in which Stoker's steps hold something of the user's.
_USERS = ("function", "dataset")
#: From Python 3.14, these functions compute a class's annotations, which decide no row.
_ANNOTATIONS = ("__annotate_func__", "__annotate__")
#: A user's function may refer to a public class, which is hashed under the module that first held it.
_FIRST_MODULES: dict[type, str] = {Ragged: "stoker.core.batch"}


class _UnstableError(Exception):
    pass


class Hasher:
    """Unless it is `deep`, it passes over the containers and objects that the user's code has captured."""

    def __init__(self, deep: bool) -> None:
        self._deep = deep
        #: Each value is held, so that its id stays its own.
        self._seen: dict[tuple[int, object], tuple[object, str]] = {}
        self._trail: list[str] = []

    def step(self, step: Transform) -> str:
        try:
            name, settings = step.key_parts()
            return digest(name, self._own_state(settings))
        except Exception as error:
            subject = printable(".".join(self._trail[:4])) or "a value"
            cause = str(error) if isinstance(error, _UnstableError) else f"gives {describe(error)}"
            raise ConfigError(
                f"cache() cannot tell when {step.name} changes: it uses {subject}, which {cause}. Pass "
                'cache(key="v1"), and change the key whenever that does. Or create it inside the function.'
            ) from None

    def _own_state(self, state: Mapping[str, Any]) -> str:
        return digest(
            [(name, self._users(v) if name in _USERS else self._of(v)) for name, v in state.items()]
        )

    def _users(self, value: Any) -> str:
        plain = self._deep or _is_code(value) or not hasattr(value, "__dict__")
        return self._captured(value) if plain else self._outline(value)

    def _named(self, values: Iterable[tuple[str, Any]]) -> str:
        digests = []
        for name, value in values:
            self._trail.append(str(name))
            digests.append((name, self._captured(value)))
            self._trail.pop()
        return digest(digests)

    def _captured(self, value: Any) -> str:
        if self._deep or _is_plain(value) or _is_code(value):
            return self._of(value)
        if isinstance(value, tuple):
            return digest([self._captured(item) for item in value])
        return self._of(type(value)) if is_installed(type(value).__module__) else self._outline(value)

    def _settings(self, state: Mapping[str, Any], assigned: bytecode.Assigned) -> list[tuple[str, Any]]:
        """Returns `state` without what is only the code's own record of its work.

        The script may have set any name that the code also assigns, so its value counts wherever it can.
        """
        return [
            (name, value)
            for name, value in state.items()
            if name not in assigned.names
            or (name not in assigned.counters and value is not None and self._can_count(value))
        ]

    def _can_count(self, value: Any) -> bool:
        if not self._deep:
            # A model that has loaded since the previous loader must not start a new cache.
            if isinstance(value, tuple):
                return all(map(self._can_count, value))
            return _is_plain(value) or isinstance(value, FunctionType | type)
        seen, trail = self._seen.copy(), self._trail.copy()
        try:
            self._of(value)
        except Exception:
            self._seen, self._trail = seen, trail
            return False
        return True

    def _attributes(
        self, state: Mapping[str, Any], kind: type, entry: str | None = None
    ) -> list[tuple[str, Any]]:
        return self._settings(dict(sorted(state.items())), bytecode.assigned_attributes(kind, entry))

    def _outline(self, value: Any, entry: str | None = None) -> str:
        """An object's class and its plain attributes."""
        with self._once(value, "outline") as result:
            if not result:
                state = self._attributes(getattr(value, "__dict__", {}), type(value), entry)
                result.append(digest(self._of(type(value)), self._named(state)))
        return result[0]

    @contextlib.contextmanager
    def _once(self, value: Any, view: object) -> Iterator[list[str]]:
        """Holds the digest if there is one already, or if the value contains itself. Else takes it."""
        key = (id(value), view)
        result = [self._seen[key][1]] if key in self._seen else []
        self._seen.setdefault(key, (value, "a cycle"))
        yield result
        self._seen[key] = (value, result[0])

    def _of(self, value: Any, entry: str | None = None) -> str:
        if type(value) in _SCALARS:
            return digest(type(value).__name__, hex(value) if type(value) is int else value)
        with self._once(value, None) as result:
            if not result:
                result.append(digest(*self._parts(value, entry)))
        return result[0]

    def _parts(self, value: Any, entry: str | None) -> Iterable[object]:
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, self._items(value)
        if kind in (dict, MappingProxyType):
            return "dict", self._items(list(value)), self._items(list(value.values()))
        if isinstance(value, set | frozenset):
            return "set", sorted(map(self._of, value))
        if kind in (bytearray, memoryview):
            return "bytes", bytes(value)
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return _library(value.__name__) if is_installed(value.__name__) else ("module",)
        if isinstance(value, partial):
            arguments = [*((f"argument_{at}", v) for at, v in enumerate(value.args)), *value.keywords.items()]
            return self._users(value.func), self._named(arguments)
        if isinstance(value, MethodType):
            owner, name = value.__self__, getattr(value.__func__, "__name__", None)
            whole = self._deep or isinstance(owner, type)
            return self._of(value.__func__), self._of(owner, name) if whole else self._outline(owner, name)
        if isinstance(value, BuiltinFunctionType):
            # Boost.Python's functions, such as RDKit's, pass for built-in ones but lack some attributes.
            owner = getattr(value, "__self__", None)
            owner = None if isinstance(owner, ModuleType) else owner
            name = getattr(value, "__qualname__", value.__name__)
            return *_library(value.__module__), name, self._captured(owner)
        if _is_wrapper(value):
            return self._of(kind), self._captured(value.__wrapped__)
        return self._object(value, entry)

    def _items(self, items: list[Any] | tuple[Any, ...]) -> str:
        """A list of a million paths and labels is hashed without a call for each."""
        kinds = set(map(type, items))
        if kinds <= _SCALARS or (
            kinds <= {tuple, list} and set(map(type, chain.from_iterable(items))) <= _SCALARS
        ):
            return digest(items)
        return digest([self._of(item) for item in items])

    def _code(self, body: CodeType) -> Iterable[object]:
        arguments = (body.co_argcount, body.co_posonlyargcount, body.co_kwonlyargcount, body.co_flags)
        names = (body.co_names, body.co_varnames, body.co_freevars, body.co_cellvars)
        return (
            body.co_code,
            getattr(body, "co_exceptiontable", b""),
            arguments,
            names,
            self._items(body.co_consts),
        )

    def _function(self, function: FunctionType) -> Iterable[object]:
        space, body = function.__globals__, function.__code__
        last_first = body.co_varnames[: body.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        defaults = [*zip(*last_first, strict=False), *(function.__kwdefaults__ or {}).items()]
        if is_installed(module := space.get("__name__")):
            known = (*_library(module), function.__qualname__, self._of(body))
            if (inner := vars(function).get("__wrapped__")) is not None:
                # A library's decorator, whose arguments are in its closure beside its machinery.
                settings = [
                    value for value in bytecode.closure_of(function).values() if type(value) in _SCALARS
                ]
                return *known, self._captured(inner), self._items(settings)
            if "<locals>" not in function.__qualname__:
                return known
            return *known, self._named([*bytecode.closure_of(function).items(), *defaults])
        usage = bytecode.usage_of(body)
        captured = self._settings(bytecode.captured_by(function), bytecode.assigned_variables(function))
        members = [
            member for name, v in captured for member in _module_members(name, v, usage.attributes_read, ())
        ]
        members += self._settings(
            {name: value for name, value in vars(function).items() if name[:2] != "__"},
            bytecode.Assigned(usage.attributes_set, usage.attributes_counted),
        )
        imports = [_imported(name, space.get("__package__")) for name in usage.imports]
        return self._of(body), self._named([*captured, *members, *defaults]), imports

    def _class(self, kind: type) -> Iterable[object]:
        if is_installed(kind.__module__):
            return *_library(_FIRST_MODULES.get(kind, kind.__module__)), kind.__qualname__
        members = []
        settings = dict(self._attributes(vars(kind), kind))
        for name, member in sorted(vars(kind).items()):
            if name in _ANNOTATIONS or not (name in settings or hasattr(type(member), "__get__")):
                continue
            functions = bytecode.functions_in(member)
            machinery = name[0] == name[-1] == "_" or name == "_abc_impl"
            if any(map(_is_code, functions)) or not (machinery or hasattr(type(member), "__get__")):
                members += [(name, function) for function in functions]
        return kind.__name__, [self._of(base) for base in kind.__bases__], self._named(members)

    def _object(self, value: Any, entry: str | None) -> Iterable[object]:
        kind = type(value)
        if isinstance(value, _INERT) or value is sys.stdout or value is sys.stderr:
            return ("inert",)
        if value is os.environ:
            raise _UnstableError("is the environment")
        if isinstance(value, _RANDOM):
            raise _UnstableError("is a random generator")
        if isinstance(value, enum.Enum):
            return kind.__name__, value.name, self._captured(value.value)
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise _UnstableError("is an open file")
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            value = as_array(value)
        if isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value):
            if value.dtype.hasobject:
                return value.shape, self._of(value.tolist())
            return value.dtype.descr, value.shape, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        if kind.__module__.startswith("stoker.") and hasattr(value, "__dict__"):
            name, state = (
                value.key_parts() if hasattr(kind, "key_parts") else (kind.__qualname__, vars(value))
            )
            return name, self._own_state(state)
        return self._reduced(value, entry)

    def _reduced(self, value: Any, entry: str | None) -> Iterable[object]:
        """What pickle would write, but with sets in order, and without regard to which values are shared."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
                owner = getattr(value, "__self__", None)
                if is_installed(getattr(value, "__module__", None)) and owner is None:
                    return *_library(value.__module__), name
            raise _UnstableError(f"is or holds a {printable(kind.__qualname__)}") from None
        if isinstance(reduced, str):
            return self._of(kind), reduced
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        states = state if type(state) is tuple and len(state) == 2 else (state,)
        parts = []
        for part in states:
            if part is None or (type(part) is dict and set(map(type, part)) <= {str}):
                parts.append(self._named(self._attributes(part or {}, kind, entry)))
            else:
                parts.append(self._of(part))
        return (
            self._of(kind),
            self._of(make),
            self._of(arguments),
            parts,
            self._of([*(items or ()), *(pairs or ())]),
        )


def _is_wrapper(value: Any) -> bool:
    """Such as what `functools.cache` returns."""
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def _is_code(value: Any) -> bool:
    kinds = (FunctionType, BuiltinFunctionType, MethodType, ModuleType, type, partial)
    return isinstance(value, kinds) or _is_wrapper(value)


def _is_plain(value: Any) -> bool:
    return type(value) in _SCALARS or isinstance(value, np.generic | PurePath | enum.Enum)


def _library(module: Any) -> tuple[object, object]:
    version = getattr(sys.modules.get(str(module).partition(".")[0]), "__dict__", {}).get("__version__")
    return module, str(version)


def _module_members(
    name: str, value: Any, used: tuple[str, ...], outer: tuple[ModuleType, ...]
) -> Iterator[tuple[str, Any]]:
    """What a function may reach through one of the user's modules, as in `features.morgan(row)`."""
    if isinstance(value, ModuleType) and not is_installed(value.__name__) and value not in outer:
        for member in used:
            if member in vars(value):
                yield f"{name}_{member}", vars(value)[member]
                yield from _module_members(member, vars(value)[member], used, (*outer, value))


def _imported(name: str, package: str | None) -> str | None:
    """The text of a user's module that a function imports when it runs. Nothing is imported to find it."""
    try:
        top, *rest = importlib.util.resolve_name(name, package).split(".")
        spec = importlib.util.find_spec(top)
        for part in rest:
            folders = spec and spec.submodule_search_locations
            spec = PathFinder.find_spec(part, list(folders)) if folders else None
        if spec is None or not (spec.origin or "").endswith(".py") or is_installed_file(spec.origin):
            return None
        return digest(ast.dump(ast.parse(Path(str(spec.origin)).read_bytes())))
    except (ImportError, ValueError, OSError, SyntaxError):
        return None
