"""Opens one track of a file with FFmpeg, through PyAV."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import av

from stoker.core.errors import DataError, printable
from stoker.media.files import REPLACE, Media, checked_seconds, damaged, reading

#: Twice a frame of 8K video.
MOST_PIXELS = 1 << 26

#: Playlists are left out, since they would have FFmpeg open the files and addresses that they name.
_CONTAINERS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,ivf,mxf,gif,h264,hevc,m4v,"
    "yuv4mpegpipe,mp3,aac,ac3,eac3,amr,wav,w64,flac,aiff,au,caf,nistsphere,wv,ape",
    "protocol_whitelist": "none",
}
#: Opening decodes the first frames to learn what an MP4 file's header has told already.
_QUICK_OPEN = {"skip_frame": "all", "probesize": "32"}
_MATROSKA_SEGMENT = re.compile(rb"\x1aE\xdf\xa3.{1,64}?\x18\x53\x80\x67\x01(.{7})", re.DOTALL)


@contextlib.contextmanager
def open_track(media: Media, kind: str) -> Iterator[Any]:
    """Gives the file's first "audio" or "video" stream. FFmpeg's errors leave the block as `DataError`."""
    with reading(media) as (reader, head, size):
        options = {"max_pixels": str(MOST_PIXELS)}
        options |= _QUICK_OPEN if kind == "video" and head[4:8] == b"ftyp" else {}
        try:
            with av.open(
                reader, "r", options=options, container_options=_CONTAINERS, metadata_errors="replace"
            ) as container:
                stream = _chosen(container, kind)
                if (claimed := _claimed_size(stream, head, size)) > size:
                    raise damaged(f"it has {size:,} of its {claimed:,} bytes")
                checked_seconds(header_seconds(stream) or 0)
                yield stream
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise DataError(
                f"the file is damaged, cut short or in no {kind} format that is read "
                f"({printable(error.strerror)}). {REPLACE}"
            ) from error


def _chosen(container: Any, kind: str) -> Any:
    is_cover = av.stream.Disposition.attached_pic
    stream = next(
        (one for one in container.streams if one.type == kind and is_cover not in one.disposition), None
    )
    if stream is None:
        raise DataError(f"the file has no {kind} track. {REPLACE}")
    if (codec := stream.codec_context) is None:
        raise DataError(f"FFmpeg has no decoder for the file's {kind} track. {REPLACE}")
    if kind == "video" and codec.width * codec.height > MOST_PIXELS:
        raise damaged(f"it claims frames of {codec.width:,} by {codec.height:,} pixels")
    for other in container.streams:
        if other.index != stream.index:
            other.discard = av.stream.Discard.all
    # Rows already keep every core busy.
    codec.thread_count = 1
    codec.options = {"max_pixels": str(MOST_PIXELS)}
    return stream


def _claimed_size(stream: Any, head: bytes, size: int) -> int:
    """Returns the least size that the header gives the file. FFmpeg plays what is left without a word."""
    if segment := _MATROSKA_SEGMENT.match(head):
        is_unknown = segment[1] == b"\xff" * 7
        return 0 if is_unknown else segment.end() + int.from_bytes(segment[1], "big")
    if head[:4] == b"RIFF" and head[8:12] == b"AVI " and head[4:8] != b"\xff" * 4:
        return int.from_bytes(head[4:8], "little")
    if stream.container.format.name == "mpegts":
        # It states no length, but is made of packets of one size. Blu-ray's have four bytes before each.
        for packet, sync in ((188, 0), (192, 4)):
            if set(head[sync::packet]) == {0x47}:
                return size + -size % packet
    entries = stream.index_entries
    return entries[-1].pos + entries[-1].size if is_mp4(stream) and len(entries) else 0


def is_mp4(stream: Any) -> bool:
    return stream.container.format.name.startswith("mov,")


def header_seconds(stream: Any) -> float | None:
    """Returns how long the header says that a track lasts, if it says."""
    container = stream.container
    if not container.format.name.startswith("matroska"):
        if stream.duration:
            return float(stream.duration * stream.time_base)
        return container.duration and container.duration / av.time_base
    # Matroska gives the time at which a track ends, which is not its length if it starts late.
    end = (container.duration or 0) / av.time_base
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        end = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    return max(end - float((stream.start_time or 0) * stream.time_base), 0) or None


def packets_of(stream: Any) -> Iterator[Any]:
    """Yields a track's packets from where the file stands, without the empty one that ends them."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


def seconds_of(media: Media, kind: str) -> float:
    """Returns a track's duration from its header, or else from its packets, without decoding."""
    with open_track(media, kind) as stream:
        # Raw AAC states no length, and FFmpeg's guess from the first frames can be out by a third.
        if stream.container.format.name != "aac" and (seconds := header_seconds(stream)):
            return seconds
        return float(sum(packet.duration or 0 for packet in packets_of(stream)) * stream.time_base)
