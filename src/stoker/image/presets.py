"""Unfolds objects that stand for a whole pipeline: `weights.transforms()` and Hugging Face's processors."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import numpy as np

from stoker.image.counterparts import UntranslatableError, is_processor, torchvision_name
from stoker.image.steps import CenterCrop, Normalize, ProcessorCrop, Resize, Step, ToFloat

_BACKENDS = ("TorchvisionBackend", "PilBackend")
#: Processors with methods of their own that come to the same as the backend's, for an image without a mask.
_LIKE_THE_BACKEND = ("Beit", "ConvNext", "DINOv3ViT", "MobileNetV2", "Segformer")
#: From this size on, ConvNeXt's processor squashes an image rather than crop it.
_CONVNEXT_SQUASHES_FROM = 384


def steps_of(preset: Any) -> list[Any] | None:
    """Returns the built-in steps that do what a preset does, or None for anything that is no preset."""
    match torchvision_name(preset):
        case "ImageClassification":
            resize = Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias)
            return [resize, CenterCrop(preset.crop_size), Normalize(preset.mean, preset.std)]
        case "SemanticSegmentation":
            sizes = [preset.resize_size] if preset.resize_size else []
            resizes = (Resize(size, preset.interpolation, antialias=preset.antialias) for size in sizes)
            return [*resizes, Normalize(preset.mean, preset.std)]
        case "ObjectDetection":
            return [ToFloat()]
    return _processor_steps(preset) if is_processor(preset) else None


def _processor_steps(processor: Any) -> list[Step]:
    kind, *bases = type(processor).__mro__
    family = kind.__name__.partition("ImageProcessor")[0]
    methods = (name for name, value in vars(kind).items() if inspect.isfunction(value))
    is_plain = all(name == "__init__" or name.startswith("post_process") for name in methods)
    if (
        not kind.__module__.startswith("transformers.")
        or bases[0].__name__ not in _BACKENDS
        or not (is_plain or family in _LIKE_THE_BACKEND)
        or processor.do_pad
        or getattr(processor, "do_reduce_labels", False)
    ):
        raise UntranslatableError("It may do more than resize, crop, rescale and normalise.")
    crop = partial(ProcessorCrop, pads_before=bases[0].__name__ == "PilBackend")
    steps: list[Step] = []
    if processor.do_resize:
        size, how = _size(processor.size), "bilinear" if processor.resample is None else processor.resample
        if family != "ConvNext":
            steps.append(Resize(size, how))
        elif size >= _CONVNEXT_SQUASHES_FROM:
            steps.append(Resize((size, size), how))
        else:
            steps += [Resize(int(size / processor.crop_pct), how), crop(size)]
    # Segformer's processor accepts the setting, but never crops.
    if processor.do_center_crop and family != "Segformer":
        steps.append(crop(_size(processor.crop_size)))
    # What a level of 255 has become before it is normalised. `Normalize` takes it to be 1.
    top = 255 * processor.rescale_factor if processor.do_rescale else 255
    if processor.do_normalize:
        mean, std = (np.divide(values, top) for values in (processor.image_mean, processor.image_std))
        return [*steps, Normalize(mean.tolist(), std.tolist())]
    return [*steps, Normalize(0, 1 / top)] if processor.do_rescale else steps


def _size(size: Any) -> Any:
    """Returns the shorter side, or (height, width)."""
    given = {name: side for name, side in dict(size).items() if side}
    if set(given) == {"height", "width"}:
        return given["height"], given["width"]
    if set(given) == {"shortest_edge"}:
        return given["shortest_edge"]
    raise UntranslatableError("The kernel takes a size of height and width, or of shortest_edge alone.")
