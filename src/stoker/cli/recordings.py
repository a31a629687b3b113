"""Tells the commands which columns hold sounds or videos, and decodes those whole for `check`."""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.media.files import kind_of
from stoker.protocols.transform import Context
from stoker.references import referring
from stoker.sources.suffixes import VIDEO_SUFFIXES
from stoker.transforms.recordings import MapRecordings, Place

#: A long sound is checked so many samples at a time.
_SAMPLES_AT_ONCE = 1 << 22


def recording_kind(reader: str, column: str, example: Any) -> str | None:
    """Returns "audio" or "video" for a column of such files, given the format and one of its values."""
    if (reader, column) in (("audio", "audio"), ("videos", "video")):
        return column
    if isinstance(example, dict) and set(example) == {"bytes", "path"}:
        is_named_video = example["bytes"] is None and str(example["path"]).lower().endswith(VIDEO_SUFFIXES)
        return "video" if is_named_video else recording_kind(reader, column, example["bytes"])
    # The same containers hold either, so a column's name counts for more than the first bytes.
    return (kind := kind_of(example)) and ("audio" if column == "audio" else kind)


def decoding_whole(node: Node, column: str, kind: str) -> Node:
    """Returns a node that fails the rows whose file in `column` is damaged anywhere."""
    step = _DecodeWhole("decoding", column)
    step.kind = kind
    return Step(referring(node, step) if kind == "video" else node, step)


class _DecodeWhole(MapRecordings):
    def decode(self, value: Any, times: dict[str, float], context: Context, row: int, place: Place) -> None:
        place((0,), np.uint8)
        # In shards of FLAC and MP3 files, each row has one or the other.
        if value is None:
            return
        if self.kind == "video":
            from stoker.media.clips import decode_all

            return decode_all(self.file_in(value))
        from stoker.media.sounds import open_sound

        with open_sound(self.file_in(value)) as sound:
            for start in range(0, sound.length, _SAMPLES_AT_ONCE):
                sound.read(start, min(start + _SAMPLES_AT_ONCE, sound.length))
