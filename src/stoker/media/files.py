"""Hands the bytes of a sound or a video to a library, and words what is wrong with them.

A cut is noticed by the size or length that MP4, Matroska, AVI, WAV, AIFF, FLAC and SPHERE files state, and by
an MP3's Xing, Info or VBRI header. MPEG-TS and sound in Ogg hide a cut that falls exactly between two packets
or pages. Any other file that is cut passes for a shorter recording, unless FFmpeg rejects its last frame.
"""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

from stoker.core.errors import DataError
from stoker.storage.downloads import is_lfs_pointer, is_web_page
from stoker.storage.file import File, FileReader

#: A whole file in memory, or a reference to one, of which only the needed bytes are read.
Media = bytes | File

REPLACE = 'Replace or remove the file, or pass the loader on_error="skip".'
#: No recording is longer than a week, so a header that says so is wrong.
LONGEST_SECONDS = 7 * 24 * 3600

_BLOCK = 128 << 10
_MOST_BLOCKS_AT_ONCE, _MOST_BLOCKS_KEPT = 32, 64
_START = re.compile(
    rb"(?P<audio>RIFF....WAVE|RF64|fLaC|OggS|ID3[\2-\4]|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]|NIST_1A"
    rb"|FORM....AIF[FC]|....ftypM4[AB] )"
    rb"|(?P<video>....ftyp(?!avi[fs]|hei[cxms]|m[is]f1)|....(moov|mdat|wide)"
    rb"|\x1aE\xdf\xa3|RIFF....AVI |FLV\1)",
    re.DOTALL,
)


def kind_of(value: object) -> str | None:
    """Returns "audio" or "video" if a value's first bytes are those of such a file."""
    # An id or a hash may begin as an MP3 frame does.
    match = isinstance(value, bytes) and len(value) > 64 and _START.match(value)
    return match.lastgroup if match else None


def damaged(cause: str) -> DataError:
    return DataError(f"the file is damaged or cut short ({cause}). {REPLACE}")


def checked_seconds(seconds: float) -> float:
    if not 0 <= seconds <= LONGEST_SECONDS:
        raise damaged(f"it claims to last {seconds / 3600:,.0f} hours")
    return seconds


@contextlib.contextmanager
def reading(media: Media) -> Iterator[tuple[Any, bytes, int]]:
    """Gives a file object, the file's first bytes and its size. A failed read is raised on leaving."""
    reader: Any = _BlockReader(media) if isinstance(media, File) else io.BytesIO(media)
    try:
        head = reader.read(1024)
        if not head:
            raise DataError(f"the file is empty. {REPLACE}")
        if is_web_page(head):
            raise DataError(f"the file is an HTML page: perhaps a download failed. {REPLACE}")
        if is_lfs_pointer(head):
            raise DataError("the file is a Git LFS pointer, not the recording itself. Run `git lfs pull`.")
        size = reader.seek(0, io.SEEK_END)
        reader.seek(0)
        yield reader, head, size
    finally:
        if failure := getattr(reader, "failure", None):
            raise failure


class _BlockReader(FileReader):
    """Fetches blocks as they are first touched, and more at once the longer reads go on in order.

    A library would take an exception for damage, or hide it. So it sees the file end, and the exception is
    kept in `failure`.
    """

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.failure: BaseException | None = None
        self._blocks: dict[int, bytes] = {}
        self._next = self._in_order = 0

    def read(self, size: int | None = -1) -> bytes:
        left = self._file.size - self._position
        left, parts = left if size is None or size < 0 else min(size, left), []
        while left > 0 and not self.failure:
            number, skip = divmod(self._position, _BLOCK)
            parts.append(part := self._block(number)[skip : skip + left])
            self._position += len(part)
            left -= len(part)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            in_order = self._in_order if number == self._next else 0
            count = min(1 + in_order // 2, _MOST_BLOCKS_AT_ONCE)
            self._next, self._in_order = number + count, in_order + count
            try:
                data = self._file.read(number * _BLOCK, count * _BLOCK)
            except BaseException as error:
                self.failure = error
                return b""
            for old in list(self._blocks)[:-_MOST_BLOCKS_KEPT]:
                del self._blocks[old]
            for at in range(0, len(data), _BLOCK):
                self._blocks[number + at // _BLOCK] = data[at : at + _BLOCK]
        return self._blocks[number]
