"""Recognises folders of images with their labels: COCO's, YOLO's, and images beside masks."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

import stoker
from stoker import image
from stoker.cli.opening import Data
from stoker.cli.snippet import ArgumentCode, Call, applied, python
from stoker.cli.survey import is_mask, source_of
from stoker.core.doubts import DoubtWarning, warn_of
from stoker.core.errors import StokerError, quoted
from stoker.sources.suffixes import IMAGE_SUFFIXES
from stoker.storage import Listing, StorageOptions, display, list_files

_STORAGE = ("storage_options", "cache_dir", "cache_size")
#: A folder with more classes than this is no set of splits and roles.
_MOST_ROLES = 8
#: So many files of labels are looked into, and so many images are matched with them.
_MOST_OPENED, _MOST_MATCHED = 8, 200
_COCO_START = re.compile(rb'\s*\{\s*"(info|licenses|images|annotations|categories|type)"')
_YOLO_LINE = re.compile(rb"\s*\d+(\.0*)?(\s+[\d.eE+-]+){4}\s*")
_MASK_WORDS = r"masks?|labels?|annotations?|seg\w*|gt\w*|ground[-_ ]?truths?|trimaps?|targets?|labelids"
_MASK_FOLDER = re.compile(rf"(.*[/_ -])?({_MASK_WORDS})([/_ -].*)?", re.IGNORECASE)
_MASK_ENDING = re.compile(rf"([_.-]({_MASK_WORDS}))+$", re.IGNORECASE)
_IMAGES_ALONE = {"classes": False, "columns": ["image", "path"]}

#: A file that may label an image: its folder, what follows the image's stem in its name, and its index.
_Partner = tuple[str, str, int]


@dataclass(frozen=True)
class LabelLayout:
    name: str
    #: A reader of `stoker`, the steps that add the labels to its rows, and those that make them fit a batch.
    reader: Call
    labelling: list[Call]
    batching: list[Call]
    notes: list[str] = field(default_factory=list)

    def stored(self) -> stoker.Dataset:
        return getattr(stoker, self.reader.method)(*self.reader.arguments, **self.reader.options)

    def labelled(self) -> stoker.Dataset:
        return applied(self.stored(), self.labelling)


def yolo_labels(row: dict[str, Any]) -> dict[str, Any]:
    text = row.pop("lines") or b""
    lines = [line.split() for line in text.splitlines() if line.strip()]
    table = np.array(lines, np.float32).reshape(len(lines), 5)
    return row | {"boxes": table[:, 1:], "labels": table[:, 0].astype(int)}


def opened(data: Data) -> tuple[str, stoker.Dataset, LabelLayout | None]:
    """Returns the format, the stored rows and their layout, if `stoker.read` would miss it."""
    # COCO's files are one line of hundreds of megabytes, which is slow to read as anything else.
    if str(data.path).endswith(".json") and (layout := _layout_of(data)):
        return layout.name, layout.stored(), layout
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DoubtWarning)
        try:
            kind, dataset = data.open()
        except StokerError:
            if (layout := _layout_of(data)) is None:
                raise
        else:
            is_plain = (
                kind not in ("images", "json", "jsonl", "files") or len(dataset.classes or ()) > _MOST_ROLES
            )
            layout = None if is_plain else _layout_of(data)
    if layout is None:
        warn_of(source_of(dataset).doubts)
        return kind, dataset, None
    return layout.name, layout.stored(), layout


def _layout_of(data: Data) -> LabelLayout | None:
    path = data.path
    # A signed URL stands for one file, and an option of a reader says that the user has chosen it.
    if not isinstance(path, str) or display(path) != path or data.format or set(data.options) - set(_STORAGE):
        return None
    storage, folder, size = map(data.options.get, _STORAGE)
    options = StorageOptions(storage, folder, size)
    with contextlib.suppress(StokerError, OSError):
        listing = list_files(path, options)
        if path.endswith(".json"):
            return _coco(posixpath.dirname(path) or ".", listing, data.options)
        if not re.search(r"[*?{]", path):
            root = path.rstrip("/")
            return _coco(root, listing, data.options) or _paired(root, listing, data.options)
    return None


def _training_first(name: str) -> tuple[bool, bool, str]:
    return "train" not in name.lower(), "instances" not in name, name


def _coco(root: str, listing: Listing, options: dict[str, Any]) -> LabelLayout | None:
    names = listing.names()
    files = sorted((name for name in names if name.endswith(".json")), key=_training_first)
    for name in files[:_MOST_OPENED]:
        if not _COCO_START.match(listing.file(names.index(name)).read(0, 256)):
            continue
        file = f"{root}/{name}"
        for folder in _image_folders(file, names, root):
            try:
                columns = stoker.read_coco(file, folder, **options).columns or []
            except OSError:
                continue
            except StokerError:
                break
            others = [other for other in files if other != name]
            notes = [f"The other JSON files there are {quoted(others, 5)}."] if others else []
            return LabelLayout(
                "coco", Call("read_coco", (file, folder), options), [], _for_coco(columns), notes
            )
    return None


def _image_folders(file: str, names: list[str], root: str) -> Iterator[str]:
    """Yields the folders in which an annotation file's images may lie, the likeliest first."""
    beside, split = posixpath.dirname(file), posixpath.splitext(file)[0].rpartition("_")[2].rpartition("/")[2]
    above = (
        posixpath.dirname(beside) or "." if beside.rpartition("/")[2] not in (".", "..") else f"{beside}/.."
    )
    yield from (f"{above}/{split}", f"{above}/images/{split}", beside, f"{beside}/images", f"{above}/images")
    folders = Counter(posixpath.dirname(name) for name in names if name.lower().endswith(IMAGE_SUFFIXES))
    yield from (f"{root}/{folder}".rstrip("/") for folder, _ in folders.most_common(_MOST_OPENED))
    yield from (root, above)


