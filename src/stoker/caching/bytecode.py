"""What a function's bytecode tells about the things outside it that it reads and writes."""

from __future__ import annotations

import dis
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

#: The methods through which a step enters an object.
_ENTRIES = ("__call__", "__getitem__", "forward")
_SET_UP = ("__init__", "__post_init__")


@dataclass(frozen=True)
class Usage:
    """Names used by some code and by the code nested in it."""

    globals_read: tuple[str, ...]
    #: Globals and closure variables that it assigns.
    variables_set: frozenset[str]
    attributes_read: tuple[str, ...]
    attributes_set: frozenset[str]
    #: The attributes that it sets to something other than a constant.
    attributes_computed: frozenset[str]
    #: Each import, with a leading dot for each level of a relative one. `from a import b` gives a and a.b.
    imports: tuple[str, ...]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@lru_cache(1024)
def usage_of(code: CodeType) -> Usage:
    steps = list(_instructions(code))

    def named(*operations: str) -> tuple[str, ...]:
        return tuple(sorted({step.argval for step in steps if step.opname in operations}))

    imports = set()
    for second_last, last, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            module = "." * int(second_last.argval or 0) + step.argval
            members = last.argval if isinstance(last.argval, tuple) else ()
            imports |= {module, *(f"{module}{'.' * bool(step.argval)}{member}" for member in members)}
    return Usage(
        named("LOAD_GLOBAL", "LOAD_NAME"),
        frozenset(named("STORE_GLOBAL")) | (frozenset(named("STORE_DEREF")) & frozenset(code.co_freevars)),
        named("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"),
        frozenset(named("STORE_ATTR")),
        frozenset(_computed_attributes(steps)),
        tuple(sorted(imports)),
    )


def _computed_attributes(steps: list[dis.Instruction]) -> Iterator[str]:
    """Follows constants to their stores, as in `self.path, self.model = path, None`."""
    # Whether each of the top values on the stack is a constant. Those further down are taken not to be.
    stack: list[bool] = []
    for step in steps:
        name, count = step.opname, step.arg or 0
        stack = [False] * 8 + ([] if step.is_jump_target else stack[-8:])
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(True)
        elif name.startswith(("LOAD_FAST", "LOAD_DEREF")):
            stack += [False] * name.count("LOAD")
        elif name == "STORE_ATTR":
            if not stack[-2]:
                yield step.argval
            del stack[-2:]
        elif name == "UNPACK_SEQUENCE":
            stack += [stack.pop()] * count
        elif name in ("COPY", "DUP_TOP") and count <= 8:
            stack.append(stack[-max(count, 1)])
        elif name in ("SWAP", "ROT_TWO") and count <= 8:
            other = -max(count, 2)
            stack[-1], stack[other] = stack[other], stack[-1]
        else:
            stack = []


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that it reads, as far as they exist."""
    space = function.__globals__
    found = {name: space[name] for name in usage_of(function.__code__).globals_read if name in space}
    return found | closure_of(function)


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def working_variables(function: FunctionType) -> set[str]:
    """The variables that it, or a helper in its module, assigns: a model loaded on first use, or a count."""
    names: set[str] = set()
    reached = [function]
    for each in reached:
        names |= usage_of(each.__code__).variables_set
        for value in captured_by(each).values():
            near = isinstance(value, FunctionType) and value.__globals__ is function.__globals__
            if near and value not in reached:
                reached.append(value)
    return names


def functions_in(member: Any) -> list[Any]:
    """What a class's attribute runs."""
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset) if function]
    if isinstance(member, cached_property):
        return [member.func]
    return [member.__func__ if isinstance(member, staticmethod | classmethod) else member]


@lru_cache(256)
def working_attributes(kind: type, entry: str | None = None) -> set[str]:
    """The attributes that an object sets itself when it is used, and that start as a constant or unset."""
    classes = [base for base in kind.__mro__ if not is_installed(base.__module__)]

    def usages(name: str) -> Iterator[Usage]:
        for function in (each for base in classes for each in functions_in(vars(base).get(name))):
            function = getattr(function, "__wrapped__", function) if callable(function) else function
            if isinstance(function, FunctionType):
                yield usage_of(function.__code__)

    def reached(*names: str) -> list[Usage]:
        found, every = [], list(names)
        for name in every:
            for usage in usages(name):
                found.append(usage)
                every += [other for other in usage.attributes_read if other not in every]
        return found

    working = {name for usage in reached(*_ENTRIES, entry or "") for name in usage.attributes_set}
    working -= {name for usage in reached(*_SET_UP) for name in usage.attributes_computed}
    lazy = {
        name for base in classes for name, member in vars(base).items() if type(member) is cached_property
    }
    return working | lazy


@cache
def _installed_folders() -> tuple[Path, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    paths += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    return tuple(Path(path).resolve() for path in paths)


@lru_cache(4096)
def is_installed_file(file: str) -> bool:
    path = Path(file).resolve()
    packaged = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return packaged or path.suffix in (".so", ".pyd") or any(map(path.is_relative_to, _installed_folders()))


def is_installed(module: object) -> bool:
    """Whether a module is a library's, whose version stands for its code, and not the user's own."""
    if not isinstance(module, str) or module in ("__main__", "__mp_main__"):
        return False
    top = module.partition(".")[0]
    for name in (module, top):
        if isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
            return is_installed_file(file)
    if top in sys.stdlib_module_names or top in sys.builtin_module_names:
        return True
    return any(map(is_installed_file, getattr(sys.modules.get(top), "__path__", ())))
