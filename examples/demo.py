"""Trains a small network on a folder of images, fed by Stoker.

python examples/demo.py                  # on shapes that it draws itself
python examples/demo.py path/to/photos   # a folder for each class, perhaps inside train/ and test/ or val/
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from rich.console import Console
from rich.progress import track
from torch import nn

import stoker
from stoker import image

SIZE, BATCH = 32, 64


def draw_shapes(folder: Path, count: int) -> None:
    rng = random.Random(0)
    shapes = {"triangle": 3, "square": 4, "disc": 32, "ring": 32}
    for name, sides in shapes.items():
        (folder / name).mkdir()
        for index in range(count // len(shapes)):
            dark, light = (tuple(rng.randrange(low, low + 110) for _ in range(3)) for low in (0, 145))
            picture = Image.new("RGB", (96, 96), dark)
            place = (rng.uniform(38, 58), rng.uniform(38, 58), rng.uniform(22, 34))
            style = {"outline": light, "width": 7} if name == "ring" else {"fill": light}
            ImageDraw.Draw(picture).regular_polygon(place, sides, rng.uniform(0, 360), **style)
            picture.save(folder / name / f"{index}.jpg")


def open_splits(folder: Path) -> list[tuple[Path, stoker.Dataset]]:
    """The training and test images, each with its folder. Without a test folder, a fifth is held out."""
    names = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    root = names.get("train", folder)
    train = stoker.read_images(root)
    if len(train.classes or ()) < 2:
        sys.exit(f"{root} needs a folder of images for each class, and at least two classes.")
    for name in ("val", "valid", "validation", "test") if "train" in names else ():
        # A test folder without class folders has no labels to score against.
        if name in names and any((names[name] / label).is_dir() for label in train.classes):
            return [(root, train), (names[name], stoker.read_images(names[name], classes=train.classes))]
    return [(root, part) for part in train.split(0.8, 0.2)]


def steps(library, training: bool) -> list:
    """`library` is `stoker.image` or `torchvision.transforms`, whose steps have the same names."""
    square = [library.Resize(SIZE), library.CenterCrop(SIZE)]
    return (
        [*square, library.RandomCrop(SIZE, padding=2), library.RandomHorizontalFlip()] if training else square
    )


def stoker_loader(root: Path, dataset: stoker.Dataset, training: bool, seed: int):
    dataset = dataset.select("image", "label").map_image(*steps(image, training), image.Normalize())
    return stoker.Loader(dataset, BATCH, shuffle=training, seed=seed, on_error="skip")


class PillowImages(torch.utils.data.Dataset):
    """The same files and steps without Stoker, for comparison."""

    def __init__(self, root: Path, dataset: stoker.Dataset, training: bool) -> None:
        from torchvision import transforms

        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.transform = transforms.Compose([*steps(transforms, training), transforms.ToTensor(), normalise])
        with stoker.Loader(dataset.select("path", "label"), len(dataset)) as listing:
            rows = next(iter(listing))
        self.root, self.paths, self.labels = root, rows["path"], rows["label"].tolist()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict:
        picture = Image.open(self.root / self.paths[index]).convert("RGB")
        return {"image": self.transform(picture), "label": self.labels[index]}


def torch_loader(root: Path, dataset: stoker.Dataset, training: bool, seed: int):
    images, generator = PillowImages(root, dataset, training), torch.Generator().manual_seed(seed)
    return torch.utils.data.DataLoader(
        images, BATCH, shuffle=training, generator=generator, num_workers=2, persistent_workers=True
    )


def network(classes: int) -> nn.Module:
    def block(before: int, after: int) -> nn.Module:
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU())

    blocks = block(3, 16), block(16, 32), block(32, 64)
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * (SIZE // 8) ** 2, classes))
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def accuracy(model: nn.Module, loader) -> float:
    model.eval()
    hits = torch.cat([model(batch["image"]).argmax(1) == batch["label"] for batch in loader])
    return hits.float().mean().item()


def train(folder: Path, arguments: argparse.Namespace) -> None:
    torch.manual_seed(arguments.seed)
    # So small a network gains little from threads, and they stall each other when a core is busy.
    torch.set_num_threads(min(max(torch.get_num_threads() // 2, 1), 4))
    (root, photos), (test_root, held_out) = open_splits(folder)
    make_loader = torch_loader if arguments.loader == "torch" else stoker_loader
    loader = make_loader(root, photos, True, arguments.seed)
    test_loader = make_loader(test_root, held_out, False, arguments.seed)
    print(
        f"{len(photos):,} images to train on and {len(held_out):,} to test, in {len(photos.classes)} classes"
    )

    model, epochs, console = network(len(photos.classes)), arguments.epochs, Console()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=epochs * len(loader))
    for epoch in range(1, epochs + 1):
        model.train()
        name, seen, losses, started = f"epoch {epoch:2}/{epochs}", 0, 0.0, time.perf_counter()
        for batch in track(loader, name, transient=True) if console.is_terminal else loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            seen += len(batch["label"])
            losses += loss.item() * len(batch["label"])
        rate, score = seen / (time.perf_counter() - started), accuracy(model, test_loader)
        print(f"{name}   loss {losses / seen:.3f}   accuracy {score:6.1%}   {rate:,.0f} images/s", flush=True)

    print(f"\nTest accuracy: {score:.1%}")
    if isinstance(loader, stoker.Loader):
        print(f"\n{loader.report()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, help="a folder with a folder of images for each class")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--loader",
        choices=["stoker", "torch"],
        default="stoker",
        help="torch feeds the same network from DataLoader, and needs torchvision",
    )
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    if arguments.data and not arguments.data.expanduser().is_dir():
        parser.error(f"{arguments.data} is not a folder")
    try:
        if arguments.data:
            return train(arguments.data.expanduser(), arguments)
        with tempfile.TemporaryDirectory() as folder:
            draw_shapes(Path(folder), 2400)
            train(Path(folder), arguments)
    except stoker.StokerError as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
