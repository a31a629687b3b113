"""`stoker pack`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

import stoker
from stoker.cli.opening import Data
from stoker.cli.terminal import Json, counted, print_json, say
from stoker.core.errors import DataError
from stoker.core.sizes import format_bytes


def pack(
    data: Data,
    dst: Annotated[str, typer.Argument(metavar="DST", help="A local folder to write.", show_default=False)],
    max_side: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Scale larger images down to this longer side."),
    ] = None,
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The most in a shard.")] = "256MiB",
    in_order: Annotated[bool, typer.Option("--in-order", help="Do not shuffle the rows.")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="Fixes the shuffle.")] = 0,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out rows that cannot be read.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier pack in DST.")] = False,
    as_json: Json = False,
) -> None:
    """Write data as shuffled WebDataset shards, with an index.

    A few large files read much faster than many small ones from an object store, a network or a spinning \
disk. No byte changes without --max-side, and the shards appear only once all are written.

    [dim]$ stoker pack photos/train shards/train
    $ stoker pack photos/train shards/small --max-side 512[/]
    """
    _, dataset = data.open()
    try:
        packed = stoker.pack(
            dataset,
            dst,
            shard_size=shard_size,
            shuffle=not in_order,
            seed=seed,
            max_side=max_side,
            on_error="skip" if skip_bad else "raise",
            overwrite=overwrite,
        )
    except DataError as error:
        hint = "`stoker check` lists the bad rows" + ("" if skip_bad else ", and --skip-bad leaves them out")
        raise DataError(f"{error} {hint}.") from error
    if as_json:
        print_json({**asdict(packed), "path": str(packed.path)})
        return
    shards = f"{counted(packed.shards, 'shard')} ({format_bytes(packed.size)})"
    say(f"Packed {counted(packed.rows, 'row')} into {shards} in {dst}.", indent=2)
    if packed.skipped:
        say(f"Left out {counted(packed.skipped, 'bad row')}, which `stoker check` lists.")
    say(f"To see how to load them: stoker inspect {shlex.quote(dst)}", indent=2)
