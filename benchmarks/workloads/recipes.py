"""The image recipes that people train with: torchvision's, timm's and DINO's."""

from __future__ import annotations

from functools import partial

from benchmarks.data import photos
from benchmarks.harness.workload import Contender, Data, Epochs, Target, Workload, peer
from benchmarks.workloads import dali
from benchmarks.workloads.photo_jobs import MEAN, STD, first_epochs, named, same_photos, torch_loader

PILLOW, TENSORS, OWN_CLASS = "DataLoader", "DataLoader, torchvision.io", "DataLoader, own class"
BY_IMPORT, BY_HAND, COMPOSED = (
    "Stoker, by import",
    "Stoker, own class by import",
    "Stoker, own class with Compose",
)
BATCH_SIZE = 32
#: Ten crops of a photo take so long that a peer's run would hold only a few larger batches.
VIEWS_BATCH_SIZE = 16


def _conversion(library) -> list:
    """Returns the steps with which `library` turns levels into normalised floats."""
    import torch

    if not hasattr(library, "InterpolationMode"):
        return [library.Normalize()]
    to_float = (
        library.ToDtype(torch.float32, scale=True) if hasattr(library, "ToDtype") else library.ToTensor()
    )
    return [to_float, library.Normalize(MEAN, STD, inplace=True)]


def _filter(library, name: str):
    return getattr(library, "InterpolationMode", str)(name)


def recipe(library):
    """Returns torchvision's reference recipe. `library` is `stoker.image` or a module of its transforms."""
    in_place = {"inplace": True} if hasattr(library, "InterpolationMode") else {}
    return library.Compose(
        [
            library.RandomResizedCrop(224, interpolation=_filter(library, "bicubic")),
            library.RandomHorizontalFlip(),
            library.RandAugment(2, 9, interpolation=_filter(library, "bilinear")),
            *_conversion(library),
            library.RandomErasing(0.25, **in_place),
        ]
    )


def timm_recipe():
    from timm.data import create_transform

    return create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )


def dino_views(library, blur=None) -> list:
    """Returns DINO's ten pipelines. `blur` stands in for the library's `GaussianBlur`."""
    blur = blur or library.GaussianBlur(9, (0.1, 2.0))

    def view(size: int, scale: tuple[float, float], blurred: float, solarized: float):
        return library.Compose(
            [
                library.RandomResizedCrop(size, scale, interpolation=_filter(library, "bicubic")),
                library.RandomHorizontalFlip(),
                library.RandomApply([library.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                library.RandomGrayscale(0.2),
                library.RandomApply([blur], blurred),
                library.RandomSolarize(128, solarized),
                *_conversion(library),
            ]
        )

    return [*[view(224, (0.4, 1.0), 0.5, 0.2)] * 2, *[view(96, (0.05, 0.4), 0.5, 0.2)] * 8]


class OwnClass:
    """A dataset as people write it. With `opens=False` it leaves the opening to its transform."""

    def __init__(self, data: Data, transform, opens: bool = True) -> None:
        self.paths, self.transform, self.opens = sorted(data.path.glob("*/*.jpg")), transform, opens

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int):
        from PIL import Image

        path = self.paths[index]
        return self.transform(Image.open(path).convert("RGB") if self.opens else path), int(path.parent.name)


class MultiCrop:
    def __init__(self, views: list) -> None:
        self.views = views

    def __call__(self, photo) -> list:
        return [view(photo) for view in self.views]


def pillow_blur(photo):
    """DINO's own blur, which is faster on a PIL image than torchvision's."""
    import random

    from PIL import ImageFilter

    return photo.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


def _shuffled(dataset, data: Data, by_import: bool = False, batch_size: int = BATCH_SIZE) -> Epochs:
    if by_import:
        from stoker import DataLoader

        loader = DataLoader(dataset, batch_size, True, num_workers=data.cores, persistent_workers=True)
    else:
        loader = torch_loader(dataset, batch_size, data, shuffle=True)
    return named(loader, "image", "label")


def _stoker_loader(data: Data, steps, batch_size: int = BATCH_SIZE):
    import stoker

    return stoker.Loader(stoker.read(data.path).map_image(steps), batch_size, shuffle=True)


def _tensor_folder(data: Data, transform):
    from torchvision import datasets, io

    return datasets.ImageFolder(data.path, transform, loader=partial(io.decode_image, mode="RGB"))


def stoker_recipe(data: Data):
    from stoker import image

    return _stoker_loader(data, recipe(image))


def folder_recipe(data: Data, by_import: bool = False):
    from torchvision import datasets, transforms

    return _shuffled(datasets.ImageFolder(data.path, recipe(transforms)), data, by_import)


def tensor_recipe(data: Data):
    from torchvision.transforms import v2

    return _shuffled(_tensor_folder(data, recipe(v2)), data)


def own_recipe(data: Data, by_import: bool = False):
    from torchvision import transforms

    return _shuffled(OwnClass(data, recipe(transforms)), data, by_import)


def composed_recipe(data: Data):
    """This runs in torch's own DataLoader."""
    from stoker import image

    return _shuffled(OwnClass(data, recipe(image), opens=False), data)


def stoker_timm(data: Data):
    return _stoker_loader(data, timm_recipe())


def folder_timm(data: Data, by_import: bool = False):
    from timm.data import ImageDataset

    return _shuffled(ImageDataset(str(data.path), transform=timm_recipe()), data, by_import)


def _by_view(batches) -> Epochs:
    """Gives each view a column, so that the check sees the type and shape of all ten."""
    return Epochs(
        lambda: (
            {"label": batch["label"], **{f"view {at}": view for at, view in enumerate(batch["image"])}}
            for batch in batches
        )
    )


def stoker_views(data: Data):
    from stoker import image

    return _by_view(_stoker_loader(data, image.Views(*dino_views(image)), VIEWS_BATCH_SIZE))


def folder_views(data: Data, by_import: bool = False):
    from torchvision import datasets, transforms

    dataset = datasets.ImageFolder(data.path, MultiCrop(dino_views(transforms, pillow_blur)))
    return _by_view(_shuffled(dataset, data, by_import, VIEWS_BATCH_SIZE))


def tensor_views(data: Data):
    from torchvision.transforms import v2

    return _by_view(_shuffled(_tensor_folder(data, MultiCrop(dino_views(v2))), data, False, VIEWS_BATCH_SIZE))


WORKLOADS = (
    Workload(
        "recipe",
        "Class folders; bicubic random resized crop to 224, flip, bilinear `RandAugment(2, 9)`, normalise, "
        "`RandomErasing(0.25)`; batch 32; shuffled",
        photos.class_folders,
        (
            Contender("Stoker", stoker_recipe),
            first_epochs(stoker_recipe),
            Contender(BY_IMPORT, partial(folder_recipe, by_import=True), ("stoker", "torchvision")),
            Contender(BY_HAND, partial(own_recipe, by_import=True), ("stoker", "torchvision")),
            Contender(COMPOSED, composed_recipe),
            peer(PILLOW, folder_recipe, "torchvision"),
            peer(TENSORS, tensor_recipe, "torchvision"),
            peer(OWN_CLASS, own_recipe, "torchvision"),
            peer("DALI", dali.recipe, dali.MODULE),
        ),
        same_photos("image", batches=8),
        (
            Target(5.5, (PILLOW,)),
            Target(5.5, ("DALI",)),
            Target(5, (PILLOW,), BY_IMPORT),
            Target(1.8, (OWN_CLASS,), BY_HAND),
            Target(3, (OWN_CLASS,), COMPOSED),
        ),
        "images",
    ),
    Workload(
        "timm",
        "Class folders; timm's `create_transform` for training at 224, bicubic, with `rand-m9-mstd0.5-inc1` "
        "and pixel erasing of 0.25; batch 32; shuffled",
        photos.class_folders,
        (
            Contender("Stoker", stoker_timm, ("stoker", "timm")),
            Contender(BY_IMPORT, partial(folder_timm, by_import=True), ("stoker", "timm")),
            peer(PILLOW, folder_timm, "timm"),
        ),
        # Inverting and solarizing hide a photo's colours, so each is averaged over several draws.
        same_photos("image", batches=20),
        (Target(5, (PILLOW,)), Target(5, (PILLOW,), BY_IMPORT)),
        "images",
    ),
    Workload(
        "views",
        "Class folders; DINO's 2 crops of 224 and 8 of 96, each with flip, jitter, grey, blur and solarize; "
        "batch 16; shuffled",
        photos.fewer_class_folders,
        (
            Contender("Stoker", stoker_views),
            Contender(BY_IMPORT, partial(folder_views, by_import=True), ("stoker", "torchvision")),
            peer(PILLOW, folder_views, "torchvision"),
            peer(TENSORS, tensor_views, "torchvision"),
        ),
        same_photos("view 0", "view 1", "view 2", "view 9", batches=8),
        (Target(8, (PILLOW,)),),
        "images",
        stretch=1.5,
    ),
)
