"""The path and the reader's options, which every command on data takes."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

import typer

import stoker
from stoker.cli.terminal import busy
from stoker.core.errors import ConfigError, printable, quoted
from stoker.readers.detect import FORMATS, declared_by_readme, detect
from stoker.sources.conventions.cards import ChosenSplit
from stoker.storage import display

Format = Enum("Format", {one.name: one.name for one in FORMATS})  # type: ignore[misc]

#: Each option of a reader, as the command line spells it.
_FLAGS = {
    "name": "--config",
    "split": "--split",
    "columns": "--columns",
    "classes": "--classes or --no-classes",
    "version": "--lance-version",
    "types": "--type",
    "delimiter": "--delimiter",
    "quote": "--quote",
    "escape": "--escape",
    "date_format": "--date-format",
    "null_values": "--null-value",
    "keep_empty_rows": "--keep-empty-rows or --skip-empty-rows",
    "keep_total_row": "--keep-total-row or --skip-total-row",
    "field": "--field",
    "encoding": "--encoding",
    "decimal": "--decimal",
    "skip_rows": "--skip-rows",
    "names": "--names",
    "storage_options": "--storage-option",
    "cache_dir": "--cache-dir",
    "cache_size": "--cache-size",
}


@dataclass(frozen=True)
class Data:
    """The path and the reader's options of a command. Nothing is read until `open` is called."""

    path: str | list[str]
    format: str | None
    options: dict[str, Any]

    @property
    def title(self) -> str:
        if isinstance(self.path, str):
            return display(self.path)
        return f"{display(self.path[0])} and {len(self.path) - 1:,} more"

    @functools.cached_property
    def detected(self) -> tuple[str, Any]:
        """The format, and the path to give its reader."""
        if self.declared:
            return detect(self.declared.path, **self.options)[0], self.path
        return (self.format, self.path) if self.format else detect(self.path, **self.options)

    @functools.cached_property
    def declared(self) -> ChosenSplit | None:
        """The files that a README chooses, which only `stoker.read` follows in every format."""
        return None if self.format else declared_by_readme(self.path, self.options)

    def open(self) -> tuple[str, stoker.Dataset]:
        """Returns the detected format and the dataset."""
        with busy("Opening"):
            kind, path = self.detected
            if self.declared:
                return kind, stoker.read(path, **self.options)
            reader = getattr(stoker, f"read_{kind}")
            known = inspect.signature(reader).parameters
            if unknown := [_FLAGS[option] for option in self.options if option not in known]:
                raise ConfigError(
                    f"{printable(self.title)} is read as {kind}, to which {unknown[0]} does not apply."
                )
            return kind, reader(path, **self.options)


def _option(help: str, metavar: str | None, *flags: str, panel: str = "Reading") -> Any:
    return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


_TEXT, _REMOTE = "Reading CSV, JSON and text", "Reading remote data"
_PATH_HELP = "Files, a folder, a glob, a range such as 'shard-{000..127}.tar', or URLs."
_FORMAT_HELP = f"Instead of telling it from the files: {', '.join(one.name for one in FORMATS)}."
_STORAGE_HELP = (
    "A setting of the store, as in endpoint=URL or region=NAME. Repeatable. Credentials are best left to the "
    "usual variables, such as AWS_ACCESS_KEY_ID."
)


