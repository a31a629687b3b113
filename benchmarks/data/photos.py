"""Photos in the layouts that the workloads read. Each class holds the copies of one original."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.data.folder import made
from benchmarks.harness import page_cache
from benchmarks.harness.workload import Data, Settings, Unavailable

_MOST_ORIGINALS = 3000


def originals(settings: Settings, most: int) -> tuple[list[Path], str]:
    """Up to `most` photos from all over the caller's folder, and a word for them."""
    folder = settings.photos or made(settings, "stand-ins", _write_stand_ins, settings.rows(250, 32))
    files = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(files) < 16:
        raise Unavailable(f"{folder} holds {len(files)} JPEG files, and at least 16 are needed")
    files = files[:: -(-len(files) // min(most, _MOST_ORIGINALS))]
    return files, f"{len(files):,} {'photos' if settings.photos else 'generated stand-ins for photos'}"


def _layout(
    settings: Settings, name: str, write: Callable[..., None], rows: int, label: str, copies: int = 4
) -> Data:
    files, source = originals(settings, rows // copies)
    path = made(settings, f"photos-{name}", write, files, rows)
    return Data(path, rows, f"{rows:,} {label}, from {source}", settings.cores)


def class_folders(settings: Settings) -> Data:
    return _layout(settings, "folders", _write_copies, settings.rows(3000, 128), "JPEG files")


def fewer_class_folders(settings: Settings) -> Data:
    return _layout(settings, "folders", _write_copies, settings.rows(1000, 128), "JPEG files")


def class_folders_and_a_tar(settings: Settings) -> Data:
    """Also writes the files into one tar beside the folder, for a peer that reads nothing else."""
    data = class_folders(settings)
    if not (tar := tar_beside(data)).exists():
        with tarfile.open(
            partial := tar.with_suffix(".partial"), "w", format=tarfile.USTAR_FORMAT
        ) as archive:
            for file in sorted(data.path.glob("*/*.jpg")):
                archive.add(file, f"{file.parent.name}_{file.name}")
        partial.rename(tar)
    page_cache.read_through(str(tar), bytearray(1 << 20))
    return data


def tar_beside(data: Data) -> Path:
    return data.path.with_suffix(".tar")


def two_folders(settings: Settings) -> Data:
    return _layout(settings, "pairs", _write_pairs, settings.rows(1500, 128), "pairs of JPEG files")


def saved_dataset(settings: Settings) -> Data:
    return _layout(settings, "saved", _write_saved, settings.rows(3000, 128), "JPEGs in a saved dataset")


def large(settings: Settings) -> Data:
    label = "JPEG files of 4000 x 3000, enlarged and given grain"
    return _layout(settings, "large", _write_large, settings.rows(96, 48), label)


def tiny(settings: Settings) -> Data:
    return _layout(settings, "tiny", _write_tiny, settings.rows(20_000, 1024), "JPEG files of 32 x 32")


def files_and_shards(settings: Settings) -> Data:
    """The same photos twice: in `files/`, and packed in `shards/`."""
    return _layout(settings, "stored", _write_both, settings.rows(3000, 128), "JPEGs, as files and in shards")


def numbered(jpeg: bytes, row: int) -> bytes:
    """Returns a copy with a comment of its own, so that what a loader learns of one copy helps no other."""
    after_first_segment = 4 + int.from_bytes(jpeg[4:6], "big")
    return jpeg[:after_first_segment] + b"\xff\xfe\x00\x0a%08d" % row + jpeg[after_first_segment:]


def _write_classes(folder: Path, contents: list[bytes], rows: int) -> None:
    for row in range(rows):
        label = row % len(contents)
        (folder / f"{label:04}").mkdir(parents=True, exist_ok=True)
        (folder / f"{label:04}" / f"{row:06}.jpg").write_bytes(numbered(contents[label], row))


def _write_copies(folder: Path, files: list[Path], rows: int) -> None:
    _write_classes(folder, [file.read_bytes() for file in files], rows)


def _write_pairs(folder: Path, files: list[Path], rows: int) -> None:
    _write_copies(folder / "content", files, rows)
    _write_copies(folder / "style", files[::-1], rows)


def _write_both(folder: Path, files: list[Path], rows: int) -> None:
    import stoker

    _write_copies(folder / "files", files, rows)
    # Small shards, so that every worker of a peer gets several.
    stoker.pack(stoker.read_images(folder / "files"), folder / "shards", shard_size=rows * 7000)


def _write_saved(folder: Path, files: list[Path], rows: int) -> None:
    import datasets

    contents, labels = [file.read_bytes() for file in files], [row % len(files) for row in range(rows)]
    columns = {"image": [numbered(contents[label], row) for row, label in enumerate(labels)], "label": labels}
    datasets.Dataset.from_dict(columns).save_to_disk(folder)


def _jpeg(picture, **options) -> bytes:
    out = io.BytesIO()
    picture.save(out, "JPEG", **options)
    return out.getvalue()


def _write_tiny(folder: Path, files: list[Path], rows: int) -> None:
    from PIL import Image

    _write_classes(folder, [_jpeg(Image.open(file).convert("RGB").resize((32, 32))) for file in files], rows)


def _grain(size: tuple[int, int], strength: float, seed: int):
    from PIL import Image

    noise = np.random.default_rng(seed).standard_normal(size[::-1], np.float32) * strength + 128
    return Image.fromarray(noise.clip(0, 255).astype(np.uint8)).convert("RGB")


def _write_large(folder: Path, files: list[Path], rows: int) -> None:
    from PIL import Image, ImageChops

    # Enlarged alone, a photo compresses several times better than a camera's, and so decodes faster.
    grain = _grain((4000, 3000), 5, 0)
    pictures = (Image.open(file).convert("RGB").resize(grain.size, Image.BILINEAR) for file in files)
    contents = [_jpeg(ImageChops.add(picture, grain, offset=-128), quality=90) for picture in pictures]
    _write_classes(folder, contents, rows)


def _write_stand_ins(folder: Path, count: int) -> None:
    from PIL import Image, ImageChops

    rng = np.random.default_rng(0)
    for index in range(count):
        size = (500, 375) if index % 4 else (375, 500)
        patches = rng.uniform(40, 215, 3) + rng.normal(0, rng.uniform(10, 50), (12, 12, 3))
        picture = Image.fromarray(patches.clip(0, 255).astype(np.uint8)).resize(size)
        picture = ImageChops.add(picture, _grain(size, rng.uniform(2, 14), index), offset=-128)
        picture.save(folder / f"{index:04}.jpg", quality=94, subsampling=0)
