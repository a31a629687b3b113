"""Trains a classifier on Parquet files with nulls, text and lists: python examples/tabular.py"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn

import stoker

NUMBERS = ["income", "visits", "debt"]
PRODUCTS = 50


def write_customers(folder: Path, rows: int = 20_000) -> None:
    rng = np.random.default_rng(0)
    for year in (2023, 2024):
        income, debt, visits = rng.normal(size=rows), rng.normal(size=rows), rng.poisson(2, rows)
        city = rng.choice(["Lima", "Oslo", "Rome"], rows)
        table = pa.table(
            {
                "income": income,
                "visits": pa.array(visits, mask=rng.random(rows) < 0.05),
                "debt": pa.array(debt, mask=rng.random(rows) < 0.05),
                "city": city,
                "basket": [rng.integers(PRODUCTS, size=count) for count in visits],
                "bought": income - debt + 2 * (city == "Oslo") + rng.normal(0, 0.3, rows) > 0.7,
            }
        )
        (folder / f"year={year}").mkdir()
        pq.write_table(table, folder / f"year={year}" / "part.parquet", row_group_size=2000)


class Model(nn.Module):
    def __init__(self, cities: int) -> None:
        super().__init__()
        self.city = nn.Embedding(cities, 4)
        self.basket = nn.EmbeddingBag(PRODUCTS, 4, include_last_offset=True)
        self.head = nn.Sequential(nn.Linear(len(NUMBERS) + 8, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: dict) -> torch.Tensor:
        features = [batch["numbers"], self.city(batch["city"]), self.basket(*batch["basket"])]
        return self.head(torch.cat(features, dim=1)).squeeze(1)


def main(folder: Path) -> None:
    customers = stoker.read(folder).filter(pc.field("income") > -3)
    cities = customers.unique("city")
    data = customers.fill_null(0).encode({"city": cities}).stack("numbers", NUMBERS).ragged("basket")
    train, test = data.split(0.9, 0.1)

    torch.manual_seed(0)
    model = Model(len(cities))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = stoker.Loader(train, batch_size=512, shuffle=True)
    for epoch in range(2):
        for batch in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch["bought"].float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        right = sum(((model(b) > 0) == b["bought"]).sum().item() for b in stoker.Loader(test, 1024))
        print(f"epoch {epoch}: accuracy {right / len(test):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_customers(Path(scratch))
        main(Path(scratch))
