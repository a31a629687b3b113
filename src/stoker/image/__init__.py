"""The steps of `Dataset.map_image`. They have torchvision's arguments and meaning.

Against torchvision on Pillow, crops, flips, padding and "nearest" are exact, and other resizes are within 2
levels. Bicubic results near saturated edges depend on which direction is resampled first. The kernel chooses
as Pillow 13 does, so other releases can differ by more there. AVX2, NEON and plain code give the same bytes.

Boxes and key points get torchvision's coordinates, except where `CenterCrop` pads by an odd amount:
torchvision's can then be a pixel off its own image.
"""

from stoker.image.augmentations import (
    ColorJitter,
    GaussianBlur,
    RandomAffine,
    RandomErasing,
    RandomGrayscale,
    RandomRotation,
    RandomSolarize,
)
from stoker.image.compose import Compose
from stoker.image.policies import RandAugment, RandomApply, TrivialAugmentWide
from stoker.image.steps import (
    AspectBuckets,
    CenterCrop,
    Letterbox,
    Normalize,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomShortestSize,
    RandomVerticalFlip,
    Resize,
    ScaleJitter,
    ToFloat,
)
from stoker.image.views import Views

__all__ = [
    "AspectBuckets",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "GaussianBlur",
    "Letterbox",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ScaleJitter",
    "ToFloat",
    "TrivialAugmentWide",
    "Views",
]
