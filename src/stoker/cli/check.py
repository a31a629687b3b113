"""`stoker check`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa
import typer

from stoker.batch.on_error import LocatedFailure
from stoker.cli.opening import Data
from stoker.cli.recordings import decoding_whole
from stoker.cli.survey import leaves, source_of, survey
from stoker.cli.terminal import Json, counted, print_json, progress, say
from stoker.core.errors import ConfigError, quoted, warn
from stoker.core.extras import require_extra
from stoker.dataset import node_of
from stoker.engine.scan import scan
from stoker.graph.chain import Step
from stoker.image import Resize
from stoker.image.fused import value_at
from stoker.image.map_image import MapImage
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.reporting.wording import one_line
from stoker.table.columns import Column, Columns
from stoker.table.dense import unfit_rows
from stoker.table.flat import is_list, is_numeric, list_items, simplify, validity


class DecodeAll(Transform):
    """Fails the rows with an image that cannot be decoded, or with none at all, and drops those columns."""

    name, stage = "decoding", "decode"

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        # A resize reads every byte of an image, as a crop does not, and leaves little to hold.
        self._decode = MapImage([Resize((8, 8))])

    def __call__(self, columns: Columns, context: Context) -> Columns:
        for name in self._columns:
            attempt = Context(context.ids, allocator=context.allocator)
            self._decode({"image": columns[name]}, attempt)
            for row, error in attempt.lost.items():
                assert error is not None
                self._fail(columns, name, context, row, error)
        return context.survivors({name: one for name, one in columns.items() if name not in self._columns})

    def _fail(self, columns: Columns, name: str, context: Context, row: int, error: BaseException) -> None:
        # In shards of JPEG and PNG files, each row has one or the other.
        present = [other for other in self._columns if value_at(columns[other], row) is not None]
        if name in present or not present:
            context.fail(row, error)

    def names_after(self, before: Names) -> Names:
        return None

    def needs(self, wanted: Wanted) -> Wanted:
        return None


@dataclass
class Damage:
    """A bad row, or a run of rows that one bad block has taken with it."""

    row: int
    rows: int
    place: str
    cause: str


def check(data: Data, as_json: Json = False) -> None:
    """Read and decode everything, and list each bad row with its cause.

    Training decodes only the part of an image, a sound or a video that it needs, so damage may show only \
after many epochs. This finds it now. It changes nothing, and exits with 1 if any row is bad.

    [dim]$ stoker check photos/train
    $ stoker check 'shards/*.tar' --json > bad.json[/]
    """
    kind, dataset = data.open()
    seen = survey(kind, source_of(dataset))
    images = [column.name for column in seen if column.is_image]
    node, total, decoded = node_of(dataset, "check"), len(dataset), images.copy()
    for one in seen:
        if one.recording:
            try:
                require_extra(f"Decoding {quoted([one.name])}", one.recording)
            except ConfigError as error:
                warn(str(error))
                continue
            node = decoding_whole(node, one.name, one.recording)
            decoded.append(one.name)
    damage: list[Damage] = []
    nulls: Counter[str] = Counter()
    effects: dict[str, str] = {}
    done, latest = 0, None
    with progress("Checking", total) as advance:
        for delivery in scan(Step(node, DecodeAll(images)) if images else node, None):
            for failure in delivery.failures:
                if latest and _continues(latest, failure):
                    damage[-1].rows += 1
                else:
                    damage.append(Damage(failure.position, 1, failure.record.place, failure.record.cause))
                latest = failure
            for name, column in delivery.batch.to_columns()[0].items():
                for inner, leaf in leaves(name, column):
                    if count := len(_rows_with_nulls(leaf)):
                        nulls[inner] += count
                        effects[inner] = _effect_of_nulls(leaf)
            done += delivery.rows + len(delivery.failures)
            advance(done, done)

    bad = sum(one.rows for one in damage)
    if as_json:
        errors = list(map(asdict, damage))
        print_json({"rows": total, "bad_rows": bad, "decoded": decoded, "nulls": nulls, "errors": errors})
    else:
        _print(total, damage, decoded, nulls, effects)
    raise typer.Exit(1 if bad else 0)


def _rows_with_nulls(leaf: Column) -> list[int]:
    """Returns the rows that are null, or are lists with a null in them."""
    if isinstance(leaf, list):
        return [row for row, value in enumerate(leaf) if value is None]
    if not isinstance(leaf, pa.Array):
        return []
    rows = set() if (valid := validity(leaf)) is None else set(np.flatnonzero(~valid).tolist())
    if is_list(leaf.type):
        items, offsets = list_items(leaf)
        rows.update((offsets.searchsorted(_rows_with_nulls(simplify(items)), "right") - 1).tolist())
    return list(rows)


def _effect_of_nulls(leaf: Column) -> str:
    if not isinstance(leaf, pa.Array) or not is_numeric(leaf.type):
        return "which is None in a batch. Use .fill_null() for another value."
    if not unfit_rows(leaf):
        return "which is NaN in a batch. Use .fill_null() for another value."
    return "which a tensor of its type cannot hold. Use .fill_null(), or leave it out."


def _continues(before: LocatedFailure, failure: LocatedFailure) -> bool:
    """A read that fails gives each of its rows the very same exception."""
    return failure.cause is before.cause and failure.position == before.position + 1


def _print(
    total: int, damage: list[Damage], decoded: list[str], nulls: Counter[str], effects: dict[str, str]
) -> None:
    for one in damage:
        others = f" and the {counted(one.rows - 1, 'row')} after it" if one.rows > 1 else ""
        say(lead=f"{one.place}{others}", style="red", indent=2)
        say(f"  {one_line(one.cause)}", indent=2)
    if damage:
        say()
    for name, count in nulls.items():
        say(f"Column {quoted([name])} has a null in {counted(count, 'row')}, {effects[name]}", indent=2)
    how = f"Read {counted(total, 'row')}{f' and decoded {quoted(decoded)}' if decoded else ''}"
    if bad := sum(one.rows for one in damage):
        say(lead=f"{how}: {bad:,} bad.", style="bold red", indent=2)
    else:
        say(lead=f"{how}: none is bad.", style="bold green", indent=2)
