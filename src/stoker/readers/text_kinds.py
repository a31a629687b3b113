"""Tells JSON, JSON Lines, tables and prose apart, for text whose name does not say which it is."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np

from stoker.sources.suffixes import with_extension

#: Options that only `read_csv` has, so that passing one says what the text is.
_CSV_OPTIONS = {
    *("delimiter", "quote", "escape", "decimal", "date_format", "null_values"),
    *("skip_rows", "names", "keep_empty_rows", "keep_total_row"),
}
_WORD = re.compile(rb"""["'(]?[A-Za-z\x80-\xff][A-Za-z\x80-\xff'-]*[.,;:!?"')]*""")
#: How sentences end in scripts that put no spaces between words.
_UNSPACED_ENDS = tuple(mark.encode() for mark in "\u3002\uff01\uff1f")


def text_format(name: str, head: bytes, options: Collection[str], *, alone: bool) -> str | None:
    """The format of a text that starts with `head`. Only a text file `alone` may be prose, or any table."""
    head = head.lstrip(b" \t\r\n\xef\xbb\xbf\xff\xfe")
    if re.match(rb'\[\s*([\[\]{"]|[\r\n])|\{\s*[\r\n]', head) or "field" in options:
        return "json"
    if head.startswith(b"{"):
        return "jsonl"
    if alone and with_extension("json")(name):
        return "json"
    lines = [line for line in head.replace("\xa0".encode(), b" ").splitlines() if line.strip()]
    # The last line may be cut short.
    lines = lines[: -1 if len(lines) > 2 else None]
    if not alone:
        return "csv" if _is_table(lines[:4]) else None
    asks_for_a_table = "types" in options or not _CSV_OPTIONS.isdisjoint(options)
    return "text" if _is_prose(lines) and not asks_for_a_table else "csv"


def _is_table(lines: list[bytes]) -> bool:
    """Whether the lines agree on a number of delimiters, as prose does not."""
    bare = [re.sub(rb'"[^"]*"', b"", line) for line in lines]
    counts = np.array([[line.count(mark) for mark in b",\t;|"] for line in bare])
    return len(lines) > 1 and bool(((counts == counts[0]) & (counts > 0)).all(axis=0).any())


def _is_sentence(line: bytes) -> bool:
    words = [word for word in line.split() if re.search(rb"[\w\x80-\xff]", word)]
    is_wordy = 3 * sum(map(bool, map(_WORD.fullmatch, words))) > 2 * len(words)
    # In a table typed as "a, b, c", most words end in a delimiter.
    is_list = 2 * sum(word[-1] in b",;" for word in words) >= len(words)
    return (len(words) > 2 and is_wordy and not is_list) or line.rstrip().endswith(_UNSPACED_ENDS)


def _is_prose(lines: list[bytes]) -> bool:
    """Whether most of the text is sentences, with no delimiter between their words and no name above them."""
    if not lines or re.fullmatch(rb"[!-~]+", lines[0].strip()) or (len(lines) > 3 and _is_table(lines)):
        return False
    fields = sum(bool(re.search(rb"\t|::|[,;|]\S", line)) for line in lines)
    return 2 * fields < len(lines) and 2 * sum(map(len, filter(_is_sentence, lines))) > sum(map(len, lines))
