"""What `datasets` writes, against what it reads."""

import datetime
import json
import os

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Array2D, ClassLabel, Features, Json, List, Value
from typer.testing import CliRunner

import stoker
from stoker.cli.app import app
from tests.doubts import with_doubts
from tests.sources.conventions.rows import column_of, opened, rows_of
from tests.sources.conventions.write_samples import plain

FEATURES = {
    "anything": (Json(), [{"a": [1, None]}, 1, None]),
    "calls": (
        List({"name": Value("string"), "argument": Json()}),
        [[{"name": "f", "argument": 1}], [], None],
    ),
    "inside": ({"n": Value("int8"), "extra": Json()}, [{"n": n, "extra": {"k": n}} for n in range(3)]),
    "grid": (Array2D((2, 2), "int32"), [np.eye(2, dtype="int32") * n for n in range(3)]),
    "strip": (Array2D((None, 2), "float32"), [np.ones((n + 1, 2), "float32") for n in range(3)]),
    "pair": (List(Value("float32"), length=2), [[n, 0.5] for n in range(3)]),
    "label": (ClassLabel(names=["no", "yes"]), [1, 0, -1]),
    "tags": (List(ClassLabel(names=["O", "PER"])), [[0, 1], [], [1]]),
    "day": (Value("date32"), [datetime.date(2024, 3, 14)] * 3),
    "time": (Value("timestamp[us]"), [datetime.datetime(2024, 3, 14, 1)] * 3),
    "half": (Value("float16"), np.arange(3, dtype="float16")),
}


def in_each_form(dataset, folder, **options):
    dataset.save_to_disk(folder / "saved")
    dataset.to_parquet(folder / "a.parquet")
    yield opened(stoker.from_table, dataset, **options)
    yield opened(stoker.read, folder / "saved", **options)
    yield opened(stoker.read, folder / "a.parquet", **options)


def test_each_feature_is_what_datasets_gives(tmp_path):
    features = Features({name: feature for name, (feature, _) in FEATURES.items()})
    dataset = datasets.Dataset.from_dict({name: values for name, (_, values) in FEATURES.items()}, features)
    for data in in_each_form(dataset, tmp_path):
        assert rows_of(data) == plain(list(dataset))
        assert data.classes == ["no", "yes"]


def test_stored_keeps_json_as_text(tmp_path):
    dataset = datasets.Dataset.from_dict({"x": [{"a": 1}]}, Features({"x": Json()}))
    for data in in_each_form(dataset, tmp_path, types={"x": "stored"}):
        assert json.loads(data[0]["x"]) == {"a": 1}


def declaring(table, features):
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def test_text_that_is_not_json_fails_its_row_alone():
    data = stoker.from_table(declaring(pa.table({"x": ["[1]", "{"]}), {"x": {"_type": "Json"}}))
    assert plain(data[0]) == {"x": [1]}
    with pytest.raises(stoker.DataError, match="not JSON"):
        data[1]


def test_audio_and_lists_of_images_that_are_only_named_are_read_from_their_files(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"named")
    files = [{"bytes": None, "path": "a.wav"}, {"bytes": b"held", "path": "b.wav"}]
    features = {"audio": {"_type": "Audio"}, "pages": {"_type": "List", "feature": {"_type": "Image"}}}
    table = pa.table({"audio": [*files, {"bytes": None, "path": "gone.wav"}], "pages": [files, [], []]})
    pq.write_table(declaring(table, features), tmp_path / "a.parquet")
    data = opened(stoker.read, tmp_path / "a.parquet")
    assert data[0]["audio"] == {"bytes": b"named", "path": "a.wav"}
    assert [page["bytes"] for page in data[0]["pages"]] == [b"named", b"held"]
    assert data[1]["audio"]["bytes"] == b"held"
    with pytest.raises(stoker.DataError, match=r"gone\.wav"):
        data[2]


