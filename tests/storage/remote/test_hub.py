import io
import json
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import stoker
from tests.storage.hub_server import hub

__all__ = ["hub"]


def parquet(*numbers):
    sink = io.BytesIO()
    pq.write_table(pa.table({"n": numbers}), sink)
    return sink.getvalue()


def numbers(dataset, **options):
    with stoker.Loader(dataset, 4, **{"num_workers": 0, "output": "numpy", **options}) as loader:
        return [number for batch in loader for number in batch["n"].tolist()]


def rows(dataset):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in dataset]


def test_the_readers_give_what_they_give_for_a_local_copy(hub, tmp_path):
    for name in ("tables/a b#é%20.parquet", "tables/deep/b.parquet"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(parquet(len(name), 1))
    for number, name in enumerate(["cat/a", "cat/b", "dog/c", "dog/d"]):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / "photos" / f"{name}.jpg")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(60)))
    (tmp_path / "a.csv").write_text("n,word\n1,x\n2,y\n")
    (tmp_path / "photos" / "empty").write_bytes(b"")
    np.save(tmp_path / "a.npy", np.arange(12))
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        shard.add(tmp_path / "a.csv", "0.txt")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.csv", "in/a.csv")
    hub.commit(tmp_path)
    paths = ["tables", "tables/*.parquet", "**/b.parquet", "tables/a b#é%20.parquet", "photos/", "a.jsonl"]
    calls = [(stoker.read, path) for path in [*paths, "a.csv", "a.tar", "a.zip/in", "a.npy"]]
    calls += [(stoker.read_files, "a.{csv,npy}"), (lambda path: stoker.read_tokens(path, 5), "a.npy")]
    for read, path in calls:
        assert rows(read(f"{hub.path}/{path}")) == rows(read(f"{tmp_path}/{path}")) != []


