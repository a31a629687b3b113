"""`augment` when the photos are not in the page cache: on a disk, or behind a slow server."""

from __future__ import annotations

import http.client
import io
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from benchmarks.data import photos
from benchmarks.harness.page_cache import files_in, read_through
from benchmarks.harness.workload import Contender, Data, Epochs, Target, Workload, limit, peer
from benchmarks.workloads import dali, slow_server
from benchmarks.workloads.photo_jobs import named, pillow_transform, same_photos, stoker_steps, torch_loader
from benchmarks.workloads.photos import PILLOW, TENSORS, stoker_folder, torch_folder

FILES, SHARDS, LOCAL = "Stoker", "Stoker, tar shards", "Stoker, warm local files"


def _names(data: Data, pattern: str) -> list[str]:
    return sorted(file.relative_to(data.path).as_posix() for file in data.path.glob(pattern))


def stoker_urls(data: Data):
    import stoker

    urls = [f"{data.url}/{name}" for name in _names(data, "files/*/*.jpg")]
    return stoker.Loader(stoker.read_images(urls).map_image(*stoker_steps("augment")), 32, shuffle=True)


def stoker_shards(data: Data):
    import stoker

    shards = [f"{data.url or data.path}/{name}" for name in _names(data, "shards/*.tar")]
    dataset = stoker.read_tar(shards, columns={"image": "jpg", "label": "cls"})
    return stoker.Loader(dataset.map_image(*stoker_steps("augment")), 32, shuffle=True)


def _decoded(transform, jpeg: bytes):
    from PIL import Image

    return transform(Image.open(io.BytesIO(jpeg)).convert("RGB"))


class _Fetched:
    """Each worker keeps a connection open."""

    def __init__(self, data: Data) -> None:
        self._host, self._names = data.url.removeprefix("http://"), _names(data, "files/*/*.jpg")
        self._transform = pillow_transform("augment")

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int):
        self._connection.request("GET", f"/{self._names[index]}")
        jpeg = self._connection.getresponse().read()
        return _decoded(self._transform, jpeg), int(Path(self._names[index]).parent.name)

    @cached_property
    def _connection(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self._host)


def torch_urls(data: Data):
    return named(torch_loader(_Fetched(data), 32, data, shuffle=True), "image", "label")


def webdataset_shards(data: Data):
    import webdataset

    shards = [str(data.path / name) for name in _names(data, "shards/*.tar")]
    dataset = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).shuffle(500)
    dataset = dataset.to_tuple("jpg", "cls").map_tuple(partial(_decoded, pillow_transform("augment")), int)
    return named(torch_loader(dataset.batched(32), None, data), "image", "label")


def disk_alone(data: Data):
    """Reads the single files on 32 threads, and decodes nothing."""
    files = files_in(data.path / "files")

    def read(first):
        buffer = bytearray(1 << 18)
        for file in files[first : first + 8]:
            read_through(file, buffer)
        return {"label": files[first : first + 8]}

    def epoch():
        pool = ThreadPoolExecutor(32)
        try:
            yield from pool.map(read, range(0, len(files), 8))
        finally:
            pool.shutdown(cancel_futures=True)

    return Epochs(epoch)


_REMOTE = ("stoker", "obstore")

WORKLOADS = (
    Workload(
        "remote",
        "`augment` from an HTTP server that waits 20 ms on every request: a list of URLs, or tar shards",
        photos.files_and_shards,
        (
            Contender(FILES, stoker_urls, _REMOTE),
            Contender(SHARDS, stoker_shards, _REMOTE),
            Contender(LOCAL, partial(stoker_folder, folder="files")),
            peer(PILLOW, torch_urls, "torchvision"),
        ),
        same_photos("image"),
        (Target(0.7, (LOCAL,)), Target(0.85, (LOCAL,), SHARDS)),
        "images",
        around=slow_server.serving,
    ),
    Workload(
        "cold",
        "`augment` with nothing in the page cache: class folders, or tar shards",
        photos.files_and_shards,
        (
            Contender(FILES, partial(stoker_folder, folder="files")),
            Contender(SHARDS, stoker_shards),
            peer(TENSORS, partial(torch_folder, folder="files", tensors=True), "torchvision"),
            peer("DALI", partial(dali.augment, folder="files"), dali.MODULE),
            peer("webdataset, tar shards", webdataset_shards, "torchvision", "webdataset"),
            limit("reading the files alone", disk_alone),
        ),
        same_photos("image"),
        (Target(1.8, ("DALI",)), Target(2.5, (TENSORS,))),
        "images",
        cold=True,
    ),
)
