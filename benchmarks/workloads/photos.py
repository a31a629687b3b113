"""Images from a local disk with a warm page cache."""

from __future__ import annotations

import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.data import photos
from benchmarks.data.packages import daft_packages
from benchmarks.harness.page_cache import files_in
from benchmarks.harness.workload import Contender, Data, Epochs, Target, Unavailable, Workload, limit, peer
from benchmarks.workloads import dali
from benchmarks.workloads.photo_jobs import (
    SAME_PIXELS,
    first_epochs,
    named,
    pillow_transform,
    same_photos,
    stoker_steps,
    tensor_transform,
    torch_loader,
)

PILLOW, TENSORS, HUFFMAN = "DataLoader", "DataLoader, torchvision.io", "Huffman decoding alone"


def stoker_folder(data: Data, job: str = "augment", batch_size: int = 32, folder: str = ""):
    import stoker

    dataset = stoker.read(data.path / folder).map_image(*stoker_steps(job))
    return stoker.Loader(dataset, batch_size, shuffle=True)


def stoker_cached(data: Data):
    import stoker

    dataset = stoker.read(data.path).map_image(stoker.image.Resize(256)).cache()
    return stoker.Loader(dataset.map_image(*stoker_steps("augment")), 32, shuffle=True)


def stoker_pairs(data: Data):
    import stoker

    parts = {n: stoker.read(data.path / n).map_image(*stoker_steps("pairs")) for n in ("content", "style")}
    loader = stoker.Loader(stoker.zip(parts), 4, shuffle=True)
    return _side_by_side(loader, "content", "style", "image", "label")


def stoker_image_folder(data: Data):
    from stoker import DataLoader

    dataset = _image_folder(data.path, "augment")
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=data.cores, persistent_workers=True)
    return named(loader, "image", "label")


def _side_by_side(loader, content, style, image, label) -> Epochs:
    """The arguments after the loader are the keys or positions at which its batches hold those things."""
    return Epochs(
        lambda: (
            {"content": b[content][image], "style": b[style][image], "label": b[content][label]}
            for b in loader
        )
    )


def _image_folder(folder: Path, job: str, tensors: bool = False):
    from torchvision import datasets, io

    if tensors:
        decode = partial(io.decode_image, mode="RGB")
        return datasets.ImageFolder(folder, tensor_transform(job), loader=decode)
    return datasets.ImageFolder(folder, pillow_transform(job))


def torch_folder(
    data: Data, job: str = "augment", batch_size: int = 32, folder: str = "", tensors: bool = False
):
    dataset = _image_folder(data.path / folder, job, tensors)
    return named(torch_loader(dataset, batch_size, data, shuffle=True), "image", "label")


def torch_pairs(data: Data, tensors: bool = False):
    from torch.utils.data import StackDataset

    parts = (_image_folder(data.path / name, "pairs", tensors) for name in ("content", "style"))
    return _side_by_side(torch_loader(StackDataset(*parts), 4, data, shuffle=True), 0, 1, 0, 1)


def torch_saved(data: Data, tensors: bool = False):
    import datasets
    import torch
    from PIL import Image
    from torchvision.io import decode_image

    transform = tensor_transform("resize") if tensors else pillow_transform("resize")

    def decode(jpeg):
        if tensors:
            return decode_image(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8), "RGB")
        return Image.open(io.BytesIO(jpeg)).convert("RGB")

    dataset = datasets.load_from_disk(str(data.path)).with_transform(
        lambda rows: {"image": [transform(decode(jpeg)) for jpeg in rows["image"]], "label": rows["label"]}
    )
    return torch_loader(dataset, 32, data, shuffle=True)


