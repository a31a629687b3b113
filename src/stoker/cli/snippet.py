"""The plainest pipeline that puts some data in batches: as Python to print, and as a dataset to run."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stoker import image
from stoker.cli.opening import Data
from stoker.cli.survey import ColumnSummary, is_mask
from stoker.dataset import Dataset
from stoker.storage import display

#: Storage options that hold no secret.
_PUBLIC = re.compile(
    r"(\w+_)?(endpoint(_url)?|region|bucket|allow_http|skip_signature|anon|timeout|\w+_request)"
)
_WIDTH = 79
_PLACES = re.compile(
    r"(?<![a-z])(b?box(es)?|key_?points?|landmarks?|polygons?|[xy]_?(min|max))(?![a-z])", re.I
)
_MASKS = re.compile("mask|seg|annotation|label|trimap", re.IGNORECASE)
#: Each import, and what shows that the code needs it.
_IMPORTS = {
    "import os": r"os\.environ\[",
    "import numpy as np": r"\bnp\.array\(",
    "import pyarrow.compute as pc": r"\bpc\.field\(",
    "import stoker": "",
    "from stoker import image": r"\.map_(image|video)\(",
}


class _Code(str):
    """Text that stands in a snippet as it is."""


@dataclass(frozen=True)
class Call:
    """A reader or a method of `Dataset`, with its arguments."""

    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(frozen=True)
class ArgumentCode:
    """An argument, and the code that makes it."""

    code: str
    value: Any


def places_in_images(seen: list[ColumnSummary]) -> list[str]:
    """Returns the columns that seem to hold boxes or points on the images, in a format that nothing tells."""
    names = (name for column in seen if not column.is_image for name in column.lengths)
    return list(filter(_PLACES.search, names)) if any(column.is_image for column in seen) else []


def calls_for(seen: list[ColumnSummary], size: int = 224) -> list[Call]:
    calls = []
    if fills := {name: value for column in seen for name, value in column.fills.items()}:
        calls.append(Call("fill_null", (fills,), {}))
    calls += _for_images(seen, size) + _for_recordings(seen, size)
    uneven = (name for column in seen for name, lengths in column.lengths.items() if len(lengths) > 1)
    return calls + [Call("pad", (name,), {}) for name in uneven]


def _for_images(seen: list[ColumnSummary], size: int) -> list[Call]:
    """Random steps are proposed only where all that belongs to the pixels is sure to follow them."""
    images = [column for column in seen if column.is_image and not column.has_nulls]
    masks = [
        one.name
        for one in images[1:]
        if _MASKS.search(one.name) and isinstance(one.example, bytes) and is_mask(one.example)
    ]
    names = [column.name for column in images if column.name not in masks]
    keeps_places, calls = bool(places_in_images(seen)), list[Call]()
    for name in names:
        steps: tuple[Any, ...] = (image.RandomResizedCrop(size), image.RandomHorizontalFlip())
        if keeps_places or len(names) > 1:
            steps = () if keeps_places else (image.Resize((size, size)),)
        options: dict[str, Any] = {} if name == "image" else {"column": name}
        options |= {"masks": masks} if masks and name == names[0] else {}
        calls.append(
            Call(
                "map_image", (*steps, image.Normalize()), options | ({"exif": False} if keeps_places else {})
            )
        )
    if keeps_places:
        calls += [Call("pad", (name,), {"axis": (-2, -1)}) for name in (*names, *masks)]
    return calls


def _for_recordings(seen: list[ColumnSummary], size: int) -> list[Call]:
    """Sounds stay whole, since a crop would part them from their transcripts."""
    calls = []
    for column in (column for column in seen if not column.has_nulls):
        options = {} if column.name == column.recording else {"column": column.name}
        if column.recording == "audio":
            calls += [Call("map_audio", (), options), Call("pad", (column.name,), {})]
        elif column.recording == "video":
            steps = image.RandomResizedCrop(size), image.Normalize()
            calls.append(Call("map_video", steps, options | {"frames": 16, "stride": 4}))
    return calls


def applied(dataset: Dataset, calls: list[Call]) -> Dataset:
    for call in calls:
        arguments = (one.value if isinstance(one, ArgumentCode) else one for one in call.arguments)
        dataset = getattr(dataset, call.method)(*arguments, **call.options)
    return dataset


def reader_of(data: Data, kind: str) -> Call:
    paths = [data.detected[1]] if isinstance(data.path, str) else data.path
    shown = [
        path if display(path) == path else _variable(f"DATA_URL{f'_{at}' if at else ''}")
        for at, path in enumerate(paths)
    ]
    reader = "read" if data.declared else f"read_{kind}"
    return Call(reader, (shown[0] if isinstance(data.path, str) else shown,), data.options)


def snippet_for(reader: Call, calls: list[Call]) -> str:
    """Secrets are left to environment variables."""
    lines = [_line(f"stoker.{reader.method}", reader), *(_line(f"data.{one.method}", one) for one in calls)]
    functions = [_source(one) for call in calls for one in call.arguments if inspect.isfunction(one)]
    code = "\n".join([*functions, *lines])
    return "\n".join(
        [
            *(line for line, sign in _IMPORTS.items() if re.search(sign, code)),
            "",
            code,
            "for batch in stoker.Loader(data, batch_size=32, shuffle=True):",
            "    ...",
        ]
    )


def _source(function: Any) -> str:
    """Returns a function's code without its annotations."""
    body = inspect.getsource(function).partition("\n")[2]
    return f"def {function.__name__}({', '.join(inspect.signature(function).parameters)}):\n{body}"


def _variable(name: str) -> _Code:
    return _Code(f"os.environ[{python(name)}]")


def _line(function: str, call: Call) -> str:
    options = dict(call.options)
    if storage := options.get("storage_options"):
        options["storage_options"] = {
            key: value if _PUBLIC.fullmatch(key.lower()) and "@" not in value else _variable(key.upper())
            for key, value in storage.items()
        }
    parts = [*map(python, call.arguments), *(f"{name}={python(value)}" for name, value in options.items())]
    line = f"data = {function}({', '.join(parts)})"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"data = {function}(", *(f"    {part}," for part in parts), ")"])


def python(value: Any) -> str:
    """`repr` escapes quotes, backslashes, control characters and bytes that are not UTF-8."""
    if isinstance(value, _Code):
        return value
    if isinstance(value, str):
        return repr(value) if {'"', "'"} & set(value) else f'"{repr(value)[1:-1]}"'
    if isinstance(value, list):
        return f"[{', '.join(map(python, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{python(key)}: {python(item)}" for key, item in value.items()) + "}"
    if type(value).__module__.startswith("stoker.image"):
        return f"image.{type(value).__name__}({', '.join(_arguments_of(value))})"
    return (
        value.code
        if isinstance(value, ArgumentCode)
        else value.__name__
        if inspect.isfunction(value)
        else repr(value)
    )


def _arguments_of(step: Any) -> Iterator[str]:
    """Yields a step's size, which is a square, and those of its other settings that are not the default."""
    if not hasattr(step, "size"):
        return
    yield str(step.size if isinstance(step, image.Resize) else step.size[0])
    defaults = vars(type(step)(step.size))
    yield from (f"{name}={python(value)}" for name, value in vars(step).items() if value != defaults[name])
