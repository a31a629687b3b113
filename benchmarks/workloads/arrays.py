"""Arrays in HDF5 and Zarr, shuffled, against the usual torch `Dataset` that indexes them."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.data.folder import made
from benchmarks.harness.agreement import as_array, equal
from benchmarks.harness.workload import Batch, Check, Contender, Data, Settings, Target, Workload, peer

BATCH = 256
SHAPE = (3, 32, 32)
#: Few rows in a chunk favour the peer, which decodes a whole chunk for each row.
CHUNK_ROWS = 16
_PEER = "DataLoader"


def _arrays(layout: str, settings: Settings) -> Data:
    rows = settings.rows(50_000, 4_000)
    label = f"{rows:,} generated arrays of 3 x 32 x 32 float32, with 256 levels"
    return Data(made(settings, layout, _write, layout, rows) / "arrays", rows, label, settings.cores)


def _write(folder: Path, layout: str, rows: int) -> None:
    shape, chunks, ids = (rows, *SHAPE), (CHUNK_ROWS, *SHAPE), np.arange(rows)
    if layout == "zarr":
        import zarr

        root = zarr.open_group(folder / "arrays", mode="w")
        x = root.create_array("x", shape=shape, dtype="float32", chunks=chunks)
        root.create_array("id", data=ids, chunks=(4096,))
    else:
        import h5py

        root = h5py.File(folder / "arrays", "w")
        options = {"chunks": chunks, "compression": "gzip", "shuffle": True} if layout == "hdf5-gzip" else {}
        x, root["id"] = root.create_dataset("x", shape, "float32", **options), ids
    rng = np.random.default_rng(0)
    for start in range(0, rows, 4096):
        x[start : start + 4096] = rng.integers(0, 256, (min(4096, rows - start), *SHAPE)).astype(np.float32)
    if layout != "zarr":
        root.close()


class Indexed:
    """Opens the arrays once in each worker, and reads a row of each for every item."""

    def __init__(self, data: Data, library: str) -> None:
        self._data, self._library, self._arrays = data, library, None

    def __len__(self) -> int:
        return self._data.rows

    def __getitem__(self, index: int):
        if self._arrays is None:
            module, path = __import__(self._library), self._data.path
            root = module.open(path, mode="r") if self._library == "zarr" else module.File(path, "r")
            self._arrays = root["x"], root["id"]
        return {"x": self._arrays[0][index], "id": int(self._arrays[1][index])}


def data_loader(library: str, data: Data):
    from torch.utils.data import DataLoader

    return DataLoader(Indexed(data, library), BATCH, True, num_workers=data.cores, persistent_workers=True)


def stoker_arrays(data: Data):
    import stoker

    return stoker.Loader(stoker.read(data.path), BATCH, shuffle=True)


def _checksums(batch: Batch) -> np.ndarray:
    return as_array(batch["x"])[:, :, ::8].sum(axis=(1, 2, 3))


def _workload(layout: str, library: str, stored: str) -> Workload:
    return Workload(
        layout,
        f"{stored}; batch 256; shuffled",
        partial(_arrays, layout),
        (
            Contender("Stoker", stoker_arrays, ("stoker", library)),
            peer(_PEER, partial(data_loader, library), library),
        ),
        Check("id", _checksums, equal),
        (Target(3, (_PEER,)),),
    )


WORKLOADS = (
    _workload("hdf5", "h5py", "HDF5, contiguous"),
    _workload("hdf5-gzip", "h5py", "HDF5, gzip in chunks of 16 rows"),
    _workload("zarr", "zarr", "Zarr, Zstandard in chunks of 16 rows"),
)
