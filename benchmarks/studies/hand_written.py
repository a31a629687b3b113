"""What each hand-written part of Stoker gains over the library that could replace it."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np

from benchmarks.data import photos
from benchmarks.harness.process import apart
from benchmarks.harness.workload import Data, Figure, Settings, Study, Unavailable
from benchmarks.studies import training
from benchmarks.workloads import media, wide
from benchmarks.workloads import photos as photo_workloads
from benchmarks.workloads.photo_jobs import stoker_steps

#: A name, and the same work done by Stoker's own part and by the library.
Pair = tuple[str, Callable[[], object], Callable[[], object]]


def _epoch(dataset, batch_size: int, *patches, shuffle: bool = True) -> Callable[[], None]:
    """Returns a function that runs one epoch of a new loader, with the patches in force."""
    import stoker

    def run() -> None:
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            options = {"shuffle": shuffle, "output": "numpy", "executor": "threads", "num_workers": 1}
            for _ in stack.enter_context(stoker.Loader(dataset, batch_size, **options)):
                pass

    return run


def _huffman(settings: Settings, folder: Path) -> Iterator[Pair]:
    import stoker

    files = stoker.read_images([str(file) for file in photos.originals(settings, 250)[0]], classes=None)
    for job in ("augment", "resize"):
        dataset = files.map_image(*stoker_steps(job))
        switch = mock.patch.dict(os.environ, STOKER_LIBJPEG_HUFFMAN="1")
        yield (
            f"Huffman decoder over libjpeg-turbo's, `{job}`",
            _epoch(dataset, 32),
            _epoch(dataset, 32, switch),
        )


def _png(settings: Settings, folder: Path) -> Iterator[Pair]:
    from PIL import Image, PngImagePlugin

    import stoker

    # The kernel leaves a file with a chunk that it does not know to Pillow.
    unknown = PngImagePlugin.PngInfo()
    unknown.add(b"prVt", b"")

    def epoch(side: int, copies: int, info: object) -> Callable[[], None]:
        files = []
        for file in photos.originals(settings, 32)[0]:
            Image.open(file).convert("RGB").resize((side, side)).save(
                out := io.BytesIO(), "PNG", pnginfo=info
            )
            files.append(out.getvalue())
        steps = stoker.image.RandomCrop(side * 7 // 8), stoker.image.Normalize()
        return _epoch(stoker.from_table({"image": files * copies}).map_image(*steps), 32)

    for side, copies in ((32, 200), (256, 4)):
        name = f"PNG decoder over Pillow's, {side} x {side}"
        yield name, epoch(side, copies, None), epoch(side, copies, unknown)


def _parquet(settings: Settings, folder: Path) -> Iterator[Pair]:
    import pyarrow.parquet as pq

    import stoker

    table = pq.read_table(wide.table(replace(settings, scale=0)).path)
    for codec in ("snappy", "none"):
        pq.write_table(table, folder / f"{codec}.parquet", wide.GROUP, compression=codec)
        dataset = stoker.read(folder / f"{codec}.parquet")
        switch = mock.patch("stoker.sources.tables.native.decode_numbers", return_value={})
        own, library = (_epoch(dataset, wide.BATCH, *patch, shuffle=False) for patch in ((), (switch,)))
        yield f"Parquet decoder over pyarrow's, `wide`, compression {codec}", own, library


def _arrow(settings: Settings, folder: Path) -> Iterator[Pair]:
    import pyarrow as pa

    from stoker.sources.tables.arrow import open_arrow
    from stoker.storage import StorageOptions

    contents = [file.read_bytes() for file in photos.originals(settings, 250)[0]]
    # Hugging Face writes images in batches of 100.
    table = pa.table({"image": contents * 4, "label": range(4 * len(contents))})
    with pa.ipc.new_file(path := str(folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    source = open_arrow(path, None, None, StorageOptions())
    tasks = np.array_split(np.random.default_rng(0).permutation(len(table)), len(table) // 32)

    def own() -> None:
        for rows in tasks:
            source.read(0, rows, table.column_names)

    def library(stream: pa.NativeFile) -> Callable[[], None]:
        reader, ends = pa.ipc.open_file(stream), np.cumsum([len(one) for one in table.to_batches(100)])

        def run() -> None:
            for rows in tasks:
                numbers = np.searchsorted(ends, rows, "right")
                batches = {number: reader.get_batch(number) for number in set(numbers.tolist())}
                places = zip(numbers.tolist(), (rows - np.append(0, ends)[numbers]).tolist(), strict=True)
                pa.concat_batches([batches[number].slice(row, 1) for number, row in places])

        return run

    yield "Arrow IPC parser over pyarrow reading the file, shuffled photos", own, library(pa.OSFile(path))
    yield "Arrow IPC parser over pyarrow mapping the file, shuffled photos", own, library(pa.memory_map(path))


def _features(row: dict) -> dict:
    rng = np.random.default_rng(row["id"])
    return {"id": row["id"], "features": rng.random(256, np.float32), "name": f"row {row['id']}"}


def _unpickled(row: dict) -> dict:
    return pickle.loads(row["pickle"])


def _cache(settings: Settings, folder: Path) -> Iterator[Pair]:
    import stoker

    ids = range(settings.rows(50_000, 2000))
    cached = stoker.from_table({"id": np.array(ids)}).map(_features).cache(folder / "cache")
    # The pickles are even in memory, so they pay for no file and no checksum.
    pickles = stoker.from_table({"pickle": [pickle.dumps(_features({"id": id})) for id in ids]})
    yield "Cache records over pickle, rows of 1 KB", _epoch(cached, 256), _epoch(pickles.map(_unpickled), 256)


def _mel(settings: Settings, folder: Path) -> Iterator[Pair]:
    import torch

    import stoker

    def by_torch(samples, window, hop: int, weights, out) -> bool:
        samples, window, weights = map(torch.from_numpy, (samples, window, weights))
        spectrum = torch.stft(samples, len(window), hop, window=window, return_complex=True)[
            :, : out.shape[1]
        ]
        levels = torch.mm(weights, spectrum.real**2 + spectrum.imag**2, out=torch.from_numpy(out))
        levels.clamp_(min=max(float(levels.max()) * 1e-8, 1e-10)).log10_().div_(4).add_(1)
        return True

    torch.set_num_threads(1)
    sounds = stoker.read_audio(media.WORKLOADS[1].data(settings).path, columns=["audio"]).take(192)
    dataset = sounds.map_audio(stoker.audio.RandomCrop(media.SECONDS), stoker.audio.LogMel())
    switch = mock.patch("stoker.audio.steps.native", mock.NonCallableMock(log_mel=by_torch))
    yield "Mel kernel over `torch.stft`, `speech`", _epoch(dataset, 16), _epoch(dataset, 16, switch)


def _cpu_seconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


def _compare(pairs: Callable[[Settings, Path], Iterator[Pair]], settings: Settings) -> list[Figure]:
    figures = []
    with tempfile.TemporaryDirectory(dir=settings.work) as folder:
        for name, own, library in pairs(settings, Path(folder)):
            # The first round warms up, and fills the cache.
            ratios = [_cpu_seconds(library) / _cpu_seconds(own) for _ in range(settings.runs + 1)]
            figures.append(Figure(name, median(ratios[1:]), "x"))
    return figures


def measure_decoders(settings: Settings) -> list[Figure]:
    parts = (_huffman, _png, _parquet, _arrow, _cache, _mel)
    return [figure for pairs in parts for figure in apart(settings.work, _compare, pairs, settings)]


def _beside(ctypes: bool, contender: object, data: Data, key: str, settings: Settings) -> float:
    """Returns the time of a training step, waiting included, as a multiple of the step's time alone."""

    def without_long_turns(batch: bool) -> None:
        os.sched_setscheduler(0, os.SCHED_BATCH if batch else os.SCHED_OTHER, os.sched_param(0))

    switch = mock.patch("stoker.executors.priority.take_long_turns", without_long_turns)
    with contextlib.nullcontext() if ctypes else switch:
        _, waited, slowed = training.beside(contender, data, key, settings)
    return (1 + slowed) / (1 - waited)


def measure_scheduling(settings: Settings) -> list[Figure]:
    if not hasattr(os, "SCHED_BATCH"):
        raise Unavailable("the scheduler's calls are made only on Linux")
    figures = []
    for workload in (photo_workloads.WORKLOADS[0], wide.WORKLOADS[1]):
        job = (workload.contenders[0], workload.data(settings), workload.check.key, settings)
        for ctypes, name in ((True, "with long turns"), (False, "with `os.sched_setscheduler` alone")):
            longer = apart(settings.work, _beside, ctypes, *job) - 1
            figures.append(Figure(f"{workload.name}: training takes longer, {name}", 100 * longer, "%"))
    return figures


STUDIES = (
    Study(
        "hand-written",
        "The CPU time of an epoch through a library, as a multiple of that through Stoker's own part",
        measure_decoders,
    ),
    Study(
        "scheduling",
        "`training`, with and without the call that asks Linux for long turns",
        measure_scheduling,
    ),
)