def daft_saved(data: Data):
    """Streams with the native runner. It is spared the shuffle, for which it would hold all the data."""
    import daft
    import datasets
    import torch
    from daft.functions import decode_image, resize

    table = datasets.load_from_disk(str(data.path)).data.table
    daft.set_execution_config(default_morsel_size=32)

    def epoch():
        frame = daft.from_arrow(table).into_batches(32)
        frame = frame.with_column("image", resize(decode_image(daft.col("image"), mode="RGB"), 224, 224))
        for rows in frame.to_arrow_iter(results_buffer_size=data.cores):
            levels = rows["image"].storage.flatten().to_numpy().reshape(-1, 224, 224, 3)
            pixels = torch.from_numpy(levels).permute(0, 3, 1, 2).float().div_(255)
            yield {"image": pixels, "label": torch.from_numpy(rows["label"].to_numpy())}

    return Epochs(epoch)


def turbo_tar(data: Data):
    """Its fused path, which decodes only the crop. It has no labels, so they are looked up by index."""
    import torch
    import turboloader

    labels = np.array([int(file.parent.name) for file in sorted(data.path.glob("*/*.jpg"))])
    loader = turboloader.DataLoader(
        str(photos.tar_beside(data)),
        batch_size=32,
        num_workers=data.cores,
        shuffle=True,
        transform=turboloader.ImageNetNormalize(),
        image_size=224,
        output_format="pytorch",
        antialias=True,
        train_aug=True,
    )
    epochs = itertools.count()

    def epoch():
        loader.set_epoch(next(epochs))
        for images, meta in loader:
            yield {"image": torch.as_tensor(images), "label": labels[meta["indices"]]}

    return Epochs(epoch)


