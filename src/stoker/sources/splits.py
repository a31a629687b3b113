"""Notices a dataset's splits by their names, since reading them as one would train on the test set."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.storage import File, Paths

_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")


def file_set_doubts(asker: str, path: Paths, files: Sequence[File]) -> tuple[Doubt, ...]:
    """The doubts that the files' names raise. A list or braces name each part, so those are meant."""
    if not isinstance(path, str | os.PathLike) or "{" in os.fspath(path):
        return ()
    examples: dict[str, str] = {}
    for file in files:
        # Hive's keys become a column, which tells the splits apart.
        if match := _SPLIT.search(re.sub(r"[^/]*=[^/]*/", "", file.name.lower())):
            examples.setdefault(match[1], file.name)
    if "train" not in examples or len(examples) == 1:
        return ()
    doubt = Doubt(
        asker,
        f"files such as {quoted(examples.values())} look like different splits, and are read as one dataset.",
        'Choose one with a glob such as "**/train*"; if all are meant, pass a list of paths.',
    )
    return (doubt,)
