"""Trains one of torchvision's detectors on COCO-format data, with boxes that follow each random crop.

python examples/detection.py annotations/instances_train2017.json train2017

The network and the images are tiny, so that it runs in seconds on a CPU. For real work, raise SIZE and take
a model such as torchvision.models.detection.fcos_resnet50_fpn.
"""

import argparse

import torch
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator

import stoker
from stoker import image

SIZE, WIDTH = 96, 32


def tiny_detector(classes: int) -> nn.Module:
    layers = []
    for channels in (3, WIDTH, WIDTH, WIDTH):
        layers += [nn.Conv2d(channels, WIDTH, 3, 2, 1), nn.BatchNorm2d(WIDTH), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = WIDTH
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    return FCOS(backbone, classes, min_size=SIZE, max_size=SIZE, anchor_generator=anchors)


def targets_of(batch: dict) -> list[dict]:
    """torchvision's detectors take a dict for each image, without padding."""
    rows = zip(batch["boxes"], batch["labels"], batch["boxes_length"], strict=True)
    return [{"boxes": boxes[:count], "labels": labels[:count]} for boxes, labels, count in rows]


def train(annotations: str, images: str, epochs: int) -> None:
    coco = stoker.read_coco(annotations, images)
    data = coco.map_image(
        image.RandomHorizontalFlip(),
        image.ScaleJitter((SIZE, SIZE), (0.8, 1.5)),
        image.RandomCrop(SIZE, pad_if_needed=True),
        image.ToFloat(),  # the detector normalises
        boxes="boxes",
        per_box=["labels"],  # a box that is cropped away takes its label along
    ).pad(["boxes", "labels"])
    model = tiny_detector(len(coco.classes))
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with stoker.Loader(data, 10, shuffle=True) as loader:
        for epoch in range(epochs):
            total = 0.0
            for batch in loader:
                loss = sum(model(batch["image"], targets_of(batch)).values())
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                total += loss.item()
            print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("images", help="the folder of its images")
    parser.add_argument("--epochs", type=int, default=6)
    torch.manual_seed(0)
    train(**vars(parser.parse_args()))
