"""Trains an image classifier with Lightning, straight from a saved Hugging Face dataset.

    python examples/lightning_images.py [FOLDER] [--devices N] [--resume CHECKPOINT]

FOLDER is what `DatasetDict.save_to_disk` wrote, with the splits "train" and "validation" and the columns
"image" and "label". Without it, a small one is made, which needs the `datasets` package.
"""

import argparse
import io
import tempfile

import lightning
import numpy as np
import torch
from PIL import Image
from torch import nn

import stoker
from stoker import image


def save_dataset(folder):
    import datasets

    generator, names = np.random.default_rng(0), ["red", "green", "blue"]

    def photo(label):
        pixels = generator.integers(0, 128, (generator.integers(60, 120), 100, 3), np.uint8)
        pixels[..., label] += 100
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        return {"bytes": file.getvalue(), "path": None}

    def split(count):
        labels = [index % len(names) for index in range(count)]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict({"image": list(map(photo, labels)), "label": labels}, features)

    datasets.DatasetDict(train=split(192), validation=split(45)).save_to_disk(folder)


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(3, 16, 8, stride=8),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, classes),
        )

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.network(batch["image"]), batch["label"])

    def validation_step(self, batch, index):
        right = self.network(batch["image"]).argmax(1) == batch["label"]
        # The last batches are smaller, so each is weighted by its rows.
        self.log("accuracy", right.float().mean(), batch_size=len(right), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(folder, devices, resume):
    steps = image.Resize((224, 224)), image.Normalize()
    train = stoker.read(folder, split="train").map_image(image.RandomHorizontalFlip(), *steps)
    validation = stoker.read(folder, split="validation").map_image(*steps)

    lightning.seed_everything(0)
    trainer = lightning.Trainer(max_epochs=3, devices=devices, logger=False)
    # Lightning starts the other ranks inside `fit`. The loaders find them then, and go into its checkpoints.
    loader = stoker.Loader(train, batch_size=32, shuffle=True)
    trainer.fit(Classifier(len(train.classes)), loader, stoker.Loader(validation, 32), ckpt_path=resume)
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.2f}\n{loader.report()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--resume")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.folder:
            save_dataset(scratch)
        main(arguments.folder or scratch, arguments.devices, arguments.resume)
