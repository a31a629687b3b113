"""Detection data in COCO's format: copies of the caller's COCO images, or photos with generated boxes."""

from __future__ import annotations

import io
import json
from pathlib import Path

import numpy as np

from benchmarks.data import photos
from benchmarks.data.folder import made
from benchmarks.harness.workload import Data, Settings

#: Row n is a copy of original `n % ORIGINALS`, so that each is seen often enough to compare random crops.
ORIGINALS = 50
#: An original's JPEG, and its annotations.
Sample = tuple[bytes, list[dict]]


def annotated(settings: Settings) -> Data:
    rows = settings.rows(1200, 400)
    if settings.coco:
        path, source = (
            made(settings, "photos-coco", _write_real, settings.coco, rows),
            "COCO images with their boxes",
        )
    else:
        files, label = photos.originals(settings, ORIGINALS)
        path = made(settings, "photos-coco", _write_generated, files, rows)
        source = f"{label}, resized to 640, with generated boxes"
    return Data(path, rows, f"{rows:,} JPEG files, from {source}", settings.cores)


def _write_real(folder: Path, coco: Path, rows: int) -> None:
    document = json.loads((coco / "annotations" / "instances_train2017.json").read_text())
    samples = [
        (
            (coco / "train2017" / image["file_name"]).read_bytes(),
            [one for one in document["annotations"] if one["image_id"] == image["id"]],
        )
        for image in document["images"][:ORIGINALS]
    ]
    _write(folder, samples, rows)


def _write_generated(folder: Path, files: list[Path], rows: int) -> None:
    from PIL import Image, ImageOps

    rng, samples = np.random.default_rng(0), []
    for file in files:
        photo = ImageOps.contain(Image.open(file).convert("RGB"), (640, 640))
        photo.save(jpeg := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        sides = rng.uniform(0.03, 0.6, (rng.integers(1, 15), 2))
        boxes = np.hstack([rng.uniform(0, 1 - sides), sides]) * (photo.size * 2)
        objects = [{"bbox": box, "category_id": int(rng.integers(1, 91))} for box in boxes.round(2).tolist()]
        samples.append((jpeg.getvalue(), objects))
    _write(folder, samples, rows)


def _write(folder: Path, samples: list[Sample], rows: int) -> None:
    (folder / "images").mkdir()
    images, annotations = [], []
    for row in range(rows):
        jpeg, objects = samples[row % ORIGINALS % len(samples)]
        (folder / "images" / f"{row:06}.jpg").write_bytes(photos.numbered(jpeg, row))
        images.append({"id": row, "file_name": f"{row:06}.jpg"})
        annotations += [
            {"image_id": row, "bbox": one["bbox"], "category_id": one["category_id"]} for one in objects
        ]
    (folder / "instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
