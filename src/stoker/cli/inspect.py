"""`stoker inspect`."""

from __future__ import annotations

import re
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.cli.layouts import opened
from stoker.cli.opening import Data, as_flags
from stoker.cli.snippet import calls_for, places_in_images, reader_of, snippet_for
from stoker.cli.survey import ColumnSummary, source_of, survey
from stoker.cli.terminal import Json, busy, counted, print_facts, print_json, print_table, say
from stoker.core.doubts import DoubtWarning
from stoker.core.errors import quoted
from stoker.core.sizes import format_bytes
from stoker.plan.layout import Layout
from stoker.protocols.source import Source
from stoker.storage import File

_MOST_COLUMNS, _MOST_CLASSES, _EXAMPLE_LENGTH = 40, 10, 60


def inspect(data: Data, as_json: Json = False) -> None:
    """Say what some data is, and print the Python that loads it.

    It reads the metadata and a sample of the rows. CSV, JSON Lines and shards are scanned once, for an \
index that later runs share.

    [dim]$ stoker inspect photos/train
    $ stoker inspect 's3://bucket/clicks/*.parquet' --json[/]
    """
    with warnings.catch_warnings():
        if not as_json:
            warnings.simplefilter("ignore", DoubtWarning)
        kind, dataset, labelled = opened(data)
    source = source_of(dataset)
    with busy("Sampling"):
        seen = survey("images" if labelled else kind, source)
    if labelled:
        snippet, notes = snippet_for(labelled.reader, labelled.labelling + labelled.batching), labelled.notes
    else:
        snippet, notes = snippet_for(reader_of(data, kind), calls_for(seen)), _notes(kind, seen)
    layout = Layout(source.blocks, source.row_bytes, source.direct)
    window = layout.rows if source.direct else min(layout.default_window(), layout.rows)
    if as_json:
        columns = [{"name": one.name, "type": _type(one), "image": one.is_image} for one in seen]
        print_json(
            {
                "path": data.title,
                "format": kind,
                "rows": layout.rows,
                "row_bytes": round(float(source.row_bytes)),
                "blocks": None if source.direct else int(np.count_nonzero(source.blocks)),
                "shuffle_window": window,
                "columns": columns,
                "classes": dataset.classes,
                "doubts": [asdict(doubt) for doubt in source.doubts],
                "notes": notes,
                "snippet": snippet,
            }
        )
        return

    facts = {
        "Path": data.title,
        "Format": kind,
        "Rows": f"{layout.rows:,}, of about {format_bytes(source.row_bytes)} each once read "
        f"({format_bytes(layout.rows * source.row_bytes)} in all)",
        "Blocks": _blocks(source),
        "Shuffle": "all rows at once" if window == layout.rows else f"in windows of {window:,} rows",
    }
    if (classes := dataset.classes) is not None:
        facts["Classes"] = f"{len(classes):,}: {quoted(classes, _MOST_CLASSES)}"
    print_facts(facts)
    say()
    print_table(
        ("Column", "Type", "Example"), [(c.name, _type(c), _example(c)) for c in seen[:_MOST_COLUMNS]]
    )
    if len(seen) > _MOST_COLUMNS:
        say(f"and {counted(len(seen) - _MOST_COLUMNS, 'more column')}, which --json lists")
    say()
    for doubt in source.doubts:
        say(as_flags(str(doubt)), "Warning: ", "bold yellow", indent=2)
        say()
    for note in notes:
        say(note)
    say(lead="To load it:")
    print(f"\n{snippet}")


def _notes(kind: str, seen: list[ColumnSummary]) -> list[str]:
    """Returns what the proposed code leaves undone."""
    notes = []
    if partial := [one.name for one in seen if (one.is_image or one.recording) and one.has_nulls]:
        name = next(one.recording or "image" for one in seen if one.name == partial[0])
        together = f" To read them as one column, pass --columns '{name}={';'.join(partial)}'."
        hint = together if kind == "tar" and len(partial) > 1 else ""
        notes.append(f"Some rows have no {quoted(partial)}, so the code below does not decode that.{hint}")
    if places := places_in_images(seen):
        notes.append(
            f"The columns {quoted(places, 4)} seem to hold boxes or points, so the code below leaves every "
            "pixel in its place. To crop, flip or resize, pass map_image the boxes as one N x 4 column, with "
            "boxes=, box_format= and per_box=, and points with keypoints=."
        )
    return notes


def _blocks(source: Source) -> str:
    if source.direct:
        return "none: each row is read by itself"
    sizes = source.blocks[source.blocks > 0]
    if len(sizes) < 2:
        return str(len(sizes))
    least = "" if sizes.min() == sizes.max() else f"{sizes.min():,} to "
    return f"{len(sizes):,}, of {least}{counted(int(sizes.max()), 'row')}"


def _type(column: ColumnSummary) -> str:
    """Returns a column's Arrow type as text, without offset widths and item names, which do not matter."""
    if isinstance(column.example, File):
        return "reference"
    if pa.types.is_null(column.type) and column.example is not None:
        return "array" if isinstance(column.example, np.ndarray) else "object"
    if isinstance(column.type, pa.FixedShapeTensorType):
        return f"tensor<{_plain(column.type.value_type)}>{column.type.shape}"
    return _plain(column.type)


def _plain(kind: pa.DataType) -> str:
    name = re.sub(r"\b(?:large_|fixed_size_)(?=list|string|binary)|\b(?:item|element): ", "", str(kind))
    floats = {"halffloat": "float16", "float": "float32", "double": "float64"}
    return re.sub(r"\b(halffloat|float|double)\b(?!:)", lambda match: floats[match[1]], name)


def _example(column: ColumnSummary) -> str:
    value: Any = column.example
    if column.recording and isinstance(value, bytes | File):
        size = format_bytes(len(value) if isinstance(value, bytes) else value.size)
        text = f"a {'sound' if column.recording == 'audio' else 'video'} of {size}"
    elif isinstance(value, bytes):
        text = f"{'an image of ' if column.is_image else ''}{format_bytes(len(value))}"
    elif isinstance(value, np.ndarray):
        head = ", ".join(map(_number, value.ravel()[:3].tolist()))
        text = f"[{head}{', ...' if value.size > 3 else ''}]" if value.ndim == 1 else f"shape {value.shape}"
    else:
        text = "" if value is None else _number(value)
    text = text if len(text) <= _EXAMPLE_LENGTH else f"{text[: _EXAMPLE_LENGTH - 3]}..."
    return f"{text} (has nulls)".lstrip() if column.has_nulls else text


def _number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
