"""Datasets that do not fit together under `zip`, `concat` and `mix`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.doubts import with_doubts, without_doubt

NUMBERS = range(1, 13)


def folder_of(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(b"x")
    return stoker.read_files(folder, classes=None if "/" in names[0] else False)


def pair(folder, left, right, others=NUMBERS):
    names = [left.format(n) for n in NUMBERS], [right.format(n) for n in others]
    return {"x": folder_of(folder / "x", names[0]), "y": folder_of(folder / "y", names[1])}


@pytest.mark.parametrize(
    ("left", "right", "others"),
    [
        ("scan_{}.png", "scan_{}_mask.png", NUMBERS),
        ("img{}.jpg", "mask_{:03}.png", NUMBERS),
        ("{:02}.jpg", "{:02}.png", range(2, 14)),
    ],
)
def test_folders_whose_names_match_in_another_order_are_warned_of(tmp_path, left, right, others):
    parts = pair(tmp_path, left, right, others)
    data, (doubt,) = with_doubts(stoker.zip, parts | {"x": parts["x"].map(dict)})
    row = data[int(doubt.split("so row ")[1].split()[0])]
    assert f'pairs "{row["x"]["path"]}" with "{row["y"]["path"]}"' in doubt
    without_doubt(stoker.zip, parts, aligned=True)
    without_doubt(stoker.zip, parts, aligned=False)


@pytest.mark.parametrize(
    ("left", "right"),
    [("{}.jpg", "{}.png"), ("img_{}.jpg", "seg{}.png"), ("a{:02}_left.png", "a{:03}_gt2.png")],
)
def test_folders_that_sort_alike_get_no_warning(tmp_path, left, right):
    without_doubt(stoker.zip, pair(tmp_path, left, right))


def test_folders_that_were_put_in_order_get_no_warning(tmp_path):
    parts = pair(tmp_path, "scan_{}.png", "scan_{}_mask.png")
    order = {
        key: np.argsort([int(row["path"][5:].split(".")[0].split("_")[0]) for row in part])
        for key, part in parts.items()
    }
    without_doubt(stoker.zip, {key: part.take(order[key]) for key, part in parts.items()})


def test_parts_numbered_without_padding_are_warned_of_beside_other_data(tmp_path):
    for number in range(12):
        for name in ("part.{}.parquet", "y_{}.parquet"):
            pq.write_table(pa.table({"i": [number]}), tmp_path / name.format(number))
    labels, parts = stoker.from_table({"i": np.arange(12)}), stoker.read(tmp_path / "part.*")
    _, (doubt,) = with_doubts(stoker.zip, {"x": parts, "y": labels})
    assert '"part.11.parquet" is read before "part.2.parquet"' in doubt
    for x, y in [
        (stoker.read(tmp_path / "part.{0..11}.parquet"), labels),
        (parts, stoker.read(tmp_path / "y_*")),
    ]:
        assert all(row["x"] == row["y"] for row in without_doubt(stoker.zip, {"x": x, "y": y}))


@pytest.mark.parametrize("join", [stoker.concat, lambda parts: stoker.mix(parts, [1, 1])])
@pytest.mark.parametrize(
    "step",
    [
        lambda data: data.map(lambda row: {"weight": 1.0}, merge=True),
        lambda data: data.map_batches(dict),
        lambda data: data.rename({"label": "y"}),
    ],
)
def test_classes_that_are_numbered_differently_are_warned_of_after_any_step(tmp_path, join, step):
    parts = [folder_of(tmp_path / "a", ["cat/0", "dog/0"]), folder_of(tmp_path / "b", ["dog/0", "fox/0"])]
    _, (doubt,) = with_doubts(join, list(map(step, parts)))
    assert "classes=" in doubt
    without_doubt(join, [part.select("path").map(dict) for part in parts])
    without_doubt(join, [step(parts[0]), step(folder_of(tmp_path / "c", ["cat/0", "dog/0", "fox/0"]))])
