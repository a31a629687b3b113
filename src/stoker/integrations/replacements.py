"""Finds the image pipelines in a dataset, and puts faster stand-ins in their place.

The user's object is never changed. One of torch's workers changes its own copy of the dataset, and without
workers the loop fetches from shallow copies.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch.utils import data

from stoker.image.counterparts import StepList, torchvision_name
from stoker.image.stages import Placement
from stoker.integrations.fast_transform import FastTransform, steps_in
from stoker.integrations.image_folder import folder_library, is_plain_attribute
from stoker.integrations.user_code import is_known, names_used_by

#: torchvision's classes for several steps. A lone step is worth replacing only as the dataset's `transform`.
_PIPELINES = ("Compose", "ImageClassification", "SemanticSegmentation")
#: An attribute with one of these in its name is taken to be for labels.
_LABELS = ("target", "mask", "label")
#: How many datasets, callables and lists deep a pipeline may lie.
_DEEPEST = 12
#: A longer list is taken to hold rows, unless it starts with a dataset.
_LONGEST_LIST = 64
#: Code that uses one of these, or a name with "seed" in it, can make a generator repeat its draws.
_REWINDS = frozenset({"set_rng_state", "fork_rng", "setstate", "set_state"})
#: The attributes between which a half-transformed image travels, where only its crop is decoded.
_HANDOVER = frozenset({"loader", "reader", "load_bytes", "transform"})

#: Takes an object and some new attributes, and returns the object that is to have them.
Assign = Callable[[Any, dict[str, Any]], Any]


@dataclass
class FoundPipeline:
    """A pipeline in a dataset."""

    #: Where it lies, such as "Photos.transform".
    place: str
    transform: FastTransform
    #: Whether the dataset's files can go straight to its first steps, without being decoded by Pillow.
    gets_files: bool = False

    @functools.cached_property
    def placements(self) -> list[Placement]:
        placements = self.transform._placements("PIL")
        if self.gets_files or not _off_the_kernel(placements):
            return placements
        # A dataset that decodes with torchvision gives its transform a tensor.
        return min(placements, self.transform._placements(torch.Tensor), key=_off_the_kernel)

    @property
    def decodes(self) -> bool:
        """Whether the kernel does the decoding, and so decodes only the crop."""
        return self.gets_files and self.transform._run_at(0, "PIL") is not None


@dataclass
class Search:
    """One walk through a dataset. `assign` decides whether it changes the dataset, a copy or nothing."""

    assign: Assign
    found: list[FoundPipeline] = field(default_factory=list)
    #: The names used by the code of each of the user's objects that holds a pipeline, by its class's name.
    names: dict[str, set[str]] = field(default_factory=dict)
    #: The folders whose files could go straight to the kernel, each with its transform.
    _folders: list[tuple[Any, FoundPipeline]] = field(default_factory=list)
    #: What takes the place of each object that has been visited, by its id.
    _seen: dict[int, Any] = field(default_factory=dict)
    #: The ids of the pipelines and of the objects that hold one, and how often the walk has met those.
    _holding: set[int] = field(default_factory=set)
    _hits: int = 0
    #: The entries of `found`, by the id of their transform.
    _entries: dict[int, FoundPipeline] = field(default_factory=dict)

    def run(self, dataset: Any) -> Any:
        """Returns the dataset to fetch from."""
        result = self._holder(dataset, type(dataset).__name__, 0)
        if not any(_HANDOVER & names for names in self.names.values()):
            for folder, found in self._folders:
                self.assign(folder, _straight_to_the_kernel(folder, found.transform))
                found.gets_files = True
        return result

    @property
    def gains(self) -> bool:
        return any(not each.reason for found in self.found for each in found.placements)

    @property
    def reseeding_class(self) -> str | None:
        """The name of a class whose code may count on a transform's exact draws."""
        for owner, names in self.names.items():
            if names & _REWINDS or any("seed" in name.lower() for name in names):
                return owner
        return None

    def _replaced(self, value: Any, place: str, depth: int, is_transform: bool = False) -> Any:
        if id(value) in self._seen or depth > _DEEPEST:
            self._hits += id(value) in self._holding
            return self._seen.get(id(value), value)
        is_pipeline = torchvision_name(value) in _PIPELINES or isinstance(value, StepList)
        if is_pipeline or (is_transform and callable(value) and is_known(type(value).__module__)):
            return self._pipeline(value, place, depth)
        if type(value) in (list, tuple, dict):
            return self._container(value, place, depth)
        return self._holder(value, place, depth) if _may_hold_pipelines(value) else value

    def _pipeline(self, value: Any, place: str, depth: int) -> Any:
        before = len(self.found)
        written = steps_in(value)
        steps = [
            step if is_known(type(step).__module__) else self._replaced(step, f"{place}[{at}]", depth + 1)
            for at, step in enumerate(written)
        ]
        fast = FastTransform(value, steps)
        self._entries[id(fast)] = found = FoundPipeline(place, fast)
        self.found.insert(before, found)
        self._holding.add(id(value))
        self._hits += 1
        # A lone function has nothing to gain, and a stand-in could only get in its way.
        return self._seen.setdefault(id(value), value if inspect.isroutine(value) else fast)

    def _container(self, value: Any, place: str, depth: int) -> Any:
        is_dict = type(value) is dict
        if len(value) > _LONGEST_LIST and (is_dict or not _is_dataset(value[0])):
            return value
        old = value if is_dict else dict(enumerate(value))
        new = {key: self._replaced(each, f"{place}[{key!r}]", depth + 1) for key, each in old.items()}
        if all(new[key] is each for key, each in old.items()):
            return value
        return new if is_dict else type(value)(new.values())

    def _holder(self, owner: Any, place: str, depth: int) -> Any:
        """A dataset, or a callable of the user's that may hold pipelines, as DINO's multi-crop class does."""
        self._seen[id(owner)], changes, hits = owner, {}, self._hits
        for name, old in list(getattr(owner, "__dict__", {}).items()):
            # Labels are left to the code that was written for them.
            is_for_labels = any(word in name for word in _LABELS) and not _is_dataset(old)
            if is_plain_attribute(owner, name) and not is_for_labels:
                inner = place if name == "_modules" else f"{place}.{name}"
                if (new := self._replaced(old, inner, depth + 1, name == "transform")) is not old:
                    changes[name] = new
        if self._hits > hits:
            self._holding.add(id(owner))
            self.names.setdefault(type(owner).__name__, set()).update(names_used_by(owner))
        if not changes:
            return owner
        self._seen[id(owner)] = result = self.assign(owner, changes)
        transform = changes.get("transform")
        if type(transform) is FastTransform and folder_library(owner):
            self._folders.append((result, self._entries[id(transform)]))
        return result


