"""`stoker.pack`."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stoker.core.errors import ConfigError, DataError, StokerError, printable, quoted
from stoker.core.sizes import parse_bytes
from stoker.dataset import Dataset
from stoker.loader import Loader
from stoker.shard_writer.shrink import IMAGE_COLUMNS, Shrink
from stoker.sources import suffixes
from stoker.storage import display, is_remote
from stoker.storage.addresses import address_of

_BATCH = 64
_FILE_FORMATS = (
    *(suffixes.PARQUET, suffixes.ARROW, suffixes.TAR, suffixes.TFRECORD, suffixes.RECORDIO, suffixes.HDF5),
    *(suffixes.CSV, suffixes.JSONL, "txt|json|lance|zarr|np[yz]|bin|zip|7z|gz|bz2|xz|zstd?|pth?|pkl|pickle"),
    "safetensors|beton|mds|lmdb|mdb|db|sqlite3?|duckdb|orc|avro|xlsx?|mat|nc",
)
_FILE_SUFFIX = re.compile(rf"\.(?:{'|'.join(_FILE_FORMATS)}){suffixes.COMPRESSED}", re.IGNORECASE)


@dataclass(frozen=True)
class Packed:
    """What `pack` wrote."""

    path: Path
    rows: int
    shards: int
    #: The size of all shards, in bytes.
    size: int
    #: The bad rows that `on_error="skip"` left out.
    skipped: int


def pack(
    dataset: Dataset,
    dst: str | os.PathLike[str],
    *,
    shard_size: int | str = "256MiB",
    shuffle: bool = True,
    seed: int = 0,
    max_side: int | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    overwrite: bool = False,
    progress: bool | None = None,
) -> Packed:
    """Writes a dataset as WebDataset shards, which `stoker.read` opens with the same columns and classes.

    The folder holds `shard-000000.tar` and so on, an `.idx` beside each shard, and `stoker.json`, which lists
    the shards, columns and classes. Keys are running numbers. `image` is stored under the extension of its
    content and `label` as `cls`. Other columns become `name.png`, `.bin`, `.txt`, `.cls`, `.npy` or `.json`,
    and a null has no member. The same data and options give the same bytes. `max_side` writes JPEG and WebP
    at quality 95, and leaves other columns, masks among them, at their size.

    Args:
        dst: A local folder. The shards appear in it only once all are written.
        shard_size: The most that a shard holds, in bytes or as in `"1GiB"`.
        max_side: Scales larger images down to this longer side. Without it no byte changes.
        on_error: Whether a bad row stops the pack or is left out.
        overwrite: Allows a folder that is not empty, and replaces an earlier pack there.
        progress: Whether to show a progress bar; by default, only on a terminal.
    """
    from stoker.shard_writer.folder import writing_into
    from stoker.shard_writer.samples import SampleEncoder
    from stoker.sources.shards.manifest import Manifest

    if not isinstance(dataset, Dataset):
        raise ConfigError("pack takes a Dataset. Open the data first, as in pack(stoker.read(path), dst).")
    if is_remote(address := address_of(dst)):
        raise ConfigError(
            f"pack writes to a local folder, not to {printable(display(dst))}. Upload the folder afterwards."
        )
    folder, most = Path(address), parse_bytes(shard_size, "shard_size")
    if not os.fspath(dst).endswith("/"):
        _refuse_file_name(folder)
    rows = dataset if max_side is None else _shrunk(dataset, max_side)
    encoder = SampleEncoder()
    # One rank, even under torchrun: a pack holds every row.
    options: dict[str, Any] = {"output": "numpy", "rank": 0, "world_size": 1, "on_error": on_error}
    with (
        writing_into(folder, most, overwrite) as writer,
        Loader(rows, _BATCH, shuffle=shuffle, seed=seed, collate_fn=list, **options) as loader,
        _progress(len(rows), sys.stderr.isatty() if progress is None else progress) as advance,
    ):
        for batch in loader:
            for row in batch:
                writer.add(encoder.members(row))
            advance(len(batch))
        writer.finish_shard()
        if not writer.shards:
            raise DataError("pack: every row was dropped, so there is nothing to write.")
        report = loader.report()
        columns = encoder.columns(_number_types(dataset, encoder.number_columns(), options))
        classes = None if dataset.classes is None else tuple(dataset.classes)
        writer.publish(Manifest(columns, classes, writer.shards))
    shards = writer.shards.values()
    return Packed(
        folder, sum(s.rows for s in shards), len(shards), sum(s.size for s in shards), report.skipped
    )


def _refuse_file_name(folder: Path) -> None:
    """Refuses to make a folder whose name says that the user expects a file."""
    if (suffix := _FILE_SUFFIX.search(folder.name)) and not folder.is_dir():
        plain = folder.parent / (folder.name[: suffix.start()] or "shards")
        raise ConfigError(
            f"pack writes a folder of tar shards, and cannot write the {printable(suffix[0])} file "
            f"{printable(folder)}. Name a folder, such as {quoted([plain])}."
        )


def _shrunk(dataset: Dataset, max_side: int) -> Dataset:
    if isinstance(max_side, bool) or not isinstance(max_side, int) or max_side < 1:
        raise ConfigError(f"pack: max_side={quoted([max_side])} is not a number of pixels.")
    if dataset.columns is not None and not set(dataset.columns) & set(IMAGE_COLUMNS):
        raise ConfigError(
            f'pack: max_side scales the column "image", but the columns are {quoted(dataset.columns)}. '
            "Rename the one that holds the images."
        )
    return dataset.map(Shrink(max_side), merge=True)


def _number_types(
    dataset: Dataset, names: Sequence[str], options: dict[str, Any]
) -> dict[str, np.dtype[Any]]:
    """Returns the types that these columns have in a batch, which a row's Python numbers do not show."""
    if not names:
        return {}
    # Failing here would waste the whole pack, and 64 bits lose nothing.
    with (
        contextlib.suppress(StokerError),
        Loader(dataset.select(*names).fill_null(0), 1, num_workers=0, **options) as loader,
    ):
        batch: dict[str, Any] = next(iter(loader), {})
        return {name: column.dtype for name, column in batch.items() if isinstance(column, np.ndarray)}
    return {}


@contextlib.contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda rows: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("Packing", total=total)
        yield lambda rows: bar.advance(task, rows)
