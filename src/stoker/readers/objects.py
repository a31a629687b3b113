"""Datasets that look up their own items, as torch's map-style ones do."""

from __future__ import annotations

from typing import Any

from stoker.core.errors import ConfigError
from stoker.dataset import Dataset
from stoker.graph.chain import Leaf, Step
from stoker.sources.numbers import Numbers
from stoker.transforms.functions import GetItems, name_of


def from_dataset(obj: Any) -> Dataset:
    """Wraps anything with `__len__` and `__getitem__`. Its items are collated as torch does."""
    if isinstance(obj, Dataset):
        return obj
    name = name_of(type(obj))
    iterable = any(base.__name__ == "IterableDataset" for base in type(obj).__mro__)
    if iterable or not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise ConfigError(
            f"{name} cannot be indexed, and Stoker plans an epoch by row numbers before it reads. Give it "
            "__len__ and __getitem__, or open its files with stoker.read() and add its work with .map()."
        )
    classes = getattr(obj, "classes", None)
    source = Numbers(len(obj), name, classes if isinstance(classes, list | tuple) else None)
    return Dataset(Step(Leaf(source), GetItems(obj)))
