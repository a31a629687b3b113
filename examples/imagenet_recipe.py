"""torchvision's ImageNet recipe, fed by Stoker: RandAugment, random erasing, mixup and CutMix.

python examples/imagenet_recipe.py                    # a tiny network on pictures that it draws itself
python examples/imagenet_recipe.py path/to/imagenet   # a ResNet-50, on train/ and val/ with class folders
"""

import argparse
import tempfile
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torchvision import models
from torchvision.transforms import v2

import stoker
from stoker import image


def loaders(root: Path, size: int, batch_size: int, device: str) -> tuple[stoker.Loader, stoker.Loader]:
    train = stoker.read_images(root / "train").map_image(
        image.RandomResizedCrop(size),
        image.RandomHorizontalFlip(),
        image.RandAugment(interpolation="bilinear"),
        # The images cross as uint8, and these two are applied on the device.
        image.Normalize(),
        image.RandomErasing(p=0.1),
    )
    val = stoker.read_images(root / "val", classes=train.classes).map_image(
        image.Resize(size * 8 // 7), image.CenterCrop(size), image.Normalize()
    )
    return (
        stoker.Loader(train, batch_size, shuffle=True, drop_last=True, device=device),
        stoker.Loader(val, batch_size, device=device),
    )


def fit(model: nn.Module, train: stoker.Loader, val: stoker.Loader, epochs: int) -> None:
    classes = len(train.dataset.classes)
    # Mixing is arithmetic on a whole batch, which the device does best.
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=classes), v2.CutMix(num_classes=classes)])
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=2e-5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * len(train))
    for epoch in range(epochs):
        model.train()
        for batch in train:
            images, targets = mix(batch["image"], batch["label"])
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), targets, label_smoothing=0.1).backward()
            optimiser.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = sum((model(batch["image"]).argmax(1) == batch["label"]).sum() for batch in val)
        print(f"epoch {epoch}: accuracy {right / len(val.dataset):.0%}")
    print(train.report())


def draw_tints(root: Path) -> Path:
    for split, count in (("train", 48), ("val", 8)):
        for colour in ("red", "lime", "blue"):
            (folder := root / split / colour).mkdir(parents=True)
            for index in range(count):
                grain = Image.effect_noise((80, 64), 50).convert("RGB")
                Image.blend(grain, Image.new("RGB", grain.size, colour), 0.5).save(folder / f"{index}.jpg")
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if args.folder:
            train, val = loaders(args.folder, 224, 128, device)
            model = models.resnet50(num_classes=len(train.dataset.classes))
        else:
            train, val = loaders(draw_tints(Path(scratch)), 32, 16, device)
            model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
            model.append(nn.Linear(8, 3))
        with train, val:
            fit(model.to(device), train, val, args.epochs)


if __name__ == "__main__":
    main()
