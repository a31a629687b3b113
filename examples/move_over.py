"""Moves an ImageFolder script over to Stoker by changing one import, and times the script both ways.

python examples/move_over.py                  # on pictures that it draws itself
python examples/move_over.py path/to/photos   # a folder for each class
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

import stoker


def train(DataLoader, folder: Path) -> list[int]:
    """An ordinary torchvision script. It returns the labels in the order in which they came."""
    torch.manual_seed(0)
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(128),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    photos = datasets.ImageFolder(folder, transform)
    loader = DataLoader(photos, batch_size=32, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), nn.Linear(48, len(photos.classes)))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
    order = []
    for _ in range(2):
        for images, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            order += labels.tolist()
    return order


def draw_clouds(folder: Path) -> Path:
    for colour in ("red", "green", "blue"):
        (folder / colour).mkdir()
        for index in range(32):
            clouds = Image.effect_noise((32, 24), 60).resize((480, 360), Image.BICUBIC).convert("RGB")
            Image.blend(clouds, Image.new("RGB", clouds.size, colour), 0.4).save(
                folder / colour / f"{index}.jpg"
            )
    return folder


def main() -> None:
    # A model this small is quickest on one thread, which leaves the other cores to the loader.
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimiser takes seconds of imports, which are no loader's
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1]) if len(sys.argv) > 1 else draw_clouds(Path(scratch))
        orders = []
        for module, loader in (
            ("torch.utils.data", torch.utils.data.DataLoader),
            ("stoker", stoker.DataLoader),
        ):
            started = time.perf_counter()
            orders.append(train(loader, folder))
            rate = len(orders[-1]) / (time.perf_counter() - started)
            print(f"from {module} import DataLoader: {rate:,.0f} images/s")
    print("The rows came in the same order." if orders[0] == orders[1] else "The orders differ.")


if __name__ == "__main__":
    main()
