"""Puts the commands together, and turns what they raise into a message and an exit status."""

from __future__ import annotations

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from stoker.cli import bench, caches, check, info, inspect, pack, show
from stoker.cli.help import Command, CommandGroup
from stoker.cli.opening import as_flags, with_data
from stoker.cli.terminal import complain
from stoker.core.errors import describe, printable

app = typer.Typer(
    cls=CommandGroup,
    help="""Looks at training data where it lies: what it is, whether it is sound, and how fast it loads.

A PATH is a file, a folder, a glob, a range such as 'shard-{000..127}.tar' or a URL. Its format is told from \
the names and first bytes. Start with [bold]stoker inspect PATH[/], which prints the Python that loads it.""",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (inspect.inspect, check.check, show.show, bench.bench, pack.pack):
    app.command(cls=Command, no_args_is_help=True)(with_data(command))
app.command(cls=Command)(info.info)
app.add_typer(caches.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {info.version_of('stoker')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 on success, 1 on failure, 2 on wrong usage and 130 when interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain("Warning", str(message).removeprefix("stoker: "))
        try:
            app(arguments, prog_name="stoker")
        except Exception as error:
            if os.environ.get("STOKER_TRACEBACK"):
                raise
            complain("Error", as_flags(_explained(error)))
            sys.exit(1)


def _explained(error: Exception) -> str:
    if not isinstance(error, OSError):
        return describe(error)
    if error.filename is None or not error.strerror:
        return error.strerror or str(error)
    return f"{printable(os.fsdecode(error.filename))}: {error.strerror}"
