"""The image jobs in NVIDIA DALI."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness.workload import Data, Epochs
from benchmarks.workloads.photo_jobs import MEAN, STD

MODULE = "nvidia.dali"


def epochs(
    graph: Callable, names: tuple[str, ...], batch_size: int, data: Data, gpu: bool = False, **options
) -> Epochs:
    """Hands out DALI's own buffers without a copy, which its stock iterator for torch would make."""
    import torch
    from nvidia.dali import pipeline_def

    device = 0 if gpu else None
    pipeline = pipeline_def(graph, **options)(
        batch_size=batch_size, num_threads=data.cores, device_id=device, seed=0
    )
    pipeline.build()

    def epoch():
        for _ in range(data.rows // batch_size):
            outputs = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
            yield dict(zip(names, outputs, strict=True))

    return Epochs(epoch)


def _files(folder: Path):
    from nvidia.dali import fn

    return fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=256, seed=1)


def _normalised(images, **options):
    from nvidia.dali import fn

    mean, std = [255 * value for value in MEAN], [255 * value for value in STD]
    return fn.crop_mirror_normalize(images, mean=mean, std=std, output_layout="CHW", **options)


def augmented(jpegs, device: str = "cpu"):
    from nvidia.dali import fn

    crops = fn.decoders.image_random_crop(jpegs, device=device, random_area=[0.08, 1.0])
    return _normalised(fn.resize(crops, size=[224, 224]), mirror=fn.random.coin_flip())


def augment(data: Data, batch_size: int = 32, folder: str = "", gpu: bool = False) -> Epochs:
    def graph():
        jpegs, labels = _files(data.path / folder)
        return augmented(jpegs, "mixed" if gpu else "cpu"), labels

    return epochs(graph, ("image", "label"), batch_size, data, gpu)


def recipe(data: Data, batch_size: int = 32, gpu: bool = False) -> Epochs:
    from nvidia.dali import fn, math, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    def graph():
        jpegs, labels = _files(data.path)
        crops = fn.decoders.image_random_crop(
            jpegs, device="mixed" if gpu else "cpu", random_area=[0.08, 1.0]
        )
        pixels = fn.resize(crops, size=[224, 224], interp_type=types.INTERP_CUBIC)
        pixels = rand_augment(pixels, 2, 9, shape=[224, 224], fill_value=0)
        # The policy is symmetric, so the flip can be fused with the normalisation after it.
        pixels = _normalised(pixels, mirror=fn.random.coin_flip())
        if fn.random.coin_flip(probability=0.25, dtype=types.BOOL):
            area = fn.random.uniform(range=(0.02, 0.33))
            ratio = math.exp(fn.random.uniform(range=(np.log(0.3), np.log(3.3))))
            shape = math.min(fn.stack(math.sqrt(area * ratio), math.sqrt(area / ratio)), 1.0)
            corner = fn.random.uniform(range=(0, 1), shape=[2]) * (1 - shape)
            pixels = fn.erase(pixels, anchor=corner, shape=shape, axis_names="HW", normalized=True)
        return pixels, labels

    return epochs(graph, ("image", "label"), batch_size, data, gpu, enable_conditionals=True)


def resize(data: Data) -> Epochs:
    import datasets
    from nvidia.dali import fn

    table = datasets.load_from_disk(str(data.path)).data
    images, labels = table["image"], table["label"].to_numpy()

    def batches():
        order = np.random.default_rng().permutation(data.rows)
        for rows in order[: data.rows // 32 * 32].reshape(-1, 32):
            yield [np.frombuffer(images[row].as_buffer(), np.uint8) for row in rows], labels[rows]

    def graph():
        jpegs, label = fn.external_source(batches, num_outputs=2, cycle=True)
        pixels = fn.resize(fn.decoders.image(jpegs, device="cpu"), size=[224, 224])
        return fn.crop_mirror_normalize(pixels, std=255.0, output_layout="CHW"), label

    return epochs(graph, ("image", "label"), 32, data)


def pairs(data: Data, fused: bool = False) -> Epochs:
    from nvidia.dali import fn

    def side(name):
        jpegs, labels = _files(data.path / name)
        pixels = fn.decoders.image(jpegs, device="cpu")
        crop = {axis: fn.random.uniform(range=(0, 1)) for axis in ("crop_pos_x", "crop_pos_y")}
        if fused:
            crops = fn.resize_crop_mirror(pixels, resize_shorter=512, crop=(256, 256), **crop)
            return _normalised(crops), labels
        return _normalised(fn.resize(pixels, resize_shorter=512), crop=(256, 256), **crop), labels

    return epochs(lambda: (*side("content"), side("style")[0]), ("content", "label", "style"), 4, data)


def tiny(data: Data) -> Epochs:
    from nvidia.dali import fn, types

    def graph():
        jpegs, labels = _files(data.path)
        corner = fn.random.uniform(values=list(range(-4, 5)), shape=[2], dtype=types.INT32)
        pixels = fn.decoders.image(jpegs, device="cpu")
        crops = fn.slice(pixels, start=corner, shape=[32, 32], axes=[0, 1], out_of_bounds_policy="pad")
        return _normalised(crops, mirror=fn.random.coin_flip()), labels

    return epochs(graph, ("image", "label"), 256, data)
