"""Prints the commands' output. Text is never read as markup, and control characters are escaped."""

from __future__ import annotations

import contextlib
import json
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from stoker.core.errors import printable
from stoker.reporting.progress import ProgressBar
from stoker.reporting.wording import one_line

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for other programs.")]


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", lead: str = "", style: str = "bold", indent: int = 0, stderr: bool = False) -> None:
    """Prints `lead` in `style`, and then `text`. It wraps only on a terminal, so a pipe gets one line."""
    console, lead = _console(stderr), printable(lead)
    lines = [lead + printable(text)]
    if console.is_terminal:
        # A path stays whole, so that it can be copied.
        whole: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
        lines = textwrap.wrap(lines[0], console.width, subsequent_indent=" " * indent, **whole) or [""]
    for number, line in enumerate(lines):
        styled = Text(line)
        styled.stylize(style, 0, 0 if number else len(lead))
        console.print(styled, soft_wrap=True)


def complain(kind: str, message: str) -> None:
    say(
        one_line(message),
        f"{kind}: ",
        "bold red" if kind == "Error" else "bold yellow",
        indent=2,
        stderr=True,
    )


def print_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        say(value, name.ljust(width), indent=width)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Prints a table, aligning the columns in `right` to the right. A terminal gets wide columns cut."""
    console = _console()
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    while console.is_terminal and sum(widths) + 2 * (len(widths) - 1) > console.width and max(widths) > 8:
        widths[widths.index(max(widths))] -= 1
    for number, line in enumerate(lines):
        cells = [
            cell.rjust(width) if column in right else _cut(cell, width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        console.print(Text("  ".join(cells).rstrip(), "" if number else "bold"), soft_wrap=True)


def _cut(cell: str, width: int) -> str:
    return set_cell_size(cell, width) if cell_len(cell) <= width else f"{set_cell_size(cell, width - 3)}..."


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def busy(label: str) -> Iterator[None]:
    """Shows a spinner while the block runs, if the output is a terminal."""
    with _console(stderr=True).status(label) if sys.stderr.isatty() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the amount done and the rows so far. A terminal shows it as a bar."""
    if not sys.stderr.isatty():
        yield lambda done, rows: None
        return
    with contextlib.closing(ProgressBar(label, total)) as bar:
        yield bar.update
