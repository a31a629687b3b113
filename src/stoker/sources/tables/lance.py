"""A Lance dataset at one version. A block is a range of a fragment's live rows."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.errors import ConfigError, DataError, Outage, StokerError, is_shortage, printable, warn
from stoker.core.keys import Ints, digest
from stoker.core.ranges import bounds_of
from stoker.protocols.source import Grain, Stored
from stoker.sources.tables.arrays import chained, evenly_spaced, pick, view_of, whole
from stoker.sources.tables.files import DamageError, TableSource, even_blocks, locate
from stoker.sources.tables.huggingface import features_of
from stoker.sources.tables.lance_pages import FlatColumn, flat_columns
from stoker.sources.tables.schemas import conform, unify
from stoker.sources.tables.sizes import SAMPLE_STEP, column_sizes, sampled_places
from stoker.storage import StorageOptions, call_name, display, is_remote
from stoker.storage.addresses import address_of, is_hub
from stoker.storage.failures import missing
from stoker.storage.remote.aws import is_s3
from stoker.storage.remote.host import check_lance_endpoint, pinned_hub
from stoker.storage.remote.settings import lance_options
from stoker.storage.secrets import without_secrets
from stoker.storage.shortages import patiently
from stoker.table.columns import Columns

ROW_ID, _ROW_ADDRESS = "_rowid", "_rowaddr"
#: Larger reads get fresh pages from Lance's allocator each time, and run at a third of the speed.
_BLOCK_BYTES = 4 << 20
#: In order, a read is as long as a span, and covers no more than this many blocks however few rows it takes.
_JOINED_BLOCKS = 32
_MOST_FRAGMENT_ROWS = 1 << 32
#: How Lance's store reports that a request got no answer, or none but a refusal to serve for now.
_OUTAGE = re.compile(r"error sending request|timed out|response body error|status code: (429|5\d\d)")
_MOST_OPEN_FRAGMENTS = 1024


def open_lance(
    path: Any, version: int | str | None, columns: Sequence[str] | None, options: StorageOptions
) -> LanceSource:
    if any(kind.__name__ == "LanceDataset" and hasattr(kind, "uri") for kind in type(path).__mro__):
        path, version, options = _location_of(path, version, options)
    name = call_name("read_lance", path)
    if not isinstance(path, str | os.PathLike):
        if not isinstance(path, Sequence) or len(path) != 1:
            raise ConfigError(f"{name}: it opens one dataset. Join several with stoker.concat.")
        path = path[0]
    if isinstance(version, bool) or not isinstance(version, int | np.integer | str | None):
        raise ConfigError(f"{name}: version= is a number or a tag, not {type(version).__name__}.")
    address = address_of(path)
    if not is_remote(address) and not os.path.exists(address):
        raise missing(address)
    if options.cache_dir is not None or options.cache_size is not None:
        warn(f"{name}: Lance reads through its own store, so cache_dir and cache_size have no effect.")
    return LanceSource(name, address, version, columns, options)


def _location_of(dataset: Any, version: Any, options: StorageOptions) -> tuple[str, Any, StorageOptions]:
    """Returns what opens the same rows again, as every process that reads them must."""
    if dataset.uri.startswith("memory:"):
        raise ConfigError("read_lance: this dataset is only in memory. Use from_table(dataset.to_table()).")
    if (getattr(dataset, "_default_scan_options", None) or {}).get("filter") is not None:
        raise ConfigError(
            "read_lance: this dataset was opened with a default filter, which is not applied. Open it "
            "without one, and use .filter()."
        )
    own = getattr(dataset, "_storage_options", None) or {}
    options = replace(options, storage_options={**own, **(options.storage_options or {})})
    return dataset.uri, dataset.version if version is None else version, options


def _advice_on_access(failure: str) -> str:
    """What to do about a failure that lies with the store and not with the dataset, or "" for any other."""
    if re.search(r"status code: 40[13]", failure):
        return "Access is denied. Check the credentials in storage_options or the environment."
    return "The store is out of reach. Check its endpoint, or try again." if _OUTAGE.search(failure) else ""


class LanceSource(TableSource):
    direct = False

    def __init__(
        self, name: str, address: str, version: Any, columns: Sequence[str] | None, options: StorageOptions
    ) -> None:
        self.name, self._address, self._version = name, address, version
        self._location = printable(display(address))
        self._storage, self._options = options, options.storage_options or {}
        self.release()
        if is_hub(address):
            # A missing dataset or revision is then named as such, and not as a fault of Lance's.
            pinned_hub(address, options)
        elif is_remote(address):
            check_lance_endpoint(*self._target())
        dataset = self._open_version()
        self._version = dataset.version
        with self._reading(self._location):
            fragments = dataset.get_fragments()
            counts = [fragment.count_rows() for fragment in fragments]
            described = [fragment.metadata for fragment in fragments]
            stored = dataset.scanner(blob_handling="all_binary").projected_schema.with_metadata(
                dataset.schema.metadata or {}
            )
            self._stable_ids = dataset.has_stable_row_ids
        if max(counts, default=0) > _MOST_FRAGMENT_ROWS:
            raise DataError(
                f"{self._location}: a fragment claims {max(counts):,} rows, and Lance can address at most "
                f"{_MOST_FRAGMENT_ROWS:,}. Its manifest is damaged. Copy or write the dataset again."
            )
        if columns is not None:
            stored = stored.append(pa.field(ROW_ID, pa.int64()))
        schemas = [(self._location, stored)]
        self.features = features_of(unify(schemas, columns, name), schemas)
        self.schema, self.classes = self.features.schema, self.features.classes
        self.notes = self.features.notes()
        self._ids = np.array(
            [one.id for one, count in zip(described, counts, strict=True) if count], np.int64
        )
        self._counts = np.array([count for count in counts if count], np.int64)
        self._intact = [one.physical_rows == n for one, n in zip(described, counts, strict=True) if n]
        self._file_row_bytes = np.array([_file_row_bytes(one) for one in described])[np.flatnonzero(counts)]
        self._fragment_starts = bounds_of(self._counts)
        # Data files and deletion files have random names, which a copy of the dataset keeps.
        self.fingerprint = digest("lance", self._counts, *(_files_of(one) for one in described))

        self._set_sizes(column_sizes(self.features, {}, self.schema.names, len(self._ids), self._sample))
        blocks = [even_blocks(count, _BLOCK_BYTES / self.row_bytes) for count in self._counts.tolist()]
        self.blocks = np.concatenate([np.zeros(0, np.int64), *blocks])
        self._block_starts = bounds_of(self.blocks)
        firsts = np.searchsorted(self._block_starts, self._fragment_starts)
        runs = [np.arange(first, stop, _JOINED_BLOCKS) for first, stop in pairwise(firsts)]
        self._joined = np.concatenate([*runs, firsts[-1:]])
        self._flat: set[str] = set()
        # Damage is reported when its rows are read.
        with suppress(DataError), self._reading(self._location):
            self._flat = set(self._fragment(0)[1]) if blocks else set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_dataset": None, "_fragments": {}}

    def release(self) -> None:
        self._dataset: Any = None
        self._fragments: dict[int, tuple[Any, dict[str, FlatColumn]]] = {}

    def _target(self) -> tuple[str, dict[str, str]]:
        """Returns the address and the options that Lance's own store takes."""
        if is_hub(self._address):
            return pinned_hub(self._address, self._storage).for_lance(self._address)
        address = display(self._address) if is_s3(self._address) else self._address
        return address, lance_options(self._address, self._options)

    def _open(self, version: Any) -> Any:
        try:
            import lance
        except ImportError as error:
            raise ConfigError(
                f'{self.name} needs Lance. Install it with: pip install "stoker[lance]"'
            ) from error
        address, options = self._target()
        return lance.dataset(
            address, version=version, storage_options=options or None, metadata_cache_size_bytes=32 << 20
        )

    def _open_version(self) -> Any:
        try:
            self._dataset = self._open(
                int(self._version) if isinstance(self._version, np.integer) else self._version
            )
        except StokerError:
            raise
        except Exception as error:
            cause = self._cause(error)
            if is_remote(self._address) and (advice := _advice_on_access(str(error))):
                raise DataError(f"{self.name}: it cannot be opened ({cause}). {advice}") from None
            if self._version is not None:
                with self._reading(self._location):
                    latest = self._open(None).version
                raise ConfigError(
                    f"{self.name}: version {printable(repr(self._version))} cannot be opened ({cause}). "
                    f"The latest is {latest}."
                ) from None
            if is_remote(self._address) and re.search("not found|status code: 404", cause.lower()):
                raise FileNotFoundError(errno.ENOENT, "No Lance dataset", display(self._address)) from None
            raise DataError(
                f"{self.name}: it cannot be opened as a Lance dataset ({cause}). Name the folder that holds "
                "_versions."
            ) from None
        return self._dataset

    def _cause(self, error: BaseException) -> str:
        text = str(error)
        if is_remote(self._address):
            text = without_secrets(text, {**self._options, **self._target()[1]})
        # Lance ends its messages with places in its own source.
        return printable(re.sub(r",? (location: )?/\S+\.rs:\d+:\d+", "", text))

    @contextmanager
    def _reading(self, place: str) -> Iterator[None]:
        try:
            yield
        except (StokerError, KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:  # A panic in Lance is no Exception.
            remote = is_remote(self._address)
            # Lance's own error is not chained where it may quote credentials.
            cause = OSError(self._cause(error)) if remote else error
            if is_shortage(error):
                raise DataError(f"{place}: {self._cause(error)}") from cause
            kind = DamageError if not remote else Outage if _OUTAGE.search(str(error)) else DataError
            advice = (remote and _advice_on_access(str(error))) or (
                "Its files are damaged, out of reach, or were removed by a clean-up of old versions."
            )
            raise kind(f"{place}: Lance cannot read it ({self._cause(error)}). {advice}") from cause

    def _fragment(self, number: int) -> tuple[Any, dict[str, FlatColumn]]:
        entry = self._fragments.get(number)
        if entry is None:
            dataset = self._dataset = (
                self._dataset if self._dataset is not None else self._open(self._version)
            )
            fragment = dataset.get_fragment(int(self._ids[number]))
            flat = (
                {}
                if is_remote(self._address)
                else flat_columns(self._address, dataset, fragment, self.schema)
            )
            if len(self._fragments) >= _MOST_OPEN_FRAGMENTS:
                self._fragments = {}
            entry = self._fragments[number] = fragment, flat
        return entry

    def _scan(self, fragment: Any, start: int, count: int, names: Sequence[str]) -> Columns:
        table = fragment.scanner(
            columns=[name for name in names if name not in (ROW_ID, _ROW_ADDRESS)],
            offset=start,
            limit=count,
            batch_size=count,
            with_row_id=ROW_ID in names,
            with_row_address=_ROW_ADDRESS in names,
            blob_handling="all_binary",
        ).to_table()
        if table.num_rows != count:
            raise ValueError(f"{table.num_rows:,} rows came instead of {count:,}")
        stored = self.features.stored
        return {
            name: view_of(whole(table[name]), np.int64)
            if name in (ROW_ID, _ROW_ADDRESS)
            else chained([conform(chunk, stored.field(name).type) for chunk in table[name].chunks])
            for name in names
        }

    def _sample(self, number: int, names: Sequence[str]) -> Iterator[Columns]:
        count = int(self._counts[number])
        with self._reading(self._location):
            fragment = self._dataset.get_fragment(int(self._ids[number]))
            for start in evenly_spaced(max(count - SAMPLE_STEP, 0) + 1, 4).tolist():
                yield self._scan(fragment, start, min(SAMPLE_STEP, count), names)

    def block_row_bytes(self) -> NDArray[np.float64] | None:
        """Lance tells only the size of a fragment's files, so the varying columns are taken to follow it."""
        varying = list(self._varying)
        if not varying or not len(self._ids) or not self._file_row_bytes.all():
            return None
        growth = self._file_row_bytes / self._file_row_bytes[sampled_places(len(self._ids))].mean()
        share = self.bytes_per_row(varying) / self.row_bytes
        return (1 - share + share * growth)[locate(self._fragment_starts, self._block_starts[:-1])]

    def grain(self) -> Grain:
        return self._grain_of_ranges()

    def joined_blocks(self, columns: Sequence[str], *, in_order: bool) -> Ints | None:
        """Where flat vectors are most of a row, since those are read into recycled memory."""
        flat = [name for name in columns if in_order and name in self._flat]
        return (
            self._joined if flat and self.bytes_per_row(flat) >= 0.85 * self.bytes_per_row(columns) else None
        )

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        return patiently(lambda: self._read(block, rows, columns))

    def _read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        number = int(locate(self._fragment_starts, self._block_starts[block : block + 1])[0])
        start = int(self._block_starts[block] - self._fragment_starts[number] + rows[0])
        rows = rows - rows[0]
        with self._reading(f"{self._location}, fragment {self._ids[number]}"):
            fragment, flat = self._fragment(number)
            # Where nothing was deleted, a row's number gives its place in the files, and its address.
            intact = self._intact[number]
            known = {*flat, ROW_ID} if intact and not self._stable_ids else set(flat)
            scanned = [name for name in columns if name not in known]
            if not intact and len(scanned) < len(columns):
                scanned.append(_ROW_ADDRESS)
            found = self._scan(fragment, start, int(rows[-1]) + 1, scanned) if scanned else {}
            found = {name: pick(column, rows) for name, column in found.items()}
            places = rows + start
            if _ROW_ADDRESS in found:
                places = np.asarray(found[_ROW_ADDRESS]) & 0xFFFFFFFF
            for name in columns:
                if name not in found:
                    found[name] = (
                        places + (self._ids[number] << 32) if name == ROW_ID else flat[name].read(places)
                    )
        return self.features.deliver({name: found[name] for name in columns}, lambda row: None, fresh=True)

    def place(self, row: int) -> str:
        return f"{self._location}, version {self._version}, row {row}"

    def cache_key(self) -> str:
        return digest(self.fingerprint, self._location, self._version)


def _files_of(fragment: Any) -> str:
    deleted = fragment.deletion_file
    overlays = getattr(fragment, "overlays", None) or ""
    return repr((fragment.id, [file.path for file in fragment.files], deleted and deleted.id, overlays))


def _file_row_bytes(fragment: Any) -> float:
    """The bytes that a row takes in a fragment's files, or 0 where their sizes were not recorded."""
    sizes = [getattr(file, "file_size_bytes", None) for file in fragment.files]
    return sum(filter(None, sizes)) / fragment.physical_rows if all(sizes) and fragment.physical_rows else 0.0
