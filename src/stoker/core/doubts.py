"""What a reader had to assume about some data, and the warning that tells the user so."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Doubt:
    """A reading that is defensible but may be wrong. Clean data raises none."""

    #: The file, with a line where that helps, or the reader's call if the doubt concerns all of its files.
    place: str
    #: What was seen and what was assumed, as a sentence that follows the place and a colon.
    assumed: str
    #: A sentence that names the option which settles it. The reader raises no doubt once that is passed.
    remedy: str

    def __str__(self) -> str:
        return f"{self.place}: {self.assumed} {self.remedy}"


class DoubtWarning(RuntimeWarning):
    """The warning for a doubt. `stoker inspect` lists doubts itself, and so filters these out."""


def warn_of(doubts: Iterable[Doubt]) -> None:
    for doubt in doubts:
        warnings.warn(f"stoker: {doubt}", DoubtWarning, stacklevel=2)
