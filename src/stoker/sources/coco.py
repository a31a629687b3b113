"""A source whose rows are the images of a COCO annotation file, each with its annotations."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.core.buffers import read_buffers
from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, describe, printable, quoted
from stoker.core.keys import Ints, digest
from stoker.protocols.notes import ColumnNotes
from stoker.protocols.source import Stored
from stoker.sources.coco_index import coco_index
from stoker.sources.folder import FolderSource
from stoker.sources.folder_classes import LabelledFiles
from stoker.sources.folder_metadata import Metadata
from stoker.storage import File, Index, Listing, StorageOptions, display, is_remote
from stoker.storage.addresses import inside
from stoker.storage.archives import locate
from stoker.storage.names import each_name, pack_names
from stoker.table.flat import Flat

_PER_BOX = ("boxes", "labels", "iscrowd", "keypoints", "masks")
#: Each has the name of the option of `map_image` that moves it.
_ON_PIXELS = ("boxes", "keypoints", "masks")
#: `classes` has an entry for every number up to the highest id, so there are none where ids are hashes.
_MOST_CLASSES = 100_000
#: pycocotools draws a polygon's edges point by point, however far outside the image they lead.
_FARTHEST = 1e6


class CocoSource(FolderSource):
    def __init__(
        self,
        name: str,
        annotations: File,
        folder: str,
        options: StorageOptions,
        columns: Sequence[str] | None,
        *,
        masks: bool,
    ) -> None:
        if masks:
            _mask_tools()
        index = coco_index(annotations, masks=masks)
        described: dict[str, Any] = _columns(index)
        sizes = {column: values.nbytes / len(values) for column, values in described.items()}
        self._bounds, self._shapes = index["bounds"], index["sizes"]
        self._outlines, self._outline_bounds = index["outlines"], index["outline_bounds"]
        if masks:
            if not self._outlines:
                raise ConfigError(f"{name}: no annotation has a segmentation. Leave out masks=True.")
            # This gives only the type. `read` draws them.
            described["masks"] = pa.nulls(0, pa.list_(pa.list_(pa.list_(pa.uint8()))))
            sizes["masks"] = float(np.mean(np.diff(self._bounds) * self._shapes.prod(1)))
        metadata = Metadata(described, sizes, annotations.cache_key, ())
        files = LabelledFiles(_listing(folder, index["names"], options))
        try:
            super().__init__(name, files, "image", columns, metadata)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{name}: its images are not in {quoted([display(folder)])}. The second argument must be the "
                f"folder that holds {quoted(index['names'][:1])}."
            ) from error

        if 0 <= min(names := dict(index["classes"]), default=-1) <= max(names, default=0) < _MOST_CLASSES:
            self.classes = [names.get(number, "N/A") for number in range(max(names) + 1)]
        self.notes = {
            column: ColumnNotes(per_box=True, moved_by=column if column in _ON_PIXELS else None)
            for column in _PER_BOX
            if column in self.schema.names
        }
        self.fingerprint = digest(self.fingerprint, self._bounds)
        if index["strays"]:
            assumed = f'{index["strays"]:,} annotation(s) belong to no entry of "images", and are left out.'
            self.doubts = (Doubt(annotations.location, assumed, "Add those images, or remove them."),)

    def read(self, block: int, rows: Ints, columns: Sequence[str]) -> Stored:
        stored = super().read(block, rows, [column for column in columns if column != "masks"])
        if "masks" not in columns:
            return stored
        masks: list[Any] = [None] * len(rows)
        for at, row in enumerate(rows.tolist()):
            try:
                masks[at] = self._masks(row)
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                cause = f"a segmentation cannot be drawn ({printable(describe(error))})"
                stored.faults[at] = DataError(f'{cause}. Correct it, or pass the loader on_error="skip".')
        every = {**stored.columns, "masks": masks}
        return Stored({column: every[column] for column in columns}, stored.faults)

    def _masks(self, row: int) -> NDArray[np.uint8]:
        """Draws a row's masks as pycocotools' `annToMask` does."""
        (first, last), (height, width) = self._bounds[row : row + 2].tolist(), self._shapes[row].tolist()
        if min(height, width) < 1:
            raise ValueError("the image's entry has no height and width")
        masks = read_buffers.empty((last - first, height, width), np.uint8)
        for mask, number in zip(masks, range(first, last), strict=True):
            start, stop = self._outline_bounds[number : number + 2]
            mask[:] = _drawn(json.loads(self._outlines[start:stop] or b"[]"), height, width)
        return masks


def _drawn(outline: Any, height: int, width: int) -> Any:
    tools = _mask_tools()
    if isinstance(outline, list):
        # pycocotools would take four numbers for a box, and refuses fewer.
        if not (polygons := [polygon for polygon in outline if len(polygon) >= 6]):
            return 0
        if not all(abs(number) < _FARTHEST for polygon in polygons for number in polygon):
            raise ValueError("a polygon lies far outside the image")
        return tools.decode(tools.merge(tools.frPyObjects(polygons, height, width)))
    if outline["size"] != [height, width]:
        raise ValueError(f"its size is {outline['size']}, and its image's {[height, width]}")
    if isinstance(outline["counts"], list):
        if sum(outline["counts"]) != height * width:
            raise ValueError("its runs do not add up to the image's pixels")
        outline = tools.frPyObjects(outline, height, width)
    return tools.decode(outline)


def _mask_tools() -> Any:
    try:
        from pycocotools import mask
    except ImportError:
        raise ConfigError(
            "read_coco: masks=True needs pycocotools. Run pip install 'stoker[coco]'."
        ) from None
    return mask


def _listing(folder: str, names: list[str], options: StorageOptions) -> Listing:
    """The file names the images, so their folder is not listed."""
    if ".zip" in folder.lower():
        locate(folder, options)  # the options then know the archive
    relative = _packed(names)
    addresses = pack_names(inside(folder, name.replace("\\", "/")) for name in each_name(relative))
    return Listing("", addresses, relative, options, is_remote(folder))


def _packed(values: list[Any]) -> pa.LargeBinaryArray:
    """Returns values as UTF-8, whatever the locale. JSON can hold half a character, which UTF-8 cannot."""
    return pack_names(os.fsdecode(str(value).encode(errors="replace")) for value in values)


def _columns(index: Index) -> dict[str, pa.Array]:
    ids = index["image_ids"]
    are_numbers = all(isinstance(one, int | float) and abs(one) < 2**63 and not one % 1 for one in ids)
    columns = {
        "image_id": Flat(np.array(ids, np.int64)).arrow()
        if are_numbers
        else _packed(ids).view(pa.large_string())
    }
    columns |= {name: Flat(index[name], index["bounds"]).arrow() for name in _PER_BOX if name in index}
    if index["captions"]:
        bounds = Flat(index["caption_bounds"]).arrow()
        columns["captions"] = pa.LargeListArray.from_arrays(
            bounds, _packed(index["captions"]).view(pa.large_string())
        )
    return columns