def huffman(data: Data, job: str = "augment", per_row: int = 1):
    """libjpeg-turbo's entropy decoding down to each crop's last row, from bytes that are in memory."""
    import stoker
    from stoker.image.map_image import MapImage

    if job == "resize":
        rows = stoker.Loader(stoker.read(data.path), 256, output="numpy")
        jpegs = [jpeg for batch in rows for jpeg in batch["image"]]
        rows.close()
    else:
        jpegs = [Path(file).read_bytes() for file in files_in(data.path)]
    step, rng, pool = MapImage(stoker_steps(job)), np.random.default_rng(0), ThreadPoolExecutor(data.cores)
    size = 8 if len(jpegs) > 500 else 2

    def skim(rows, keys):
        step.skim([jpegs[row] for row in rows], keys)
        return {"label": rows[::per_row]}

    def epoch():
        rows = rng.permutation(len(jpegs))[: len(jpegs) // size * size].reshape(-1, size)
        return pool.map(skim, rows, rng.integers(0, 1 << 63, rows.shape, np.uint64))

    return Epochs(epoch)


def stoker_gpu(data: Data, decode_on: str | None):
    import stoker

    dataset = stoker.read(data.path).map_image(*stoker_steps("augment"), device=decode_on)
    return _finished(stoker.Loader(dataset, 128, shuffle=True, device="cuda"))


def dali_gpu(data: Data):
    return _finished(dali.augment(data, 128, gpu=True))


def _finished(loader) -> Epochs:
    """A batch counts once the GPU has made it, not once its work is queued."""
    import torch

    def epoch():
        for batch in loader:
            torch.cuda.current_stream().synchronize()
            yield batch

    return Epochs(epoch)


def _with_a_gpu(settings) -> Data:
    if not Path("/dev/nvidiactl").exists():
        raise Unavailable("this machine has no NVIDIA GPU")
    return photos.class_folders(settings)


def _each(ratio: float, *peers: str) -> tuple[Target, ...]:
    return tuple(Target(ratio, (name,)) for name in peers)


def _images(name: str, job: str, data, contenders, targets, check=None, **options) -> Workload:
    return Workload(name, job, data, contenders, check or same_photos("image"), targets, "images", **options)


STOKER = Contender("Stoker", stoker_folder)
DATA_LOADER = peer(PILLOW, torch_folder, "torchvision")

WORKLOADS = (
    _images(
        "augment",
        "Class folders; random resized crop to 224, flip, normalise; float32; batch 32; shuffled",
        photos.class_folders_and_a_tar,
        (
            STOKER,
            first_epochs(stoker_folder),
            DATA_LOADER,
            peer(TENSORS, partial(torch_folder, tensors=True), "torchvision"),
            peer("DALI", dali.augment, dali.MODULE),
            peer("TurboLoader", turbo_tar, "turboloader"),
            limit(HUFFMAN, huffman),
        ),
        (*_each(1.8, "DALI"), *_each(2.5, PILLOW, TENSORS), Target(0.75, (HUFFMAN,), aim=True)),
    ),
    _images(
        "resize",
        "A saved Hugging Face dataset of JPEG bytes; resize to 224 x 224; float32; batch 32; shuffled",
        photos.saved_dataset,
        (
            Contender("Stoker", partial(stoker_folder, job="resize")),
            peer(PILLOW, torch_saved, "torchvision", "datasets"),
            peer(TENSORS, partial(torch_saved, tensors=True), "torchvision", "datasets"),
            peer("DALI", dali.resize, dali.MODULE, "datasets"),
            Contender("Daft", daft_saved, ("daft", "datasets"), "peer", environment=daft_packages),
            limit(HUFFMAN, partial(huffman, job="resize")),
        ),
        (*_each(2, "DALI"), *_each(2.3, PILLOW, TENSORS)),
        SAME_PIXELS,
    ),
    _images(
        "pairs",
        "Two folders side by side; short side to 512, random crop of 256, normalise; batch 4; shuffled",
        photos.two_folders,
        (
            Contender("Stoker", stoker_pairs),
            peer(PILLOW, torch_pairs, "torchvision"),
            peer(TENSORS, partial(torch_pairs, tensors=True), "torchvision"),
            peer("DALI", dali.pairs, dali.MODULE),
            peer("DALI, fused", partial(dali.pairs, fused=True), dali.MODULE),
            limit(HUFFMAN, partial(huffman, job="pairs", per_row=2)),
        ),
        _each(5, "DALI", "DALI, fused", PILLOW, TENSORS),
        same_photos("content", "style", batches=32),
        units_per_row=2,
    ),
    _images(
        "cached",
        "`augment` from pixels cached at short side 256, after the first epoch",
        photos.class_folders,
        (Contender("Stoker", stoker_cached), DATA_LOADER),
        (Target(8, (PILLOW,)),),
        # Crops of the smaller cached image are softer than crops of the original.
        same_photos("image", sharp=False),
    ),
    _images(
        "imagefolder",
        "`augment` as a standard `ImageFolder` script, with only the import of `DataLoader` changed",
        photos.class_folders,
        (Contender("Stoker", stoker_image_folder, ("stoker", "torchvision")), DATA_LOADER),
        (Target(2.5, (PILLOW,)),),
    ),
    _images(
        "large",
        "`augment` on photos of 12 megapixels; batch 4",
        photos.large,
        (
            Contender("Stoker", partial(stoker_folder, batch_size=4)),
            peer(TENSORS, partial(torch_folder, batch_size=4, tensors=True), "torchvision"),
            peer("DALI", partial(dali.augment, batch_size=4), dali.MODULE),
        ),
        (Target(2, (TENSORS, "DALI")),),
        same_photos("image", batches=12),
        stretch=1.5,
    ),
    _images(
        "tiny",
        "Class folders of 32 x 32 images; pad by 4, random crop, flip, normalise; batch 256; shuffled",
        photos.tiny,
        (
            Contender("Stoker", partial(stoker_folder, job="tiny", batch_size=256)),
            peer(PILLOW, partial(torch_folder, job="tiny", batch_size=256), "torchvision"),
            peer("DALI", dali.tiny, dali.MODULE),
        ),
        (Target(2, (PILLOW, "DALI")),),
    ),
    _images(
        "gpu",
        "`augment`, delivered on the GPU; batch 128",
        _with_a_gpu,
        (
            Contender("Stoker", partial(stoker_gpu, decode_on=None)),
            Contender("Stoker, decoding on the GPU", partial(stoker_gpu, decode_on="cuda")),
            peer("DALI, mixed decoder", dali_gpu, dali.MODULE),
        ),
        (),
        first_batch=3,
    ),
)