def _may_hold_pipelines(value: object) -> bool:
    kind = type(value)
    if is_known(kind.__module__):
        # torchvision's datasets keep their two transforms together in the second.
        return _is_dataset(value) or kind.__name__ == "StandardTransform"
    return not isinstance(value, type) and (callable(value) or hasattr(kind, "__getitem__"))


def _is_dataset(value: object) -> bool:
    return isinstance(value, data.Dataset) and not isinstance(value, data.IterableDataset)


def _off_the_kernel(placements: list[Placement]) -> int:
    return sum(bool(each.reason) for each in placements)


def _straight_to_the_kernel(folder: Any, transform: FastTransform) -> dict[str, Any]:
    """Returns the attributes with which a folder's own `__getitem__` decodes only the crop."""
    if folder_library(folder) == "timm":
        return {"reader": _TimmReader(folder.reader, transform), "load_bytes": True}
    loader = folder.loader
    return {"loader": lambda path: transform._begin(lambda: _read(path)) or loader(path)}


def _read(path: Any) -> bytes:
    with open(os.fspath(path), "rb", buffering=0) as file:
        return file.read()


class _TimmReader:
    """Gives files whose `read` decodes them, so that timm still skips a damaged file as it reads it."""

    def __init__(self, reader: Any, transform: FastTransform) -> None:
        self._reader, self._transform = reader, transform

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        file, target = self._reader[index]
        return _TimmFile(file, self._transform), target

    def __len__(self) -> int:
        return len(self._reader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)


@dataclass(frozen=True)
class _TimmFile:
    file: Any
    transform: FastTransform

    def read(self) -> Any:
        with self.file:
            return self.transform._begin(self.file.read) or Image.open(self.file).convert("RGB")


def speed_up_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Runs in one of torch's workers, after the user's own function, and changes that worker's dataset."""
    if worker_init_fn is not None:
        worker_init_fn(worker)
    dataset, changes = data.get_worker_info().dataset, []

    def note(owner: Any, attributes: dict[str, Any]) -> Any:
        changes.append((owner, attributes))
        return owner

    (search := Search(note)).run(dataset)
    if not search.reseeding_class:
        for owner, attributes in changes:
            vars(owner).update(attributes)


class Copies:
    """Shallow copies of a dataset and its parts, for a loop without workers.

    There the script and the dataset see each other's assignments from one batch to the next, so those are
    carried across. Whatever the attributes refer to is shared.
    """

    def __init__(self) -> None:
        #: By the id of a copy: the user's object, the copy, and the old and new value of each replacement.
        self._copies: dict[int, tuple[Any, Any, dict[str, tuple[Any, Any]]]] = {}
        #: The name of a class that a copy cannot stand in for.
        self.refused: str | None = None

    def assign(self, owner: Any, attributes: dict[str, Any]) -> Any:
        if id(owner) not in self._copies:
            if not _can_be_copied(type(owner)):
                self.refused = type(owner).__name__
                return owner
            twin = object.__new__(type(owner))
            vars(twin).update(vars(owner))
            self._copies[id(twin)], owner = (owner, twin, {}), twin
        original, twin, replaced = self._copies[id(owner)]
        replaced.update({name: (vars(original)[name], new) for name, new in attributes.items()})
        vars(twin).update(attributes)
        return twin

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Brings the copies up to date, and afterwards hands back what the dataset's own code assigned."""
        before = []
        for original, twin, replaced in self._copies.values():
            now = dict(vars(original))
            if all(now.get(name) is old for name, (old, _) in replaced.items()):
                now.update({name: new for name, (_, new) in replaced.items()})
            vars(twin).clear()
            vars(twin).update(now)
            before.append((vars(original), vars(twin), now))
        try:
            yield
        finally:
            for original, after, then in before:
                for name in then.keys() - after.keys():
                    original.pop(name, None)
                for name, value in after.items():
                    if name not in then or value is not then[name]:
                        original[name] = value._original if type(value) is FastTransform else value


def _can_be_copied(kind: type) -> bool:
    """A copy's `__del__` would close shared files, and its cached methods would start empty in each loop."""
    members = [(name, value) for base in kind.__mro__[:-1] for name, value in vars(base).items()]
    return all(base.__module__ != "builtins" for base in kind.__mro__[:-1]) and not any(
        name == "__del__" or (name == "__slots__" and value) or hasattr(type(value), "cache_info")
        for name, value in members
    )
