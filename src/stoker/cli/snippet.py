"""The plainest pipeline that puts some data in batches: as Python to print, and as a dataset to run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from stoker import image
from stoker.cli.opening import Data
from stoker.cli.survey import Seen
from stoker.dataset import Dataset
from stoker.storage import display

#: Storage options that hold no secret.
_PUBLIC = re.compile(
    r"(\w+_)?(endpoint(_url)?|region|bucket|allow_http|skip_signature|anon|timeout|\w+_request)"
)
_WIDTH = 79


class _Code(str):
    """Text that stands in a snippet as it is."""


@dataclass(frozen=True)
class Call:
    """A method of `Dataset`, with its arguments."""

    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def calls_for(seen: list[Seen], size: int = 224) -> list[Call]:
    calls = []
    if fills := {name: value for column in seen for name, value in column.fills.items()}:
        calls.append(Call("fill_null", (fills,), {}))
    for column in seen:
        if column.is_image and not column.has_nulls:
            steps = (image.RandomResizedCrop(size), image.RandomHorizontalFlip(), image.Normalize())
            calls.append(Call("map_image", steps, {} if column.name == "image" else {"column": column.name}))
        calls += [Call("pad", (name,), {}) for name, lengths in column.lengths.items() if len(lengths) > 1]
    return calls


def applied(dataset: Dataset, calls: list[Call]) -> Dataset:
    for call in calls:
        dataset = getattr(dataset, call.method)(*call.arguments, **call.options)
    return dataset


def snippet_for(data: Data, kind: str, calls: list[Call]) -> str:
    """Secrets are left to environment variables."""
    paths = [data.detected[1]] if isinstance(data.path, str) else data.path
    shown = [
        path if display(path) == path else _variable(f"DATA_URL{f'_{at}' if at else ''}")
        for at, path in enumerate(paths)
    ]
    options = dict(data.options)
    if storage := options.get("storage_options"):
        options["storage_options"] = {
            key: value if _PUBLIC.fullmatch(key.lower()) and "@" not in value else _variable(key.upper())
            for key, value in storage.items()
        }
    reader = "stoker.read" if data.declared else f"stoker.read_{kind}"
    body = [_line(reader, (shown[0] if isinstance(data.path, str) else shown,), options)]
    body += [_line(f"data.{call.method}", call.arguments, call.options) for call in calls]
    secret = any(isinstance(one, _Code) for one in [*shown, *options.get("storage_options", {}).values()])
    return "\n".join(
        [
            *(["import os"] if secret else []),
            "import stoker",
            *(["from stoker import image"] if any(call.method == "map_image" for call in calls) else []),
            "",
            *body,
            "for batch in stoker.Loader(data, batch_size=32, shuffle=True):",
            "    ...",
        ]
    )


def _variable(name: str) -> _Code:
    return _Code(f"os.environ[{_python(name)}]")


def _line(function: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    parts = [*map(_python, arguments), *(f"{name}={_python(value)}" for name, value in options.items())]
    line = f"data = {function}({', '.join(parts)})"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"data = {function}(", *(f"    {part}," for part in parts), ")"])


def _python(value: Any) -> str:
    """`repr` escapes quotes, backslashes, control characters and bytes that are not UTF-8."""
    if isinstance(value, _Code):
        return value
    if isinstance(value, str):
        return repr(value) if {'"', "'"} & set(value) else f'"{repr(value)[1:-1]}"'
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_python(key)}: {_python(item)}" for key, item in value.items()) + "}"
    if type(value).__module__.startswith("stoker.image"):
        return f"image.{type(value).__name__}({value.size[0] if hasattr(value, 'size') else ''})"
    return repr(value)
