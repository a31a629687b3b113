"""Parses a COCO annotation file into a few arrays, which are kept so that it is parsed only once."""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, DataError, describe, printable, quoted
from stoker.core.ranges import bounds_of
from stoker.sources.contents import Contents, codec_of
from stoker.storage import File, Index, cached_index

_VERSION = 1


def coco_index(file: File, *, masks: bool) -> Index:
    """Returns the images in the file's order, and their annotations end to end in that order.

    By image, it has `names`, `image_ids`, `sizes` (0 where not given) and `bounds`. By annotation, it has
    `boxes`, `labels` and `iscrowd`, and where they exist `keypoints` and the JSON of the `outlines`.
    """
    return cached_index("coco", _VERSION, file, lambda: _index(file, masks), masks)


def _index(file: File, masks: bool) -> Index:
    document = _document(file, masks)
    images, annotations = document["images"], document.get("annotations") or []
    try:
        ids, names = [one["id"] for one in images], [str(one["file_name"]) for one in images]
        rows = {image: row for row, image in enumerate(ids)}
        if len(rows) < len(ids):
            twice = next(image for row, image in enumerate(ids) if rows[image] != row)
            raise DataError(f"{file.location}: several images have the id {twice!r}. Give each its own.")
        owned = sorted(
            (one for one in annotations if one["image_id"] in rows), key=lambda a: rows[a["image_id"]]
        )
        captions, objects = ([one for one in owned if _is_caption(one) == kind] for kind in (True, False))
        index = {
            "names": names,
            "image_ids": ids,
            "sizes": np.array([(one.get("height") or 0, one.get("width") or 0) for one in images], np.int64),
            "classes": [
                (int(one["id"]), str(one.get("name") or "")) for one in document.get("categories", ())
            ],
            "strays": len(annotations) - len(owned),
            "captions": [str(one["caption"]) for one in captions],
            **_objects(file, objects),
        }
        for name, some in (("bounds", objects), ("caption_bounds", captions)):
            owners = np.array([rows[one["image_id"]] for one in some], np.int64)
            index[name] = bounds_of(np.bincount(owners, minlength=len(ids)))
    except KeyError as error:
        raise DataError(
            f"{file.location}: an entry has no {quoted(error.args)}. In COCO's format, an image has an id "
            "and a file_name, and an annotation has an image_id and either a caption, or a bbox and a "
            "category_id. For another layout, use read_json with field=."
        ) from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(
            f"{file.location}: a value is not of the type that COCO's format gives it "
            f"({printable(describe(error))}). Look at the file with read_json and field=."
        ) from error
    return index


def _document(file: File, masks: bool) -> dict[str, Any]:
    def compact(entry: dict[str, Any]) -> dict[str, Any]:
        """Polygons are most of a file, and take ten times their text as Python's numbers."""
        if "segmentation" in entry:
            outline = entry.pop("segmentation")
            entry["outline"] = (
                json.dumps(outline, separators=(",", ":")).encode() if masks and outline else b""
            )
        return entry

    try:
        text = Contents(file, codec_of(file.read(0, 16))).head(sys.maxsize)
        document = json.loads(text, object_hook=compact)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{file.location}: it is not a whole JSON document ({printable(describe(error))}). Name COCO's "
            'annotation file, such as "instances_train2017.json", or download it again.'
        ) from error
    if (
        not isinstance(document, dict)
        or not isinstance(document.get("images"), list)
        or not document["images"]
    ):
        raise ConfigError(
            f'{file.location}: it has no list of "images", so it is no COCO annotation file. For other JSON, '
            "a file of results among them, use read_json."
        )
    return document


def _is_caption(annotation: dict[str, Any]) -> bool:
    return "caption" in annotation and "bbox" not in annotation


def _objects(file: File, objects: list[dict[str, Any]]) -> Index:
    for one in objects:
        if not isinstance(one["bbox"], list) or len(one["bbox"]) != 4 or len(one.get("keypoints") or ()) % 3:
            raise DataError(
                f"{file.location}: annotation {one.get('id')!r} of image {one['image_id']!r} must have a "
                "bbox of 4 numbers, and 3 numbers for each key point. Correct or remove it."
            )
    boxes = np.array([one["bbox"] for one in objects], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    outlines = [one.get("outline", b"") for one in objects]
    index: Index = {
        "boxes": boxes.astype(np.float32),
        "labels": np.array([one["category_id"] for one in objects], np.int64),
        "iscrowd": np.array([one.get("iscrowd") or 0 for one in objects], np.int64),
        "outlines": b"".join(outlines),
        "outline_bounds": bounds_of(np.array(list(map(len, outlines)), np.int64)),
    }
    # Categories may differ in their number of key points. The missing ones are not visible.
    if most := max((len(one.get("keypoints") or ()) for one in objects), default=0):
        points = np.zeros((len(objects), most), np.float32)
        for row, one in zip(points, objects, strict=True):
            own = one.get("keypoints") or ()
            row[: len(own)] = own
        index["keypoints"] = points.reshape(len(objects), -1, 3)
    return index
