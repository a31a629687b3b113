"""The device's half of `map_image(device=...)`: decodes a batch's JPEGs and applies their moves."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator

import torch

from stoker.core.errors import ConfigError, DataError, describe, printable, warn
from stoker.device.encoded import EncodedJpeg, Undecoded
from stoker.image.geometry import Crop, Flip, Resample
from stoker.image.pixels import fill_for, padded_positions

#: Whole images are large, so a batch is decoded in runs of about this many pixels.
_RUN_PIXELS = 64 << 20
#: These are no fault of a file, and would hit the next one too.
_DEVICE_FAILURE = re.compile("out of memory|CUDA error", re.IGNORECASE)
#: For each EXIF orientation, whether rows and columns trade places, and the axes to flip after that.
_UPRIGHT = {
    2: (False, [-1]),
    3: (False, [-2, -1]),
    4: (False, [-2]),
    5: (True, []),
    6: (True, [-1]),
    7: (True, [-2, -1]),
    8: (True, [-2]),
}


def require_decoder() -> None:
    try:
        import torchvision.io  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            "map_image(device=...) decodes with torchvision. Install it with pip install 'stoker[gpu]'."
        ) from error
    # A filter, since `catch_warnings` is not safe on the thread that decodes. Users cannot act on this one.
    warnings.filterwarnings("ignore", "The image decoding and encoding", DeprecationWarning, "torchvision")


def decode_batch(name: str, rows: Undecoded, device: torch.device) -> torch.Tensor:
    """The batch as uint8 on `device`, queued on its current stream."""
    batch = torch.empty((len(rows), *rows[0].shape), dtype=torch.uint8, device=device)
    encoded = {index: row for index, row in enumerate(rows) if isinstance(row, EncodedJpeg)}
    for index, row in enumerate(rows):
        if index not in encoded:
            batch[index] = torch.from_numpy(row)
    for run in _runs(encoded):
        _decode_into(batch, run, name)
    return batch


def _runs(rows: dict[int, EncodedJpeg]) -> Iterator[dict[int, EncodedJpeg]]:
    run: dict[int, EncodedJpeg] = {}
    pixels = 0
    for index, row in rows.items():
        run[index] = row
        pixels += row.size[0] * row.size[1]
        if pixels >= _RUN_PIXELS:
            yield run
            run, pixels = {}, 0
    if run:
        yield run


def _decode_into(batch: torch.Tensor, run: dict[int, EncodedJpeg], name: str) -> None:
    """One file that the decoder declines fails its whole call, so then each is tried alone."""
    try:
        images = _decoded(list(run.values()), batch.shape[1], batch.device)
        for (index, row), image in zip(run.items(), images, strict=True):
            batch[index] = _moved(image, row)
    except RuntimeError as error:
        if _DEVICE_FAILURE.search(str(error)):
            raise
        for index, row in run.items():
            if len(run) > 1:
                _decode_into(batch, {index: row}, name)
                continue
            warn(f"{batch.device} declined a JPEG, so the CPU decodes it ({printable(describe(error))}).")
            try:
                batch[index] = torch.from_numpy(row.stage.apply(row.stage.decoder.pixels(row.data), row.key))
            except DataError as failure:
                raise DataError(
                    f'column "{printable(name)}", row {index} of its batch: {failure}\nThis shows only in '
                    "decoding, so to skip it or to see the file's name, leave out map_image's `device`."
                ) from failure


def _decoded(rows: list[EncodedJpeg], channels: int, device: torch.device) -> list[torch.Tensor]:
    from torchvision.io import ImageReadMode, decode_jpeg

    files = [torch.frombuffer(bytearray(row.data), dtype=torch.uint8) for row in rows]
    if device.type == "cuda":
        # The decoder takes its output from this stream's memory, but writes on a stream of its own. Memory
        # that was freed here may still be read by queued kernels. It waits for its own stream as it ends.
        torch.cuda.current_stream(device).synchronize()
    return decode_jpeg(files, ImageReadMode.RGB if channels == 3 else ImageReadMode.GRAY, device)


def _moved(image: torch.Tensor, row: EncodedJpeg) -> torch.Tensor:
    if row.orientation in _UPRIGHT:
        transposes, axes = _UPRIGHT[row.orientation]
        image = image.transpose(-2, -1) if transposes else image
        image = image.flip(axes) if axes else image
    for move in row.moves:
        if isinstance(move, Flip):
            image = image.flip(move.axis)
        elif isinstance(move, Crop):
            image = _cropped(image, move)
        else:
            assert isinstance(move, Resample)
            image = _resampled(image, move)
    return image


def _cropped(image: torch.Tensor, crop: Crop) -> torch.Tensor:
    channels, height, width = image.shape
    if 0 <= crop.top <= height - crop.height and 0 <= crop.left <= width - crop.width:
        return image[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    rows, columns = (
        torch.from_numpy(padded_positions(*axis, crop.padding_mode)).to(image.device)
        for axis in ((height, crop.top, crop.height), (width, crop.left, crop.width))
    )
    fill = image.new_tensor(fill_for(crop.fill, channels))[:, None, None]
    return torch.where((rows[:, None] < 0) | (columns < 0), fill, image[:, rows[:, None], columns])


def _resampled(image: torch.Tensor, move: Resample) -> torch.Tensor:
    size = (move.height, move.width)
    if image.shape[1:] == size:
        return image
    nearest = move.interpolation == "nearest"
    # CUDA resamples with antialiasing only in floats. "nearest-exact" takes pixels' centres, as Pillow does.
    resampled = torch.nn.functional.interpolate(
        image[None].float(),
        size,
        mode="nearest-exact" if nearest else move.interpolation,
        antialias=not nearest,
    )
    return resampled[0].round_().clamp_(0, 255).to(torch.uint8)
