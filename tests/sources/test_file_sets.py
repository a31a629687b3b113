"""Folders that are not one whole dataset, and files whose rows are not what they seem."""

import io
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from tests.doubts import with_doubts, without_doubt
from tests.sources.shards.writers import tar_bytes


def write(folder, names, rows=2):
    paths = [folder / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        if ".parquet" in path.name or ".pq" in path.name:
            pq.write_table(pa.table({"x": range(rows)}), path)
        elif path.suffix == ".npy":
            np.save(path, np.zeros((rows, 3)))
        else:
            path.write_text('{"x": 1}\n' * rows)
    return paths


def shards(numbers, count, form="train-{:05}-of-{:05}.parquet"):
    return [form.format(number, count) for number in numbers]


DOUBTFUL = [
    (shards([0, 1, 3], 4), '"train-00002-of-00004.parquet" are missing'),
    (shards([0, 1], 3), "only 2 of 3"),
    (shards([2, 3], 3, "part_{}_of_{}.jsonl"), '"part_1_of_3.jsonl" are missing'),
    (
        shards([0], 2, "a/c4.{:05}-of-{:05}.jsonl") + shards([0, 1], 2, "b/c4.{:05}-of-{:05}.jsonl"),
        '"a/c4.00001',
    ),
    (shards([0], 999_999_999, "{}-of-{}.parquet"), "only 1 of 999,999,999"),
    (shards(range(2), 2) + shards(range(3), 3), "different writes"),
    ([f"train-00000-of-00001-{digit * 16}.parquet" for digit in "af"], "different writes"),
    (["a.parquet", "a.pq"], "same data"),
    (["a.parquet", "a.snappy.parquet"], "same data"),
    (["a.jsonl", "a (1).jsonl"], "same data"),
    (["a.jsonl", "a - Copy.jsonl"], "same data"),
    (["all.parquet", "all/part-0.parquet", "all/part-1.parquet"], "same data"),
    (["train.parquet", *shards(range(2), 2)], "same data"),
    ([f"{name}/{n}.npy" for name in ("cat", "dog") for n in range(2)], "one sample each"),
    ([f"utterance_{n}.npy" for n in range(8)], "one sample each"),
    (["images.npy", "masks.npy"], "stoker.zip"),
    (["x_train.npy", "y_train.npy"], "stoker.zip"),
    (["noisy/a.npy", "clean/a.npy"], "stoker.zip"),
]
CLEAN = [
    shards(range(3), 3),
    shards([1, 2, 3], 3),
    shards([0], 2, "a/{}-of-{}.parquet") + shards([1], 2, "b/{}-of-{}.parquet"),
    shards(range(2), 2, "en/{}-of-{}.parquet") + shards(range(3), 3, "fr/{}-of-{}.parquet"),
    shards(range(2), 2, "en-{}-of-{}.parquet") + shards(range(3), 3, "fr-{}-of-{}.parquet"),
    [f"train-0000{n}-of-00002-{digit * 16}.parquet" for n, digit in enumerate("af")],
    ["part.0.parquet", "part.1.parquet", "part.3.parquet"],
    ["a/data.jsonl", "b/data.jsonl", "a (1).jsonl", "a (2).jsonl"],
    ["a.npy", "b.npy"],
    [f"{n}.npy" for n in range(3)],
    [f"{name}/shard-{n}.npy" for name in ("a", "b") for n in range(4)],
    [f"day={day}/{n}.npy" for day in range(2) for n in range(2)],
]


@pytest.mark.parametrize(("names", "words"), DOUBTFUL)
def test_a_doubtful_set_of_files_gets_one_warning_that_a_list_of_them_ends(tmp_path, names, words):
    paths = write(tmp_path, names)
    data, (doubt,) = with_doubts(stoker.read, tmp_path)
    assert words in doubt
    assert len(data) == len(without_doubt(stoker.read, paths)) == 2 * len(names)


@pytest.mark.parametrize("names", CLEAN)
def test_an_ordinary_set_of_files_gets_no_warning(tmp_path, names):
    write(tmp_path, names)
    assert len(without_doubt(stoker.read, tmp_path)) == 2 * len(names)


def test_shards_that_a_path_leaves_out_on_purpose_are_not_missing(tmp_path):
    first, *_, last = write(tmp_path, shards(range(4), 4))
    without_doubt(stoker.read, first)
    without_doubt(stoker.read, tmp_path / "train-0000[01]-*")
    last.write_bytes(b"")
    assert "missing or empty" in with_doubts(stoker.read, tmp_path / "train-*.parquet")[1][0]


def test_the_call_that_a_warning_gives_for_one_sample_in_each_file_works(tmp_path):
    write(tmp_path, [f"{name}/{n}.npy" for name in ("cat", "dog") for n in range(2)], rows=5)
    _, (doubt,) = with_doubts(stoker.read, tmp_path)
    call = doubt[doubt.index("read_files(") : doubt.index(". If they")]
    data = eval(f"stoker.{call}", {"stoker": stoker, "np": np, "io": io, "path": tmp_path})
    assert [(row["array"].shape, row["label"]) for row in data] == [((5, 3), label) for label in (0, 0, 1, 1)]


def test_samples_that_cannot_be_cut_into_rows_are_refused_with_that_call(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", image=np.zeros((3, 4)), label=number)
    with pytest.raises(stoker.DataError, match="If each file is one sample, use read_files"):
        stoker.read(tmp_path)


def shard_of(folder, names):
    (path := folder / "a.tar").write_bytes(tar_bytes(dict.fromkeys(names, b"x")))
    return path


@pytest.mark.parametrize(
    "names",
    [
        [f"{kind}.{n}.jpg" for kind in ("cat", "dog") for n in range(9)],
        [f"{key}.{kind}" for key in ("a", "b", "St. Louis") for kind in ("jpg", "txt")],
        ["photo.v1.jpg", "scan.2020.jpg"],
    ],
)
def test_dots_in_the_names_of_tar_members_are_warned_of(tmp_path, names):
    data, (doubt,) = with_doubts(stoker.read, path := shard_of(tmp_path, names))
    assert "first dot" in doubt
    without_doubt(stoker.read, path, columns=data.columns)


@pytest.mark.parametrize(
    "names",
    [
        [f"{key}.{role}" for key in "ab" for role in ("left.jpg", "right.jpg", "jpg", "png")],
        ["a.0.jpg", "a.1.jpg", "b.0.jpg", "c.0.jpg", "c.1.jpg", "c.2.jpg"],
        ["a.jpg", "a.mask.png", "b.jpg", "c.jpg", "c.png", "c.json.gz"],
    ],
)
def test_views_and_optional_members_get_no_warning(tmp_path, names):
    without_doubt(stoker.read, shard_of(tmp_path, names))


@pytest.mark.parametrize(("kind", "usual", "rare"), [("image", "jpg", "png"), ("audio", "flac", "mp3")])
def test_members_of_one_kind_under_two_extensions_are_warned_of(tmp_path, kind, usual, rare):
    path = shard_of(tmp_path, [f"a.{usual}", f"b.{rare}", f"c.{usual}", "c.txt"])
    for columns in (None, [usual]):
        _, (doubt,) = with_doubts(stoker.read, path, columns=columns)
        assert f'columns={{"{kind}": "{usual};{rare}"' in doubt
    without_doubt(stoker.read, path, columns=["txt"])
    data = without_doubt(stoker.read, path, columns={kind: f"{usual};{rare}"})
    assert [row[kind] for row in data] == [b"x"] * 3


LOGS = {
    "Delta Lake": ("_delta_log/00000000000000000000.json", ""),
    "Iceberg": ("metadata/00001-a.metadata.json", "data/"),
    "Hudi": (".hoodie/hoodie.properties", ""),
}
PLACES = ["", "{}year=2024", "{}year=2024/month=1", "**/*.parquet", "{}year=*/month=1/*.parquet"]


def write_table(folder, kind):
    log, data = LOGS[kind]
    return write(folder, [f"{data}year=2024/month=1/{uuid.UUID(int=1)}.parquet", log])[0]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", LOGS)
def test_any_folder_or_glob_in_a_table_with_a_log_is_refused(tmp_path, kind, place):
    live = write_table(tmp_path, kind)
    for reader in (stoker.read, stoker.read_parquet):
        with pytest.raises(stoker.ConfigError, match=f"{kind} table.*current files"):
            reader(tmp_path / place.format(LOGS[kind][1]))
    assert len(stoker.read([live])) == len(stoker.read(live)) == 2


def test_a_folder_that_is_merely_called_metadata_is_no_log(tmp_path):
    write(tmp_path, ["data/a.parquet", "metadata/notes.json"])
    assert len(stoker.read(tmp_path / "data")) == 2