def test_the_cache_of_load_dataset_gives_a_split_without_what_map_left(tmp_path):
    files = {}
    for split, numbers in (("train", range(6)), ("test", range(10, 13))):
        files[split] = str(tmp_path / f"{split}.parquet")
        pq.write_table(pa.table({"x": numbers}), files[split])
    loaded = datasets.load_dataset("parquet", data_files=files, cache_dir=str(tmp_path / "cache"))
    loaded.map(lambda row: {"x": -1})
    loaded["train"].shuffle(seed=0)
    folder = os.path.dirname(loaded["train"].cache_files[0]["filename"])
    for split in files:
        assert column_of(opened(stoker.read, folder, split=split), "x") == list(loaded[split]["x"])
    both, (doubt,) = with_doubts(stoker.read, folder)
    assert len(both) == 9
    assert "splits" in doubt


CARD = """---
configs:
- config_name: small
  default: true
  data_files:
  - {split: train, path: small/train-*}
  - {split: test, path: [small/b.KIND, small/a.KIND]}
- config_name: large
  data_dir: large
---
# A dataset
"""
CARD_FILES = ["small/train-0", "small/train-1", "small/a", "small/b", "large/train", "large/dev", "unused"]


def write_repository(folder, kind):
    for number, name in enumerate(CARD_FILES):
        (path := folder / f"{name}.{kind}").parent.mkdir(exist_ok=True, parents=True)
        if kind == "parquet":
            pq.write_table(pa.table({"x": [number]}), path)
        else:
            path.write_text(f"x,y\n{number},1\n" if kind == "csv" else f'{{"x": {number}}}\n')
    (folder / "README.md").write_text(CARD.replace("KIND", kind))
    return folder


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_the_configs_of_a_readme_choose_the_files_that_load_dataset_reads(tmp_path, kind):
    folder = write_repository(tmp_path / "repo", kind)
    for name, split in [(None, "train"), ("small", "test"), ("large", "train"), ("large", "validation")]:
        theirs = datasets.load_dataset(str(folder), name, split=split, cache_dir=str(tmp_path / "cache"))
        assert column_of(opened(stoker.read, folder, name=name, split=split), "x") == list(theirs["x"])


def test_a_readme_with_several_splits_or_configs_is_never_read_as_one_in_silence(tmp_path):
    folder = write_repository(tmp_path, "parquet")
    for reader in (stoker.read, stoker.read_parquet):
        data, (doubt,) = with_doubts(reader, folder)
        assert sorted(column_of(data, "x")) == [0, 1, 2, 3]
        assert "split=" in doubt
    with pytest.raises(stoker.ConfigError, match='"small", "large"'):
        stoker.read(folder, name="medium")
    with pytest.raises(stoker.ConfigError, match='"train", "test"'):
        stoker.read(folder, split="dev")
    (folder / "README.md").write_text(CARD.replace("KIND", "parquet").replace("true", "false"))
    data, doubts = with_doubts(stoker.read, folder)
    assert len(data) == len(CARD_FILES)
    assert "name=" in doubts[0]


def test_a_readme_that_cannot_be_parsed_or_is_absent_is_named(tmp_path):
    folder = write_repository(tmp_path, "parquet")
    (folder / "README.md").write_text("---\nconfigs:\n- [\n---\n")
    with pytest.raises(stoker.DataError, match=r"README\.md: its configs cannot be read"):
        stoker.read(folder)
    (folder / "README.md").unlink()
    with pytest.raises(stoker.ConfigError, match=r"README\.md"):
        stoker.read(folder, split="train")


def test_inspect_follows_a_readme_and_lists_its_doubt(tmp_path):
    folder = str(write_repository(tmp_path, "csv"))
    with pytest.warns(RuntimeWarning):
        facts = json.loads(CliRunner().invoke(app, ["inspect", folder, "--json"]).stdout)
    assert (facts["rows"], facts["format"]) == (4, "csv")
    assert "splits" in facts["doubts"][0]["assumed"]
    chosen = ["inspect", folder, "--json", "--config", "large", "--split", "train"]
    facts = json.loads(CliRunner().invoke(app, chosen).stdout)
    assert (facts["rows"], facts["doubts"]) == (1, [])
