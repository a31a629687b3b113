"""Shards as other programs write them."""

import io
import struct
import tarfile

from tfrecord import TFRecordWriter

RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)


def tar_bytes(members, form=tarfile.GNU_FORMAT):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def tfrecord_bytes(messages):
    parts = []
    for message in messages:
        length = struct.pack("<Q", len(message))
        parts += [length, TFRecordWriter.masked_crc(length), message, TFRecordWriter.masked_crc(message)]
    return b"".join(parts)


def recordio_bytes(records):
    """(labels, image) pairs, split wherever an aligned word is the magic number, as dmlc-core does."""
    out = b""
    for number, (label, image) in enumerate(records):
        many = label if isinstance(label, list) else []
        data = struct.pack(f"<IfQQ{len(many)}f", len(many), 0 if many else label, number, 0, *many) + image
        cuts = [at for at in range(0, len(data), 4) if data[at : at + 4] == RECORDIO_MAGIC]
        parts = [data[a + 4 : b] for a, b in zip([-4, *cuts], [*cuts, len(data)], strict=True)]
        flags = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
        for flag, part in zip(flags, parts, strict=True):
            out += RECORDIO_MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
    return out
