"""Carries the variables of the user's own modules to fresh interpreters, which import those modules anew."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

from stoker.core.installed import is_installed
from stoker.executors.reach import names_in

#: The libraries' settings that scripts most often change for their datasets.
LIBRARY_SETTINGS = {"PIL.Image": "MAX_IMAGE_PIXELS", "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES"}

#: A variable's module, the class in that module that holds it, if any, and its name.
Place = tuple[str, tuple[str, ...], str]
State = dict[Place, bytes]
#: What this interpreter was last told. A variable that a function has since filled in is left as it is.
_applied: State = {}
#: This is no variable, and is set by a call.
_DEFAULT_DTYPE: Place = ("torch", (), "default dtype")


def _modules_named_by(value: Any) -> Iterator[Any]:
    """Yields the module that defines `value`, and those that it may import when it runs."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        yield vars(value).get("__name__")
    elif kind is FunctionType:
        yield value.__module__
        names = set(names_in(value.__code__))
        packages = names | {str(value.__globals__.get("__package__"))}
        yield from sorted(names | {f"{a}.{b}" for a in packages & sys.modules.keys() for b in names})
    else:
        yield (value if issubclass(kind, type) else kind).__module__


def collect(values: Iterable[Any], dumps: Callable[[Any], bytes]) -> State:
    """Pickles each variable of the user's modules that `values` lead to, directly or through one another."""
    state: State = {}
    queue, seen = [module for value in values for module in _modules_named_by(value)], {"__main__"}
    for module in queue:
        if not isinstance(module, str) or module in seen or module not in sys.modules:
            continue
        seen.add(module)
        if is_installed(module):
            continue
        for place, value in _variables(module, (), sys.modules[module]):
            queue += _modules_named_by(value)
            defined_here = isinstance(value, FunctionType | type) and value.__name__ == place[2]
            if not (isinstance(value, ModuleType) or (defined_here and value.__module__ == module)):
                with contextlib.suppress(Exception):
                    state[place] = dumps(value)
    for module, name in LIBRARY_SETTINGS.items():
        if hasattr(sys.modules.get(module), name):
            state[module, (), name] = dumps(getattr(sys.modules[module], name))
    if default_dtype := getattr(sys.modules.get("torch"), "get_default_dtype", None):
        state[_DEFAULT_DTYPE] = str(default_dtype()).removeprefix("torch.").encode()
    return state


def _variables(module: str, path: tuple[str, ...], holder: Any) -> Iterator[tuple[Place, Any]]:
    for name, value in list(getattr(holder, "__dict__", {}).items()):
        if isinstance(value, FunctionType) or not (path and hasattr(type(value), "__get__")):
            if isinstance(value, FunctionType) or not name.startswith("__"):
                yield (module, path, name), value
            if isinstance(value, type) and (value.__module__, value.__qualname__) == (
                module,
                ".".join((*path, name)),
            ):
                yield from _variables(module, (*path, name), value)


def apply(state: State, dumps: Callable[[Any], bytes]) -> None:
    """Sets the variables that differ. Equal ones keep their identity, on which a sentinel relies."""
    for place, data in state.items():
        if _applied.get(place) == data:
            continue
        if place == _DEFAULT_DTYPE:
            _set_default_dtype(data.decode())
            _applied[place] = data
            continue
        module, path, name = place
        # A module that cannot be imported here is sent whole if the program needs it.
        with contextlib.suppress(Exception):
            holder = reduce(getattr, path, importlib.import_module(module))
            if not _holds(holder, name, data, dumps):
                setattr(holder, name, pickle.loads(data))
            _applied[place] = data


def _set_default_dtype(name: str) -> None:
    # Importing torch takes seconds, which a function that does not use it should not pay.
    if name != "float32" or "torch" in sys.modules:
        with contextlib.suppress(ImportError):
            torch = importlib.import_module("torch")
            torch.set_default_dtype(getattr(torch, name))


def _holds(holder: Any, name: str, data: bytes, dumps: Callable[[Any], bytes]) -> bool:
    try:
        return dumps(vars(holder)[name]) == data
    except Exception:
        return False