def _data(
    path: Annotated[list[str], typer.Argument(help=_PATH_HELP, metavar="PATH", show_default=False)],
    format: Annotated[Format | None, _option(_FORMAT_HELP, "NAME")] = None,
    config: Annotated[str | None, _option("A config of a Hugging Face dataset.", "NAME")] = None,
    split: Annotated[str | None, _option("A split of a Hugging Face dataset.", "NAME")] = None,
    columns: Annotated[
        str | None, _option("Only these. For tar shards also 'image=jpg;png,label=cls'.", "A,B")
    ] = None,
    classes: Annotated[str | None, _option("The class folders, in the order of their labels.", "A,B")] = None,
    no_classes: Annotated[
        bool, _option("Read a tree of folders without labels.", None, "--no-classes")
    ] = False,
    lance_version: Annotated[str | None, _option("A Lance version's number or tag.", "N")] = None,
    types: Annotated[
        list[str] | None,
        _option("A column's type, as in zip=string. Repeatable.", "NAME=TYPE", "--type"),
    ] = None,
    encoding: Annotated[str | None, _option("Such as shift_jis.", "NAME", panel=_TEXT)] = None,
    delimiter: Annotated[
        str | None, _option("Between fields; also 'tab' or 'whitespace'.", "TEXT", panel=_TEXT)
    ] = None,
    quote: Annotated[
        str | None, _option("Around fields; 'none' if quotes are text.", "CHAR", panel=_TEXT)
    ] = None,
    escape: Annotated[str | None, _option("Before a quote that is text.", "CHAR", panel=_TEXT)] = None,
    date_format: Annotated[str | None, _option("Such as %d/%m/%Y.", "FORMAT", panel=_TEXT)] = None,
    null_value: Annotated[
        list[str] | None, _option("A missing value. Repeatable.", "TEXT", panel=_TEXT)
    ] = None,
    keep_empty_rows: Annotated[
        bool | None,
        _option("For lines of only delimiters.", None, "--keep-empty-rows/--skip-empty-rows", panel=_TEXT),
    ] = None,
    keep_total_row: Annotated[
        bool | None,
        _option("For a last row of sums.", None, "--keep-total-row/--skip-total-row", panel=_TEXT),
    ] = None,
    field: Annotated[str | None, _option("The key of a JSON document's rows.", "KEY", panel=_TEXT)] = None,
    decimal: Annotated[str | None, _option("The decimal mark.", "CHAR", panel=_TEXT)] = None,
    skip_rows: Annotated[int | None, _option("The lines above the header.", "N", panel=_TEXT)] = None,
    names: Annotated[str | None, _option("The columns, if there is no header.", "A,B", panel=_TEXT)] = None,
    storage_option: Annotated[list[str] | None, _option(_STORAGE_HELP, "KEY=VALUE", panel=_REMOTE)] = None,
    cache_dir: Annotated[str | None, _option("Keep fetched bytes here.", "DIR", panel=_REMOTE)] = None,
    cache_size: Annotated[
        str | None, _option("The most to keep, as in 50GiB.", "SIZE", panel=_REMOTE)
    ] = None,
) -> Data:
    if classes and no_classes:
        raise ConfigError("Pass --classes or --no-classes, not both.")
    options = {
        "name": config,
        "split": split,
        "columns": _columns(columns),
        "classes": False if no_classes else listed(classes),
        "version": int(lance_version) if lance_version and lance_version.isdecimal() else lance_version,
        "types": _pairs(types, "--type", "zip=string"),
        "encoding": encoding,
        "delimiter": "\t" if delimiter in ("tab", r"\t") else delimiter,
        "quote": quote,
        "escape": escape,
        "date_format": date_format,
        "null_values": null_value or None,
        "keep_empty_rows": keep_empty_rows,
        "keep_total_row": keep_total_row,
        "field": field,
        "decimal": decimal,
        "skip_rows": skip_rows,
        "names": listed(names),
        "storage_options": _pairs(storage_option, "--storage-option", "region=eu-west-1"),
        "cache_dir": cache_dir,
        "cache_size": cache_size,
    }
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if quote is not None and quote.lower() == "none":
        given["quote"] = None
    return Data(path[0] if len(path) == 1 else path, format.value if format else None, given)


def listed(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _columns(text: str | None) -> list[str] | dict[str, str] | None:
    names = listed(text)
    if not names or "=" not in str(text):
        return names
    return {name.partition("=")[0]: name.rpartition("=")[2] for name in names}


def _pairs(given: list[str] | None, flag: str, example: str) -> dict[str, str] | None:
    # The message leaves out what was given, which may be a secret.
    if given and not all("=" in pair for pair in given):
        raise ConfigError(f"{flag} takes a name, an equals sign and a value, as in {quoted([example])}.")
    return {name: value for name, _, value in (pair.partition("=") for pair in given)} if given else None


def with_data(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that the path and the reader's options reach it as its first argument, a `Data`."""
    shared = inspect.signature(_data, eval_str=True).parameters
    path, *reading = shared.values()
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(_data(**{name: given.pop(name) for name in shared}), **given)

    parameters = [path, *own, *reading]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def as_flags(message: str) -> str:
    """Appends to a reader's message the command-line spelling of the options that it names."""
    named = [name for name in _FLAGS if re.search(rf"(?<![\w/-]){name}=|`{name}`", message)]
    hints = [f"{name}= is {_FLAGS[name]}" for name in named]
    return f"{message} Here, {' and '.join(hints)}." if hints else message
