"""Trains a classifier on Morgan fingerprints, which RDKit computes once, on all cores. Needs `rdkit`.

python examples/molecules.py                             # on molecules that it makes up
python examples/molecules.py HIV.csv --label HIV_active  # any CSV with SMILES and a column of 0 and 1
"""

import argparse
import csv
import functools
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator

import stoker

BITS, RADIUS, BATCH = 2048, 2, 256


def write_molecules(path: Path, count: int) -> None:
    """Chains of fragments, labelled by whether they hold a benzene ring. One in a hundred is invalid."""
    rng = random.Random(0)
    fragments = ["C", "CC", "CO", "CN", "C(=O)", "C(C)", "C(F)", "CS", "C1CCC(CC1)", "c1ccc(cc1)"]
    with open(path, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["smiles", "label"])
        for index in range(count):
            smiles = "".join(rng.choices(fragments, k=rng.randint(3, 9)))
            table.writerow([smiles + "(" * (index % 100 == 99), int("c1" in smiles)])


@functools.cache
def generator():
    """Made once in each worker, since it cannot be sent to one."""
    rdBase.DisableLog("rdApp.*")
    return rdFingerprintGenerator.GetMorganGenerator(radius=RADIUS, fpSize=BITS)


def featurise(row: dict) -> dict | None:
    morgan = generator()
    molecule = Chem.MolFromSmiles(row["smiles"]) if row["smiles"] else None
    if molecule is None or row["label"] is None:
        return None
    return {"bits": morgan.GetFingerprintAsNumPy(molecule).astype(np.float32), "label": float(row["label"])}


def train(molecules: stoker.Dataset, epochs: int) -> None:
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(BITS, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    training, test = molecules.split(0.8, 0.2)
    with stoker.Loader(training, BATCH, shuffle=True) as loader:
        for epoch in range(epochs):
            start, rows = time.perf_counter(), 0
            for batch in loader:
                loss = nn.functional.binary_cross_entropy_with_logits(model(batch["bits"]), batch["label"])
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                rows += len(batch["label"])
            seconds, dropped = time.perf_counter() - start, len(training) - rows
            print(
                f"Epoch {epoch}: {rows:,} molecules ({dropped} dropped) in {seconds:.1f} s, loss {loss:.3f}"
            )

    with torch.no_grad(), stoker.Loader(test, BATCH) as loader:
        scores, labels = zip(*((model(batch["bits"]), batch["label"]) for batch in loader), strict=True)
    scores, active = torch.cat(scores), torch.cat(labels) > 0
    # The chance that an active molecule scores above an inactive one.
    beaten = torch.searchsorted(scores[~active].sort().values, scores[active])
    print(f"Test ROC AUC: {beaten.float().mean() / (~active).sum():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv", nargs="?", type=Path)
    parser.add_argument("--smiles", default="smiles", help="the column of SMILES")
    parser.add_argument("--label", default="label", help="the column of labels")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = options.csv or Path(scratch, "molecules.csv")
        if not options.csv:
            write_molecules(path, 3000)
        table = stoker.read_csv(path, columns=[options.smiles, options.label])
        table = table.rename({options.smiles: "smiles", options.label: "label"})
        # Later epochs and later runs read the fingerprints from disk. An edit to `featurise`, to RADIUS or
        # to the file starts a new cache.
        train(table.map(featurise).cache(None if options.csv else scratch), options.epochs)


if __name__ == "__main__":
    main()
