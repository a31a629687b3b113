"""A folder of sounds or videos as a source."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.core.errors import DataError, is_outage, is_shortage
from stoker.core.keys import Ints
from stoker.protocols.source import Stored
from stoker.sources.folder import FolderSource
from stoker.sources.folder_classes import LabelledFiles
from stoker.sources.folder_metadata import Metadata
from stoker.storage import parallel_map
from stoker.storage.file import REFERENCE_BYTES


class RecordingsSource(FolderSource):
    """Adds `duration` to a folder's columns, and can give references to the files in place of their bytes."""

    def __init__(
        self,
        name: str,
        files: LabelledFiles,
        kind: str,
        columns: Sequence[str] | None,
        metadata: Metadata | None,
    ) -> None:
        """`kind` is "audio" or "video", and names the column of the files."""
        self.by_reference = kind == "video"
        own = {kind: pa.null() if self.by_reference else pa.large_binary(), "duration": pa.float64()}
        super().__init__(name, files, kind, columns, metadata, own)

    def referring(self) -> RecordingsSource:
        source = copy.copy(self)
        source.by_reference = True
        return source

    def bytes_per_row(self, columns: Sequence[str]) -> float:
        if self.by_reference and self.content in columns:
            return REFERENCE_BYTES + super().bytes_per_row([one for one in columns if one != self.content])
        return super().bytes_per_row(columns)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        refers = self.by_reference and self.content in columns
        own = ("duration", self.content) if refers else ("duration",)
        stored = super().read(block, rows, [column for column in columns if column not in own])
        found, faults = stored.columns, stored.faults
        held: Any = found.get(self.content)

        def look(index: int) -> tuple[Any, float]:
            try:
                if index not in faults:
                    media = self._listing.file(int(rows[index])) if held is None else held[index].as_py()
                    return media if refers else None, self._seconds(media) if "duration" in columns else 0
            except (DataError, OSError) as error:
                if is_shortage(error) or is_outage(error):
                    raise
                faults[index] = error
            return None, 0

        if refers or "duration" in columns:
            threads = self._listing.threads if held is None else 1
            files, seconds = zip(*parallel_map(look, range(len(rows)), threads), strict=True)
            found = {self.content: list(files), **found, "duration": np.array(seconds, np.float64)}
        return Stored({column: found[column] for column in columns}, faults)

    def _seconds(self, media: Any) -> float:
        if self.content == "video":
            from stoker.media import containers

            return containers.seconds_of(media, "video")
        from stoker.media import sounds

        return sounds.seconds_of(media)
