"""The steps of `Dataset.map_image`. They have torchvision's arguments and meaning."""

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
