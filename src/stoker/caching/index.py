"""Which rows a cache holds and where, as its journals tell, and the reading of their records."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.caching import journal
from stoker.caching.forms import Encoded
from stoker.caching.journal import DROPPED, ENTRY, Writer
from stoker.core.errors import printable, warn
from stoker.core.keys import Ints
from stoker.core.ranges import bounds_of
from stoker.storage import local
from stoker.storage.binary import allocate

#: A row's form and file are numbered in the order that this process met them. Form 0 is a missing row.
_PLACE = np.dtype([("start", "i8"), ("size", "u4"), ("checksum", "u4"), ("form", "u4"), ("file", "u4")])
_READ_AT_ONCE = ENTRY.itemsize << 17


@dataclass
class _Journal:
    number: int
    read: int = 0
    #: The last entry read. A journal that no longer has it there was deleted and begun again.
    last: bytes = b""


class Index:
    """Shared by all threads and loaders of one dataset."""

    def __init__(self, writer: Writer, count: int) -> None:
        self.writer, self._folder = writer, writer.folder
        self._places = np.zeros(count, _PLACE)
        self._journals: dict[str, _Journal] = {}
        self._forms = ["", ""]
        self._form_numbers = {DROPPED: DROPPED}
        self._lock = threading.Lock()
        self._held = self._bytes = 0
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.writer, len(self._places))

    @property
    def is_full(self) -> bool:
        return self._held == len(self._places)

    @property
    def row_bytes(self) -> float:
        return self._bytes / max(self._held, 1)

    def holds(self, rows: Ints) -> NDArray[np.bool_]:
        return self._places["form"][rows] > 0

    def refresh(self) -> None:
        """Takes in what any writer has added, and forgets what has been deleted."""
        with self._lock:
            try:
                names = {path.stem for path in self._folder.glob("*.journal")}
            except OSError:
                names = set()
            # Later entries win, and this machine puts its repairs in its own journal.
            own = journal.machine()
            for name in sorted(names | set(self._journals), key=lambda name: (name == own, name)):
                known = self._journals.setdefault(name, _Journal(len(self._journals)))
                try:
                    self._follow(self._folder / f"{name}.journal", known)
                except OSError:
                    self._start_over(known)

    def _follow(self, path: Path, known: _Journal) -> None:
        with open(path, "rb") as file:
            file.seek(known.read - len(known.last))
            if file.read(len(known.last)) != known.last:
                self._start_over(known)
                file.seek(0)
            while (ahead := os.fstat(file.fileno()).st_size - known.read) >= ENTRY.itemsize:
                data = file.read(min(ahead - ahead % ENTRY.itemsize, _READ_AT_ONCE))
                if not data or len(data) % ENTRY.itemsize:
                    return
                self._enter(*journal.sound_entries(self.writer.key, data), known.number)
                known.read, known.last = known.read + len(data), data[-ENTRY.itemsize :]

    def _start_over(self, known: _Journal) -> None:
        if known.read:
            self._forget(np.flatnonzero(self._places["file"] == known.number))
            known.read, known.last = 0, b""

    def _enter(self, rows: Ints, entries: NDArray[Any], file: int) -> None:
        numbers, which = np.unique(entries["form"], return_inverse=True)
        forms = np.array([self._form(number) for number in numbers.tolist()], np.uint32)[which]
        usable = np.flatnonzero((forms > 0) & (rows < len(self._places)))[::-1]
        rows, latest = np.unique(rows[usable], return_index=True)
        chosen = usable[latest]
        places = np.empty(len(rows), _PLACE)
        for name in ("start", "size", "checksum"):
            places[name] = entries[name][chosen]
        places["form"], places["file"] = forms[chosen], file
        self._put(rows, places)

    def _put(self, rows: Ints, places: NDArray[Any]) -> None:
        before = self._places[rows]
        self._places[rows] = places
        self._held += int(np.count_nonzero(places["form"])) - int(np.count_nonzero(before["form"]))
        self._bytes += int(places["size"].sum()) - int(before["size"].sum())

    def _forget(self, rows: Ints) -> None:
        self._put(rows, np.zeros(len(rows), _PLACE))

    def _form(self, number: int) -> int:
        if number not in self._form_numbers:
            with contextlib.suppress(OSError, ValueError):
                form = journal.form_path(self._folder, number).read_text("ascii")
                if journal.form_number(form) == number:
                    self._form_numbers[number] = len(self._forms)
                    self._forms.append(form)
        return self._form_numbers.get(number, 0)

    def read(self, rows: Ints, slots: Ints) -> tuple[list[Encoded], NDArray[np.bool_]]:
        """The records of the rows at `slots`, and which of those are missing. A dropped row is in neither."""
        with self._lock:
            places, names = self._places[rows], list(self._journals)
        missing = places["form"] == 0
        stored = np.flatnonzero(places["form"] > DROPPED)
        if not len(stored):
            return [], missing
        stored = stored[np.argsort(places["file"][stored], kind="stable")]
        places = places[stored]
        offsets = bounds_of(places["size"])
        data = allocate(int(offsets[-1]))
        files, firsts = np.unique(places["file"], return_index=True)
        sound = np.empty(len(places), bool)
        for file, first, stop in zip(files, firsts, [*firsts[1:], len(places)], strict=True):
            out = data[offsets[first] : offsets[stop]]
            sound[first:stop] = _fill(self._folder / f"{names[file]}.rows", places[first:stop], out)
        sound &= journal.checksums(self.writer.key, rows[stored], data, offsets) == places["checksum"]
        if not sound.all():
            missing[stored[~sound]] = True
            self._give_up(rows[stored[~sound]])
        parts = []
        for form in np.unique(places["form"][sound]).tolist():
            alike = sound & (places["form"] == form)
            parts.append(Encoded(self._forms[form], data, offsets[:-1][alike], slots[stored[alike]]))
        return parts, missing

    def _give_up(self, rows: Ints) -> None:
        with self._lock:
            self._forget(np.unique(rows))
            warned, self._warned = self._warned, True
        self.refresh()
        if not warned:
            warn(
                f"rows of the cache in {printable(self._folder)} were deleted or damaged. They are computed "
                "again."
            )


def _fill(path: Path, places: NDArray[Any], out: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Reads records, and tells which of them the file is long enough for."""
    starts, sizes = np.ascontiguousarray(places["start"]), places["size"].astype(np.int64)
    try:
        length = path.stat().st_size
    except OSError:
        length = -1
    # The outcome is of no use for a file that grows. Checksums tell instead.
    local.kernel.read_ranges(os.fsencode(path), int((starts + sizes).max()), 0, starts, sizes, out)
    return starts + sizes <= length