def test_zarr_is_read_too(hub, tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.open_group(tmp_path / "a.zarr", mode="w").create_array("n", data=np.arange(9), chunks=(4,))
    hub.commit(tmp_path)
    assert numbers(stoker.read(f"{hub.path}/a.zarr")) == list(range(9))


def test_lance_reads_through_its_own_store_with_the_same_token_and_commit(hub, tmp_path):
    lance = pytest.importorskip("lance")
    lance.write_dataset(pa.table({"n": range(9)}), tmp_path / "a.lance")
    hub.commit(tmp_path, "v1")
    hub.token = "hf_secret"
    dataset = stoker.read(f"{hub.path}@v1/a.lance", storage_options={"token": hub.token})
    hub.commit({}, "v1")
    assert numbers(dataset) == list(range(9))


def test_a_dataset_stays_at_the_commit_at_which_it_was_opened(hub):
    first = hub.commit({"a.parquet": parquet(1, 2), "0.txt": b"old"})
    opened = stoker.read(f"{hub.path}/a.parquet")
    assert sum("/revision/" in path for path, _ in hub.api.requests) == 1
    files = stoker.from_table({"id": [0]}).load_files("text", hub.path + "/{id}.txt")
    hub.commit({"a.parquet": parquet(3, 4, 5), "0.txt": b"new"})
    hub.commit({"a.parquet": parquet(6)}, "refs/convert/parquet")
    hub.commit({"a.parquet": parquet(7)}, "my/branch")
    assert numbers(opened) == numbers(pickle.loads(pickle.dumps(opened)), num_workers=2) == [1, 2]
    assert files[0]["text"] == b"old"
    for revision, expected in [("", [3, 4, 5]), (f"@{first}", [1, 2]), ("@refs/convert/parquet", [6])]:
        assert numbers(stoker.read_parquet(f"{hub.path}{revision}")) == expected
    assert numbers(stoker.read(f"{hub.path}@my%2Fbranch/*.parquet")) == [7]


CARD = b"""---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: "en/train-*"}, {split: test, path: "en/test-*"}]
- config_name: de
  data_files: "de/*.jsonl"
---
"""


def test_the_readmes_configs_and_splits_are_honoured(hub):
    english = {
        "en/train-0.parquet": parquet(1),
        "en/train-1.parquet": parquet(2),
        "en/test-0.parquet": parquet(3),
    }
    hub.commit({"README.md": CARD, ".gitattributes": b"", "de/a.jsonl": b'{"n": 4}\n', **english})
    assert numbers(stoker.read(hub.path, split="train")) == [1, 2]
    assert numbers(stoker.read_parquet(f"{hub.path}@main/", name="en", split="test")) == [3]
    assert numbers(stoker.read(hub.path, name="de")) == [4]
    with pytest.raises(stoker.ConfigError, match='no config "fr"'):
        stoker.read(hub.path, name="fr")


@pytest.mark.parametrize("source", ["variable", "file", "option"])
def test_the_users_token_goes_to_the_hub_alone(hub, monkeypatch, source):
    from huggingface_hub import constants

    hub.commit({"data/a.parquet": parquet(1, 2)})
    hub.token = "hf_secret"
    with pytest.raises(FileNotFoundError, match="or it is private"):
        stoker.read(f"{hub.path}/data")
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    elif source == "file":
        Path(constants.HF_TOKEN_PATH).write_text(hub.token + "\n")
    options = {"token": hub.token} if source == "option" else None
    dataset = stoker.read(f"{hub.path}/data", storage_options=options)
    assert numbers(dataset) == [1, 2]
    assert {authorization for _, authorization in hub.cdn.requests} == {None}
    assert hub.token not in repr(dataset) + json.dumps(stoker.Loader(dataset, 1).state_dict())
    with pytest.raises(FileNotFoundError):
        stoker.read(f"{hub.path}/data", storage_options={"anon": True})


def test_the_hub_is_asked_once_where_a_file_is_and_a_cache_spares_later_downloads(hub, tmp_path):
    hub.commit({"a.parquet": parquet(*range(50))})
    assert numbers(stoker.read_parquet(hub.path, cache_dir=tmp_path)) == list(range(50))
    assert sum(path.endswith("a.parquet") for path, _ in hub.api.requests) == 1
    hub.cdn.requests.clear()
    assert numbers(stoker.read_parquet(hub.path, cache_dir=tmp_path)) == list(range(50))
    assert not hub.cdn.requests


def test_failures_that_pass_are_tried_again_and_a_rate_limit_is_waited_out(hub):
    hub.commit({"a.parquet": parquet(1)})
    hub.failures += [(500, {}, b""), (429, {"Retry-After": "0.05"}, b"")]
    with pytest.warns(RuntimeWarning, match="limits the rate"):
        assert numbers(stoker.read(f"{hub.path}/*.parquet")) == [1]


def test_what_is_not_there_is_named(hub, monkeypatch):
    hub.commit({"a.parquet": parquet(1)})
    for path, failure, message in [
        (f"{hub.path}/b.parquet", FileNotFoundError, "b.parquet"),
        (f"{hub.path}/*.csv", FileNotFoundError, r"\*.csv"),
        (f"{hub.path}@v9/a.parquet", FileNotFoundError, "no such branch"),
        ("hf://datasets/org/other", FileNotFoundError, "no such dataset.*org/other"),
        ("hf://datasets/squad", FileNotFoundError, "has the form"),
        ("hf://org/name/a.parquet", stoker.ConfigError, "has the form"),
    ]:
        with pytest.raises(failure, match=message):
            stoker.read(path)
    with pytest.raises(stoker.ConfigError, match='"region" cannot be used'):
        stoker.read(hub.path, storage_options={"region": "x"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(stoker.ConfigError, match="HF_HUB_OFFLINE"):
        stoker.read(hub.path)


def test_a_stream_reads_from_the_hub(hub, tmp_path):
    (tmp_path / "data").mkdir()
    for first in (0, 2):
        (tmp_path / "data" / f"{first}.parquet").write_bytes(parquet(first, first + 1))
    hub.commit(tmp_path)
    assert numbers(stoker.stream(f"{hub.path}/data/*.parquet")) == [0, 1, 2, 3]
