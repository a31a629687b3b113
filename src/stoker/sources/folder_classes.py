"""Labels from the names of folders."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, quoted
from stoker.sources.folder_doubts import class_doubt
from stoker.storage import Listing
from stoker.storage.names import unpack_names

Classes = Sequence[str] | Literal[False] | None

_SPLIT = re.compile(
    r"([a-z]+[-_ ])?(train(ing|val)?|val(id|idation)?|test(ing)?|dev|eval(uation)?|holdout)"
    r"[-_ ]?(\d+|sets?|data|images)?",
    re.IGNORECASE,
)
_NO_LABELS = "pass classes=False to read everything without labels"


@dataclass(frozen=True)
class LabelledFiles:
    listing: Listing
    classes: list[str] | None = None
    labels: NDArray[np.int32] | None = None
    doubts: tuple[Doubt, ...] = ()
    #: The one among `doubts` that says that all files lie in one folder, if they do.
    wrapper_doubt: Doubt | None = None


def label_files(name: str, listing: Listing, classes: Classes) -> LabelledFiles:
    """Gives each file the class of the topmost folder that it lies in."""
    if classes is False:
        return LabelledFiles(listing)
    given = None if classes is None else _checked(name, classes)
    folders, codes = _top_folders(listing.relative)
    found = sorted(filter(None, folders))
    if not found:
        if given is not None:
            raise ConfigError(
                f"{name}: classes= was given, but the files lie in no class folders. "
                f"Name the folder that holds those, or {_NO_LABELS}."
            )
        return LabelledFiles(listing)
    if given is None or not set(given).issuperset(found):
        _refuse_splits(name, found)
    # An empty folder keeps its number, or a thin validation set would shift every later label.
    names = sorted({*found, *listing.folders}) if given is None else given
    doubts = []
    if given is None and (empty := sorted(set(names).difference(found))):
        assumed = f"the folders {quoted(empty)} give no rows but still count as classes."
        doubts.append(Doubt(name, assumed, "If they are none, list the real ones in classes=."))
    numbers = {folder: number for number, folder in enumerate(names)}
    if unknown := [folder for folder in found if folder not in numbers]:
        raise ConfigError(
            f"{name}: the folders {quoted(unknown)} are not among classes= ({quoted(names)}). "
            "Add them to it, or list the paths of the other folders."
        )
    labels = np.array([numbers.get(folder, -1) for folder in folders], np.int32)[codes]
    if "" in folders:
        doubts.append(_strays(name, listing, np.flatnonzero(labels < 0), found))
        listing, labels = listing.take(np.flatnonzero(labels >= 0)), labels[labels >= 0]
    doubt = class_doubt(name, listing.relative, names, labels) if given is None else None
    doubts += [doubt] if doubt else []
    return LabelledFiles(listing, names, labels, tuple(doubts), doubt if len(names) == 1 else None)


def _checked(name: str, classes: object) -> list[str]:
    # A set has no order to number by.
    ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset | dict)
    names = list(classes) if ordered and isinstance(classes, Iterable) else []
    if not names or not all(isinstance(one, str) for one in names) or len(set(names)) < len(names):
        raise ConfigError(f"{name}: classes= takes a list of distinct folder names, in order, or False.")
    return [str(one) for one in names]


def _top_folders(paths: pa.LargeBinaryArray) -> tuple[list[str], NDArray[np.int32]]:
    """The distinct first folders, "" among them for a file in none, and each path's index in those."""
    tops = pc.extract_regex(paths, "^(?P<top>[^/]*/|)").field(0).dictionary_encode()
    codes = np.frombuffer(tops.indices.buffers()[1], np.int32, len(tops))
    return [top.removesuffix("/") for top in unpack_names(tops.dictionary)], codes


def _refuse_splits(name: str, folders: list[str]) -> None:
    splits = [folder for folder in folders if _SPLIT.fullmatch(folder)]
    # "train" is also a vehicle, and "test" a word, so a few such names among many others are classes.
    if len(splits) == len(folders) or (len(splits) > 1 and 3 * len(splits) >= len(folders)):
        raise ConfigError(
            f"{name}: the folders {quoted(splits)} look like splits, not like classes. Read each on "
            "its own, and "
            f"pass classes=train.classes to number them alike. Or {_NO_LABELS}; or, if they are classes, "
            "list them in classes=."
        )


def _strays(name: str, listing: Listing, strays: NDArray[np.intp], folders: list[str]) -> Doubt:
    what = (
        f"{len(strays):,} of {len(listing):,} files, such as "
        f"{quoted([listing.name(int(strays[0]))])}, "
        f"lie beside the folders {quoted(folders, 3)} and so have no class"
    )
    if 2 * len(strays) >= len(listing):
        raise ConfigError(
            f"{name}: {what}. Move them into class folders, name them with a glob, or {_NO_LABELS}."
        )
    return Doubt(name, f"{what}. They are left out;", f"{_NO_LABELS}.")
