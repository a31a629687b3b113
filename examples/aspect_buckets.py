"""Captioned images in batches of one shape, as a text-to-image model is trained on.

    python examples/aspect_buckets.py photos/     # x.jpg with its caption in x.txt

Without a folder, it draws some images itself.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

import stoker
from stoker import image

SIZES = [(128, 128), (96, 160), (160, 96)]
COLOURS = ["red", "lime", "blue"]


def write_images(folder, count=60):
    rng = np.random.default_rng(0)
    for index in range(count):
        colour, size = COLOURS[index % 3], rng.integers(100, 300, 2).tolist()
        Image.new("RGB", size, colour).save(folder / f"{index}.jpg")
        (folder / f"{index}.txt").write_text(f"a {colour} wall")


def captioned_batches(folder):
    data = (
        stoker.read_images(folder, columns=["image", "path"])
        .load_files("caption", f"{folder}/{{stem}}.txt")
        .map_image(image.AspectBuckets(SIZES), image.RandomHorizontalFlip(), image.Normalize(0.5, 0.5))
    )
    # Each image's bucket is read from its header, once. A loop is 20 steps, however many images there are.
    for batch in stoker.Loader(data, 8, shuffle=True, group_by="bucket", steps=20):
        yield batch["image"], [caption.decode() for caption in batch["caption"]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) < 2:
            write_images(Path(scratch))
        shapes = Counter()
        for images, captions in captioned_batches(sys.argv[1] if len(sys.argv) > 1 else scratch):
            shapes[tuple(images.shape[2:])] += len(captions)  # the training step goes here
        print(f"images of each size: {dict(shapes)}")
