"""Globs, brace ranges, and the names that are never data."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Sequence

from stoker.core.errors import ConfigError

MOST_EXPANSIONS = 10_000_000

_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{},]*(?:,[^{},]*)+))\}")
_MAGIC = re.compile(r"[*?]|\[.+\]")
# Not every name that starts with "_": cameras write _DSC0001.JPG, and _background_ is a common class.
_JUNK = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found"
    r"|[Tt]humbs\.db|[Dd]esktop\.ini|Icon\r|_SUCCESS|_temporary|_(common_|spark_)?metadata"
    r"|_(started|committed)_\w+|.*(\.crc|_\$folder\$|:Zone\.Identifier)",
    re.DOTALL,
)

#: Whether a file's or folder's own name marks it as left by an operating system or a tool.
is_junk = _JUNK.fullmatch
#: Whether a relative path describes a dataset and is no part of it. Deeper down, "license" may be a sample.
is_paperwork = re.compile(
    r"((.*/)?readme|licen[cs]e|copying|citation|changelog)(\.(md|txt|rst|html?|pdf|cff))?", re.IGNORECASE
).fullmatch


def is_glob(text: str) -> bool:
    return _MAGIC.search(text) is not None


class Braces:
    """The names that `{08..10}` and `{a,b}` stand for, as a shell expands them. They are made on demand."""

    def __init__(self, text: str, suffix: str = "") -> None:
        """`suffix` ends every name, and braces in it stay as they are."""
        #: For each pair of braces: the text before it, its choices, and the width to which they are padded.
        self._parts: list[tuple[str, Sequence[object], int]] = []
        at = 0
        for match in _BRACES.finditer(text):
            choices: Sequence[object]
            if match[3] is None:
                first, last = int(match[1]), int(match[2])
                choices = range(first, last + 1) if first <= last else range(first, last - 1, -1)
                padded = any(len(end) > 1 and end[0] == "0" for end in (match[1], match[2]))
                width = max(len(match[1]), len(match[2])) if padded else 0
            else:
                choices, width = match[3].split(","), 0
            self._parts.append((text[at : match.start()], choices, width))
            at = match.end()
        self._end = text[at:] + suffix
        self.count = math.prod(len(choices) for _, choices, _ in self._parts)
        if self.count > MOST_EXPANSIONS:
            raise ConfigError(f"The braces in a path may stand for at most {MOST_EXPANSIONS:,} names.")

    def name(self, index: int) -> str:
        name = self._end
        for before, choices, width in reversed(self._parts):
            index, at = divmod(index, len(choices))
            name = f"{before}{choices[at]!s:0>{width}}{name}"
        return name

    def names(self) -> list[str]:
        starts = [""]
        for before, choices, width in self._parts:
            starts = [f"{start}{before}{choice!s:0>{width}}" for start in starts for choice in choices]
        return [start + self._end for start in starts]


class Glob:
    """Matches a path one name at a time, so that a walk enters only the folders that can hold a match.

    A state is the set of the pattern's parts that the next name may match. A folder that matches the whole
    pattern brings all that is in it.
    """

    def __init__(self, parts: Sequence[str]) -> None:
        self._parts = parts
        self._matches = [re.compile(fnmatch.translate(part)).match for part in parts]
        self.start = self._with_skips({0})

    def step(self, state: frozenset[int], name: str) -> frozenset[int]:
        end = len(self._parts)
        stay = {at for at in state if at == end or self._parts[at] == "**"}
        move = {at + 1 for at in state - stay if self._matches[at](name) or self._parts[at] == name}
        return self._with_skips(stay | move)

    def done(self, state: frozenset[int]) -> bool:
        return len(self._parts) in state

    def _with_skips(self, state: set[int]) -> frozenset[int]:
        for at, part in enumerate(self._parts):
            if part == "**" and at in state:
                state.add(at + 1)
        return frozenset(state)
