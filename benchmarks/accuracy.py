"""Trains a small network with RandAugment through torch's DataLoader and through Stoker, and compares them.

The folder has `train/` and `test/`, each with class folders of 32 x 32 images, as CIFAR-10 comes.
It fails if the mean accuracies are more than two points apart.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from statistics import mean

import torch
from torch import nn
from torchvision import datasets, transforms

import stoker

BATCH_SIZE, MOST_POINTS_APART = 64, 2.0
TO_FLOATS = [transforms.ToTensor(), transforms.Normalize([0.49, 0.48, 0.45], [0.25, 0.24, 0.26])]
RECIPE = transforms.Compose(
    [
        transforms.RandomCrop(32, 4),
        transforms.RandomHorizontalFlip(),
        transforms.RandAugment(2, 9),
        *TO_FLOATS,
    ]
)


def network(classes: int) -> nn.Module:
    layers = []
    for inputs, outputs, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, classes))


def torch_epochs(folder: Path, seed: int, epochs: int):
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(folder, RECIPE), BATCH_SIZE, True, drop_last=True
    )
    for _ in range(epochs):
        yield from loader


def stoker_epochs(folder: Path, seed: int, epochs: int):
    photos = stoker.read_images(folder).map_image(RECIPE)
    assert "Python" not in photos.explain()
    with stoker.Loader(photos, BATCH_SIZE, shuffle=True, drop_last=True, seed=seed) as loader:
        for _ in range(epochs):
            yield from ((batch["image"], batch["label"]) for batch in loader)


def trained(batches, steps: int, classes: int) -> nn.Module:
    model = network(classes)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps)
    for images, labels in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    # Both are judged on the same tensors, which torchvision makes.
    test = datasets.ImageFolder(given.folder / "test", transforms.Compose(TO_FLOATS))
    images, labels = torch.utils.data.default_collate(list(test))
    steps = len(datasets.ImageFolder(given.folder / "train")) // BATCH_SIZE * given.epochs
    means = []
    for name, epochs in (("DataLoader", torch_epochs), ("Stoker", stoker_epochs)):
        scores = []
        for seed in range(given.seeds):
            torch.manual_seed(seed)
            model = trained(epochs(given.folder / "train", seed, given.epochs), steps, len(test.classes))
            with torch.no_grad():
                scores.append(100 * (model(images).argmax(1) == labels).float().mean().item())
        means.append(mean(scores))
        print(f"{name}: {means[-1]:.1f}% ({', '.join(f'{score:.1f}' for score in scores)})", flush=True)
    return int(abs(means[0] - means[1]) > MOST_POINTS_APART)


if __name__ == "__main__":
    sys.exit(main())
