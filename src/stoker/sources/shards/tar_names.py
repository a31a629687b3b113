"""Notices tar members whose names make other rows or columns than their writer meant."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from stoker.core.doubts import Doubt
from stoker.core.errors import quoted
from stoker.sources.shards.members import TarColumn, extension_of
from stoker.sources.suffixes import IMAGE_SUFFIXES

#: Extensions that stand for one another in a dataset that was gathered from many places.
_ALIKE = {
    "image": {suffix[1:] for suffix in IMAGE_SUFFIXES},
    "audio": {"wav", "flac", "mp3", "ogg", "opus", "m4a"},
    "video": {"mp4", "webm", "mkv", "avi", "mov"},
}
#: A sample may have this many views or frames, however few samples there are.
_MOST_VIEWS = 8


def stand_for_each_other(suffix: str, other: str) -> bool:
    """Whether two members hold the same thing in different formats, as `left.jpg` and `left.png` do."""
    (role, _, one), (other_role, _, two) = suffix.rpartition("."), other.rpartition(".")
    return role == other_role and any({one, two} <= extensions for extensions in _ALIKE.values())


def mixed_extension_doubts(
    asker: str, counts: Mapping[str, int], rows: int, columns: Sequence[TarColumn]
) -> Iterator[Doubt]:
    """`counts` has the number of rows with each suffix."""
    read = {suffix for column in columns for suffix in column.suffixes}
    groups: dict[tuple[str, str], list[str]] = {}
    for suffix in sorted(counts, key=lambda suffix: -counts[suffix]):
        role, _, extension = suffix.rpartition(".")
        for kind in (kind for kind, extensions in _ALIKE.items() if extension in extensions):
            groups.setdefault((kind, role), []).append(suffix)
    for (kind, _), suffixes in groups.items():
        exclusive = len(suffixes) > 1 and sum(counts[suffix] for suffix in suffixes) <= rows
        joined = any(len(set(column.suffixes) & set(suffixes)) > 1 for column in columns)
        if exclusive and not joined and read & set(suffixes):
            found = " and ".join(f"{counts[suffix]:,} have {quoted([suffix])}" for suffix in suffixes[:4])
            assumed = f"of {rows:,} samples, {found}, so each of those columns is null in the other rows."
            option = f'columns={{"{kind}": {quoted([";".join(suffixes)])}, ...}}'
            yield Doubt(asker, assumed, f"Pass {option} to make them one column.")


def dotted_name_doubts(asker: str, counts: Mapping[str, int], rows: int) -> Iterator[Doubt]:
    """A name such as `cat.17.jpg` is the member `17.jpg` of the sample `cat`."""
    by_extension: dict[str, list[str]] = {}
    for suffix in counts:
        by_extension.setdefault(extension_of(suffix), []).append(suffix.removesuffix(".gz"))
    for extension, names in by_extension.items():
        dotted = [name for name in names if "." in name]
        own = [count for suffix, count in counts.items() if extension_of(suffix) == extension]
        outnumber_rows = len(dotted) > max(rows, _MOST_VIEWS)
        # Optional members come on top of others of their kind, or have one name in all rows that have them.
        if dotted and len(own) > 1 and (outnumber_rows or (max(own) < rows <= sum(own))):
            assumed = (
                f"a sample's key ends at the first dot of a member's name, which makes {rows:,} samples with "
                f"columns such as {quoted(dotted, 3)}."
            )
            remedy = (
                "If those dots belong to the names, unpack the files and read the folder, or rename them. "
                "Otherwise name the members to read in columns=."
            )
            yield Doubt(asker, assumed, remedy)
            return
