"""Detection with large-scale jitter, where boxes follow each step."""

from __future__ import annotations

import json
import random

import numpy as np

from benchmarks.data import coco
from benchmarks.harness.agreement import alike, as_array
from benchmarks.harness.workload import Batch, Check, Contender, Data, Epochs, Target, Workload, peer
from benchmarks.workloads.photo_jobs import MEAN, STD, torch_loader

TORCHVISION, ALBUMENTATIONS = "DataLoader, torchvision v2", "DataLoader, Albumentations"
SIZE, BATCH_SIZE = 640, 8


def _by_original(batches) -> Epochs:
    """Keeps the columns that all contenders have, and numbers each row by the photo that it copies."""
    return Epochs(
        lambda: (
            {name: batch[name] for name in ("image", "labels")}
            # The check compares the shapes of floats, and the padded length differs from batch to batch.
            | {"boxes": list(batch["boxes"]), "original": batch["image_id"] % coco.ORIGINALS}
            for batch in batches
        )
    )


def stoker_detection(data: Data):
    import stoker
    from stoker import image

    dataset = stoker.read_coco(data.path / "instances.json", data.path / "images").map_image(
        image.RandomHorizontalFlip(),
        image.ScaleJitter((SIZE, SIZE)),
        image.RandomCrop(SIZE, pad_if_needed=True),
        image.Normalize(),
        boxes="boxes",
        per_box=["labels"],
    )
    return _by_original(stoker.Loader(dataset.pad("boxes").pad("labels", value=-1), BATCH_SIZE, shuffle=True))


class Annotated:
    """Holds each image's boxes. `transform` reads the file, and returns pixels, boxes and labels."""

    def __init__(self, data: Data, transform) -> None:
        document = json.loads((data.path / "instances.json").read_text())
        self.paths = [str(data.path / "images" / image["file_name"]) for image in document["images"]]
        objects = [[] for _ in self.paths]
        for one in document["annotations"]:
            x, y, width, height = one["bbox"]
            objects[one["image_id"]].append((x, y, x + width, y + height, one["category_id"]))
        self.objects, self.transform = (
            [np.array(own, np.float32).reshape(-1, 5) for own in objects],
            transform,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int):
        own = self.objects[index]
        return index, *self.transform(self.paths[index], own[:, :4].copy(), own[:, 4].astype(np.int64))


def _collate(rows: list) -> Batch:
    from torch.nn.utils.rnn import pad_sequence
    from torch.utils.data import default_collate

    ids, images, boxes, labels = zip(*rows, strict=True)
    return {
        "image_id": default_collate(ids),
        "image": default_collate(images),  # which stacks straight into shared memory
        "boxes": pad_sequence(boxes, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-1),
    }


def _loader(data: Data, transform) -> Epochs:
    return _by_original(
        torch_loader(Annotated(data, transform), BATCH_SIZE, data, shuffle=True, collate_fn=_collate)
    )


def torchvision_detection(data: Data):
    """Decodes to uint8 tensors and converts last, as torchvision advises for speed."""
    import torch
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    steps = v2.Compose(
        [
            v2.RandomHorizontalFlip(),
            v2.ScaleJitter((SIZE, SIZE)),
            v2.RandomCrop(SIZE, pad_if_needed=True),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
            v2.ToPureTensor(),
        ]
    )

    def transform(path: str, boxes: np.ndarray, labels: np.ndarray):
        pixels = tv_tensors.Image(io.decode_image(path, mode="RGB"))
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=pixels.shape[1:])
        pixels, target = steps(pixels, {"boxes": boxes, "labels": torch.from_numpy(labels)})
        return pixels, target["boxes"], target["labels"]

    return _loader(data, transform)


def albumentations_detection(data: Data):
    """OpenCV decodes, with one thread in each worker. Its resize does not antialias, which saves it time."""
    import albumentations
    import cv2
    import torch
    from albumentations.pytorch import ToTensorV2

    cv2.setNumThreads(0)
    steps = albumentations.Compose(
        [
            albumentations.HorizontalFlip(),
            # It picks one of these, which is what `ScaleJitter` does for a square.
            albumentations.LongestMaxSize(list(range(SIZE // 10, 2 * SIZE))),
            albumentations.RandomCrop(SIZE, SIZE, pad_if_needed=True, pad_position="random"),
            albumentations.Normalize(MEAN, STD),
            ToTensorV2(),
        ],
        albumentations.BboxParams(
            "pascal_voc", ["labels"], min_width=1, min_height=1, check_each_transform=False, clip=True
        ),
    )
    seeded = set()

    def transform(path: str, boxes: np.ndarray, labels: np.ndarray):
        if (seed := torch.initial_seed()) not in seeded:  # workers would otherwise repeat each other's draws
            seeded.add(seed)
            steps.set_random_state(np.random.default_rng(seed), random.Random(seed))
        made = steps(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB), bboxes=boxes, labels=labels)
        boxes = torch.as_tensor(made["bboxes"], dtype=torch.float32).reshape(-1, 4)
        return made["image"], boxes, torch.as_tensor(made["labels"], dtype=torch.int64)

    return _loader(data, transform)


def _traits(batch: Batch) -> np.ndarray:
    """Each image's mean colour, and the number, mean label and mean side of its boxes."""
    colours = as_array(batch["image"][:, :, 20::40, ::8]).mean(axis=(2, 3))
    boxes, labels = np.stack(list(map(as_array, batch["boxes"]))), as_array(batch["labels"])
    counts = (labels >= 0).sum(1)
    sums = labels.clip(0).sum(1), (boxes[..., 2:] - boxes[..., :2]).sum((1, 2)) / 2
    return np.column_stack([colours, counts, *(total / np.maximum(counts, 1) for total in sums)])


WORKLOADS = (
    Workload(
        "detection",
        "COCO's format; flip, `ScaleJitter`, random crop to 640 with padding, normalise; boxes and labels "
        "follow, and are padded; batch 8; shuffled",
        coco.annotated,
        (
            Contender("Stoker", stoker_detection),
            peer(TORCHVISION, torchvision_detection, "torchvision"),
            peer(ALBUMENTATIONS, albumentations_detection, "torch", "albumentations"),
        ),
        Check("original", _traits, alike, unique=False, batches=40),
        (Target(3, (TORCHVISION,)), Target(2, (ALBUMENTATIONS,))),
        "images",
    ),
)
