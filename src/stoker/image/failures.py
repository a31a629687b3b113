"""Says why Pillow could not decode a file. It is called damaged only where the failure shows that."""

from __future__ import annotations

import re
import struct

from PIL import Image

from stoker.core.errors import DataError, describe, printable
from stoker.storage.downloads import is_lfs_pointer, is_web_page

REPLACE = 'Replace or remove the file, or pass the loader on_error="skip".'

_DAMAGE = re.compile(r"truncat|broken|corrupt|premature|not enough|checksum|missing dimensions", re.I)
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_OWN_DECODER = "Decode it in map() with {}, or convert it."
#: Formats that people keep images in: how each starts, its name, and what reads it.
_OTHER_FORMATS = (
    (rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1....(mif1)?hei[cx])", "a HEIC photo", "pillow-heif"),
    (rb"\xff\x0a|....JXL ", "a JPEG XL image", "pillow-jxl-plugin"),
    (rb".{128}DICM", "a DICOM scan", "pydicom"),
    (rb"v/1\x01", "an OpenEXR image", "OpenEXR"),
    (rb"#\?(RADIANCE|RGBE)", "a Radiance HDR image", "OpenCV"),
    (rb"\x93NUMPY", "a NumPy array", "numpy.load"),
    (rb"%PDF-", "a PDF document", "a PDF renderer"),
    (rb"\s*(<\?xml.*)?<svg", "an SVG drawing", "an SVG renderer"),
)


def failure_of(data: bytes, error: Exception) -> DataError:
    """The error for a file that Pillow took for one of its formats, and then failed on."""
    if other := _other_format(data):
        return other
    cause = printable(describe(error))
    # libwebp gives no reason, but the file states its own length.
    is_short = data[:4] == b"RIFF" and len(data) < 8 + int.from_bytes(data[4:8], "little")
    if isinstance(error, Image.DecompressionBombError):
        return DataError(f"the image is past Pillow's own limit ({cause}). Raise PIL.Image.MAX_IMAGE_PIXELS.")
    if "MAX_TEXT" in cause or "Decompressed Data Too Large" in cause:
        return DataError(
            f"the PNG has more text or a larger colour profile than Pillow allows ({cause}). Raise the "
            "limit in PIL.PngImagePlugin, or strip the file's metadata."
        )
    if is_short or isinstance(error, EOFError | struct.error | IndexError) or _DAMAGE.search(cause):
        return DataError(f"the image is damaged or cut short ({cause}). {REPLACE}")
    library = "tifffile" if _TIFF.match(data) else "another library"
    return DataError(
        f"Pillow cannot decode the image ({cause}). If the file is whole, it has bands, a depth or a "
        f"compression that Pillow lacks. {_OWN_DECODER.format(library)}"
    )


def unrecognised(data: bytes) -> DataError:
    """The error for a file in none of Pillow's formats."""
    if not data:
        return DataError(f"the file is empty. {REPLACE}")
    if is_web_page(data):
        return DataError(f"the file is an HTML page, not an image: perhaps a download failed. {REPLACE}")
    if is_lfs_pointer(data):
        return DataError("the file is a Git LFS pointer, not the image itself. Run `git lfs pull`.")
    unknown = f"the file is in no image format that Pillow reads: it starts with {data[:16]!r}. {REPLACE}"
    return _other_format(data) or DataError(unknown)


def _other_format(data: bytes) -> DataError | None:
    for start, what, library in _OTHER_FORMATS:
        if re.match(start, data[:1024], re.DOTALL):
            return DataError(
                f"the file is {what}, which Pillow does not read. {_OWN_DECODER.format(library)}"
            )
    return None
