"""Notices NumPy files that are not parts of one long array, though they are read as such."""

from __future__ import annotations

import posixpath
import re
from statistics import median

import numpy as np

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.sources.file_rows import FileRows

ROW_FOR_EACH_FILE = (
    'read_files(path).map(lambda row: {"array": np.load(io.BytesIO(row["bytes"]))}, merge=True)'
)

#: Words by which a name says that its file holds many rows.
_PART = re.compile(
    r"(?<![a-z])(parts?|shards?|chunks?|batch|block|fold|rank|split|of|emb|embeddings?|vectors?|tokens?)"
    r"(?![a-z])"
)
_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev|eval)(ing|id|idation|uation)?(?![a-z])")
#: Fewer files than this in one folder are no dataset of samples, and a sample seldom has a longer first axis.
_LEAST_SAMPLES, _MOST_SAMPLE_LENGTH = 6, 4096


def row_doubts(asker: str, file_rows: FileRows) -> tuple[Doubt, ...]:
    names, rows = [file.name for file in file_rows.files], np.diff(file_rows.starts).tolist()
    # Partition folders become a column, and mixed splits have a doubt of their own.
    paths = [_SPLIT.sub("", re.sub(r"[^/]*=[^/]*/", "", name.lower())) for name in names]
    #: The rows of the files whose names differ only in their numbers, and the first of those files.
    families: dict[str, tuple[str, list[int]]] = {}
    for name, path, count in zip(names, paths, rows, strict=True):
        families.setdefault(re.sub(r"\d+", "", path), (name, []))[1].append(count)

    are_parts = all(map(_PART.search, paths))
    in_classes = 1 < len(set(map(posixpath.dirname, paths))) < len(paths)
    if not are_parts and (
        in_classes or (len(names) >= _LEAST_SAMPLES and median(rows) <= _MOST_SAMPLE_LENGTH)
    ):
        assumed = (
            f"the {len(names):,} files, such as {quoted(names[:1])}, may hold one sample each, but each is "
            f"cut along its first axis, which gives {sum(rows):,} rows."
        )
        remedy = f"For a row for each file, use {ROW_FOR_EACH_FILE}. If they are parts, pass a list of paths."
        return (Doubt(asker, assumed, remedy),)

    examples, counts = zip(*families.values(), strict=True)
    # Single letters number parts as digits do, except for the usual names of inputs and targets.
    is_lettered = len({re.sub(r"(?<![a-z])[a-w](?![a-z])", "", family) for family in families}) == 1
    if len(families) > 1 and not is_lettered and all(some == counts[0] for some in counts):
        assumed = (
            f"{quoted(examples, 4)} are equally long, and may belong side by side, but follow one another."
        )
        remedy = "Read each by itself and join them with stoker.zip. If they are parts, pass a list of paths."
        return (Doubt(asker, assumed, remedy),)
    return ()
