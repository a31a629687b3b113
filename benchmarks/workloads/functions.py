"""Users' own Python over the rows of a CSV file: one costly function, or many trivial ones."""

from __future__ import annotations

import csv
import functools
import random
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.data.folder import made
from benchmarks.harness.agreement import as_array, equal
from benchmarks.harness.workload import (
    Batch,
    Check,
    Contender,
    Data,
    Epochs,
    Settings,
    Target,
    Workload,
    peer,
)
from benchmarks.workloads.photo_jobs import torch_loader

BATCH = 256
_LOOP, _CACHED = "plain loop", "Stoker, cached"
_RDKIT = "rdkit.Chem.rdFingerprintGenerator"
_PIECES = ("C", "CC", "C(=O)", "C(C)", "N(C)", "CO", "C(F)", "c1ccc(cc1)", "c1ccc(nc1)", "C1CCC(CC1)", "CS")


def _write_csv(folder: Path, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    with open(folder / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _read_csv(file: Path) -> Iterator[dict[str, str]]:
    with open(file, newline="") as text:
        yield from csv.DictReader(text)


def _batches(rows: Iterable[dict | None]) -> Iterator[Batch]:
    from torch.utils.data import default_collate

    rows = filter(None, rows)
    while batch := list(islice(rows, BATCH)):
        yield default_collate(batch)


def molecules(settings: Settings) -> Data:
    given = settings.molecules
    rows = settings.rows(sum(1 for _ in _read_csv(given)) if given else 41_913, 512)
    path = made(settings, "molecules", _write_molecules, given, rows)
    source = f"molecules of {given.name}" if given else "generated stand-ins for molecules"
    rows = sum(1 for _ in _read_csv(path / "rows.csv"))
    return Data(path, rows, f"{rows:,} {source}", settings.cores)


def _write_molecules(folder: Path, given: Path | None, count: int) -> None:
    if given:
        rows = ((row["smiles"], row["HIV_active"]) for row in islice(_read_csv(given), count))
    else:
        rng = random.Random(0)
        # A few end in an open ring, which RDKit rejects.
        ends = ("C9" if row % 5000 == 4999 else "C" for row in range(count))
        rows = (("".join(rng.choices(_PIECES, k=10)) + end, rng.randrange(2)) for end in ends)
    _write_csv(folder, ["smiles", "HIV_active"], rows)


@functools.cache
def _morgan():
    from rdkit import Chem, RDLogger
    from rdkit.Chem import rdFingerprintGenerator

    RDLogger.DisableLog("rdApp.*")
    return Chem.MolFromSmiles, rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)


def featurise(row: dict) -> dict | None:
    parse, generator = _morgan()
    if (molecule := parse(row["smiles"])) is None:
        return None
    bits = generator.GetFingerprintAsNumPy(molecule).astype(np.float32)
    return {"fingerprint": bits, "active": int(row["HIV_active"]), "row": row["row"]}


def stoker_molecules(data: Data, cached: bool = False):
    import stoker

    dataset = stoker.read(data.path / "rows.csv").with_row_index().map(featurise)
    return stoker.Loader(dataset.cache() if cached else dataset, BATCH, shuffle=True)


def _molecule_rows(data: Data) -> list[dict]:
    return [{**row, "row": index} for index, row in enumerate(_read_csv(data.path / "rows.csv"))]


def plain_molecules(data: Data):
    rows = _molecule_rows(data)
    return Epochs(lambda: _batches(map(featurise, random.sample(rows, len(rows)))))


def _featurise_batch(rows: list[dict]) -> Batch:
    return next(_batches(map(featurise, rows)))


def torch_molecules(data: Data):
    return torch_loader(_molecule_rows(data), BATCH, data, shuffle=True, collate_fn=_featurise_batch)


def _fingerprints(batch: Batch) -> np.ndarray:
    places = np.arange(2048, dtype=np.float32)
    return np.column_stack([np.einsum("ij,j", as_array(batch["fingerprint"]), places), batch["active"]])


def numbers(settings: Settings) -> Data:
    """The data's `rows` are those that pass the filters."""
    count = settings.rows(200_000, 1000)
    kept = sum(all(keep(_number(row)) for keep in FILTERS) for row in range(count))
    path = made(settings, "chain", _write_numbers, count)
    return Data(path, kept, f"{count:,} generated rows, of which {kept:,} pass the filters", settings.cores)


def _number(row: int) -> dict:
    return {"id": row, "value": row * 7919 % 1000 / 8, "name": f"item{row % 977}"}


def _write_numbers(folder: Path, count: int) -> None:
    _write_csv(folder, list(_number(0)), (_number(row).values() for row in range(count)))


FILTERS = (lambda row: row["id"] % 10 != 0, lambda row: row["value"] > 5)
MAPS = (
    lambda row: {**row, "value": row["value"] * 2},
    lambda row: {**row, "length": len(row["name"])},
    lambda row: {"id": row["id"], "score": int(row["value"] * 4) + row["length"]},
)


def stoker_chain(data: Data):
    import stoker

    dataset = stoker.read(data.path / "rows.csv")
    dataset = functools.reduce(stoker.Dataset.filter, FILTERS, dataset)
    return stoker.Loader(functools.reduce(stoker.Dataset.map, MAPS, dataset), BATCH)


def plain_chain(data: Data):
    def epoch():
        with open(data.path / "rows.csv", newline="") as text:
            lines = islice(csv.reader(text), 1, None)
            rows = ({"id": int(id), "value": float(value), "name": name} for id, value, name in lines)
            for keep in FILTERS:
                rows = filter(keep, rows)
            for function in MAPS:
                rows = map(function, rows)
            yield from _batches(rows)

    return Epochs(epoch)


def _scores(batch: Batch) -> np.ndarray:
    return as_array(batch["score"])


WORKLOADS = (
    Workload(
        "molecules",
        "A CSV of SMILES; RDKit Morgan fingerprints of 2,048 float32; bad rows dropped; batch 256; shuffled",
        molecules,
        (
            Contender("Stoker", stoker_molecules, ("stoker", _RDKIT)),
            Contender(_CACHED, partial(stoker_molecules, cached=True), ("stoker", _RDKIT)),
            peer(_LOOP, plain_molecules, _RDKIT),
            peer("DataLoader", torch_molecules, _RDKIT),
        ),
        Check("row", _fingerprints, equal, every=2, slack=0.005),
        (Target(1.7, (_LOOP,)), Target(1, ("DataLoader",)), Target(15, (_LOOP,), _CACHED)),
    ),
    Workload(
        "chain",
        "CSV rows through two trivial `filter` and three trivial `map` functions; batch 256",
        numbers,
        (Contender("Stoker", stoker_chain), peer(_LOOP, plain_chain)),
        Check("id", _scores, equal),
        (Target(0.8, (_LOOP,)),),
    ),
)