def _for_coco(columns: list[str]) -> list[Call]:
    if "captions" in columns:
        steps = image.RandomResizedCrop(224, (0.5, 1.0)), image.Normalize()
        return [Call("select", ("image", "captions"), {}), Call("map_image", steps, {})]
    if "keypoints" in columns:
        # A flip would not swap left and right.
        options = {"boxes": "boxes", "per_box": ["labels", "iscrowd", "keypoints"], "keypoints": "keypoints"}
        return _for_boxes(options, ["boxes", "keypoints", "iscrowd"], flips=False)
    return _for_boxes({"boxes": "boxes", "per_box": ["labels", "iscrowd"]}, ["boxes", "iscrowd"])


def _for_boxes(options: dict[str, Any], padded: Any, *, flips: bool = True) -> list[Call]:
    steps = (*[image.RandomHorizontalFlip()] * flips, image.Letterbox(640), image.Normalize())
    return [
        Call("map_image", steps, options),
        Call("pad", (padded,), {}),
        Call("pad", ("labels",), {"value": -1}),
    ]


def _paired(root: str, listing: Listing, options: dict[str, Any]) -> LabelLayout | None:
    """Finds a folder of images for which some place has files of the same names: boxes, or masks."""
    images, partners = _images_and_partners(listing.names())
    for folder in sorted(images, key=_training_first)[:_MOST_OPENED]:
        sample = images[folder][:: len(images[folder]) // _MOST_MATCHED + 1]
        others = [other for other in images if other != folder]
        notes = [f"The other folders of images there are {quoted(others, 5)}."] if others else []
        for (place, ending), indices in _places(folder, [partners.get(stem, []) for stem in sample]):
            files = [listing.file(index).read() for index in indices[:_MOST_OPENED]]
            template = posixpath.join(root, place, "{stem}" + ending)
            reader = Call(
                "read_images", (posixpath.join(root, folder).rstrip("/"),), {**_IMAGES_ALONE, **options}
            )
            if ending != ".txt":
                is_partial = len(indices) < len(sample)
                labelling = _loading_masks(template, options, ending if place == folder else "", is_partial)
                return _with_masks(LabelLayout("images and masks", reader, labelling, [], notes), files)
            if _are_yolo(files):
                loading = Call("load_files", ("lines", template), {"missing": "none", **options})
                moving = {"boxes": "boxes", "box_format": "yolo", "per_box": ["labels"]}
                labelling = [loading, Call("map", (yolo_labels,), {})]
                return LabelLayout("yolo", reader, labelling, _for_boxes(moving, "boxes"), notes)
    return None


def _images_and_partners(names: list[str]) -> tuple[dict[str, list[str]], dict[str, list[_Partner]]]:
    """Returns the images' stems by folder, and by stem the files that may label an image."""
    images, partners = dict[str, list[str]](), dict[str, list[_Partner]]()
    for index, name in enumerate(names):
        folder, _, file = name.rpartition("/")
        stem, suffix = posixpath.splitext(file)
        is_image = suffix.lower() in IMAGE_SUFFIXES
        plain = _MASK_ENDING.sub("", stem) if is_image else stem
        if suffix == ".txt" or (is_image and (plain != stem or _MASK_FOLDER.fullmatch(folder))):
            partners.setdefault(plain, []).append((folder, file[len(plain) :], index))
        elif is_image:
            images.setdefault(folder, []).append(stem)
    return images, partners


def _places(folder: str, partners: list[list[_Partner]]) -> list[tuple[tuple[str, str], list[int]]]:
    """Groups the partners of a folder's images by their folder and ending, the likeliest first."""
    places: dict[tuple[str, str], list[int]] = {}
    for place, ending, index in itertools.chain(*partners):
        places.setdefault((place, ending), []).append(index)

    def splits(path: str) -> set[str]:
        return set(re.findall("train|val|test", path.lower()))

    # Splits often reuse the names of their files.
    own = [item for item in places.items() if splits(item[0][0]) in (splits(folder), set())]
    return sorted(own, key=lambda item: (-len(item[1]), item[0]))[:_MOST_OPENED]


def _loading_masks(template: str, options: dict[str, Any], among_images: str, is_partial: bool) -> list[Call]:
    """`among_images` is how the masks' names end, if they lie in the images' own folder."""
    calls = []
    if among_images:
        test = ~pc.ends_with(pc.field("path"), among_images)
        calls.append(
            Call(
                "filter",
                (ArgumentCode(f'~pc.ends_with(pc.field("path"), {python(among_images)})', test),),
                {},
            )
        )
    calls.append(
        Call("load_files", ("mask", template), {"missing": "none", **options} if is_partial else options)
    )
    if is_partial:
        calls.append(
            Call("filter", (ArgumentCode('pc.field("mask").is_valid()', pc.field("mask").is_valid()),), {})
        )
    return calls


def _with_masks(layout: LabelLayout, masks: list[bytes]) -> LabelLayout:
    if all(map(is_mask, masks)):
        steps = image.RandomResizedCrop(512, (0.5, 1.0)), image.RandomHorizontalFlip(), image.Normalize()
        return replace(layout, batching=[Call("map_image", steps, {"masks": ["mask"]})])
    nearest = image.RandomResizedCrop(512, (0.5, 1.0), interpolation="nearest"), image.RandomHorizontalFlip()
    note = (
        "The masks hold colours, not class numbers, so the code below moves them as second images. To get "
        'classes, turn the colours into numbers with map(), and pass masks=["mask"] instead.'
    )
    batching = [Call("map_image", nearest, {"column": ["image", "mask"]})]
    return replace(layout, batching=batching, notes=[*layout.notes, note])


def _are_yolo(files: list[bytes]) -> bool:
    lines = [line for file in files for line in file.splitlines() if line.strip()]
    return bool(lines) and all(map(_YOLO_LINE.fullmatch, lines))
