"""What a function's bytecode tells about the things outside it that it reads and writes."""

from __future__ import annotations

import dis
from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from stoker.core.installed import is_installed

#: The methods through which a step enters an object.
_ENTRIES = ("__call__", "__getitem__", "forward")
_SET_UP = ("__init__", "__post_init__")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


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
    #: The variables and the attributes that it reads only to update them, as in `calls += 1`.
    variables_counted: frozenset[str]
    attributes_counted: frozenset[str]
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
        named(*_ATTRIBUTE_LOADS),
        frozenset(named("STORE_ATTR")),
        frozenset(_computed_attributes(steps)),
        _counted(steps, ("LOAD_GLOBAL", "LOAD_DEREF"), ("STORE_GLOBAL", "STORE_DEREF")),
        _counted(steps, _ATTRIBUTE_LOADS, ("STORE_ATTR",)),
        tuple(sorted(imports)),
    )


def _counted(steps: list[dis.Instruction], loads: tuple[str, ...], stores: tuple[str, ...]) -> frozenset[str]:
    """Returns the names that are loaded once for each augmented assignment to them, and never besides."""
    steps = [step for step in steps if step.opname not in ("SWAP", "ROT_TWO")]
    loaded = Counter(step.argval for step in steps if step.opname in loads)
    updated = Counter(
        step.argval
        for last, step in pairwise(steps)
        if step.opname in stores
        and (last.opname.startswith("INPLACE_") or (last.opname == "BINARY_OP" and last.argrepr[-1] == "="))
    )
    return frozenset(name for name, count in updated.items() if loaded[name] == count)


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


class Assigned(NamedTuple):
    """The names that some code assigns as it runs, such as a model that it loads on first use."""

    names: Set[str]
    #: Those of them whose values it never uses, but to count on from.
    counters: Set[str]


def assigned_variables(function: FunctionType) -> Assigned:
    """Returns the variables that a function, or a helper in its module, assigns."""
    names: set[str] = set()
    reached = [function]
    for each in reached:
        names |= usage_of(each.__code__).variables_set
        for value in captured_by(each).values():
            near = isinstance(value, FunctionType) and value.__globals__ is function.__globals__
            if near and value not in reached:
                reached.append(value)
    return Assigned(names, usage_of(function.__code__).variables_counted)


def functions_in(member: Any) -> list[Any]:
    """What a class's attribute runs."""
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset) if function]
    if isinstance(member, cached_property):
        return [member.func]
    return [member.__func__ if isinstance(member, staticmethod | classmethod) else member]


@lru_cache(256)
def assigned_attributes(kind: type, entry: str | None = None) -> Assigned:
    """Returns the attributes that an object sets when it is used, and that start as a constant or unset."""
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

    running = reached(*_ENTRIES, entry or "")
    working = {name for usage in running for name in usage.attributes_set}
    working -= {name for usage in reached(*_SET_UP) for name in usage.attributes_computed}
    lazy = {
        name for base in classes for name, member in vars(base).items() if type(member) is cached_property
    }
    counted = {name for usage in running for name in usage.attributes_counted}
    used = {name for usage in running for name in set(usage.attributes_read) - usage.attributes_counted}
    return Assigned(working | lazy, counted - used)
